"""Who may ask, what may be asked for, and the queue."""

import json
import shlex
import threading

import psutil
import pytest
import torch
from PIL import Image

import vitscope
from vitscope.app import images, routes
from vitscope.app.jobs import REPLACED, JobQueue
from vitscope.app.serving import Server
from vitscope.runs.progress import progress_bar

GETS = ["/", "/static/main.js", "/api/workbench", "/api/work", "/thumbnails/0", "/reports/any/a", "/nowhere"]
POSTS = ["/api/uploads", *(f"/api/{kind}?slot=a" for kind in routes.SHORT | routes.LONG | routes.CHANGES)]


def outcome(reply):
    status, body = reply
    assert status == 200, body
    return json.loads(body.splitlines()[-1])


def test_it_listens_on_loopback_and_every_route_needs_the_token(serve, send, tiny, photos):
    server = serve(tiny, photos)
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == server.port] == ["127.0.0.1"]
    assert {send(server, path, token=False)[0] for path in [*GETS, "/?token=guess"]} == {401}
    assert {send(server, path, {}, token=False)[0] for path in POSTS} == {401}
    assert send(server, f"/?token={server.token}", token=False)[0] == 200
    assert server.token != serve(tiny, photos).token


@pytest.mark.parametrize("header", [{"Host": "other.example"}, {"Origin": "http://other.example"}, {"Origin": "null"}])
def test_a_foreign_host_or_origin_is_refused_even_with_the_token(serve, send, tiny, header):
    server = serve(tiny)
    assert send(server, "/api/classes?slot=a", {"image": "0"}, **header)[0] == 403
    assert send(server, "/api/classes?slot=a", {"image": "0"})[0] == 200


def test_a_request_cannot_name_a_path_or_a_url(serve, send, key, tiny, tiny_folder, photos):
    server, outside = serve(tiny, photos / "teapot"), photos / "goldfish/0.png"
    inside = key(photos / "teapot/0.png")
    for image in (str(outside), "../goldfish/0.png", f"http://127.0.0.1:{server.port}/thumbnails/0", "0", key(outside)):
        for question in ({"image": image}, {"image": inside, "patches": "1", "donor": image}):
            kind = "occlusion" if "donor" in question else "heatmap"
            assert "no such image" in outcome(send(server, f"/api/{kind}?slot=a", question))["error"]
    other_model = {"image": inside, "model": str(tiny_folder)}
    assert "no such model" in outcome(send(server, "/api/heatmap?slot=a", other_model))["error"]
    assert {send(server, path)[0] for path in ("/static/..%2Froutes.py", "/reports/..%2Fphotos/a")} == {404}
    assert send(server, "/api/remove-upload", {"name": inside})[0] == 400 and (photos / "teapot/0.png").exists()


def test_uploads_obey_the_readers_limits(serve, send, tiny, photos, tmp_path, monkeypatch):
    server, photo = serve(tiny), (photos / "teapot/0.png").read_bytes()
    status, body = send(server, "/api/uploads?name=half.png", photo[:200])
    assert status == 400 and b"half.png" in body
    with monkeypatch.context() as patch:
        patch.setattr(images, "MAX_DOWNLOAD", 100)
        assert b"larger than" in send(server, "/api/uploads?name=a.png", photo)[1]
    with monkeypatch.context() as patch:
        patch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
        assert send(server, "/api/uploads?name=a.png", photo)[0] == 400
    assert not list(tmp_path.glob("served/**/*.png"))
    key = json.loads(send(server, "/api/uploads?name=../../a.png", photo)[1])["image"]
    assert outcome(send(server, "/api/classes?slot=a", {"image": key}))["result"]["name"] == "a.png"
    assert [path.parent.name for path in tmp_path.rglob("*.png") if photos not in path.parents] == ["vitscope-uploads"]


def test_a_views_command_gives_its_numbers(serve, send, key, run, tiny, photos):
    server, image = serve(tiny, photos), key(photos / "teapot/1.png")
    shown = outcome(send(server, "/api/heatmap?slot=a", {"image": image, "target": "teapot vs goldfish"}))["result"]
    code, out, _ = run(*shlex.split(shown["commands"][0])[1:], "--json")
    assert code == 0 and f'"score": {shown["score"]}' in out
    question = {"image": image, "patches": "0-2,9", "donor": key(photos / "goldfish/0.png")}
    shown = outcome(send(server, "/api/occlusion?slot=a", question))["result"]
    code, out, _ = run(*shlex.split(shown["commands"][0])[1:], "--json")
    assert code == 0 and json.loads(out)["target"] == shown["target"]


def test_the_command_prints_its_url_and_stops_at_ctrl_c(run, send, tiny_folder, photos, monkeypatch):
    described = []

    def wait(server):
        described.append(json.loads(send(server, "/api/workbench")[1]))
        described.append(outcome(send(server, "/api/images?slot=a", {}))["result"])
        raise KeyboardInterrupt

    monkeypatch.setattr(Server, "wait", wait)
    code, out, _ = run("serve", photos, "--model", tiny_folder, "--versus", tiny_folder, "--port=0", "--limit=3")
    assert code == 0 and "Open http://127.0.0.1:" in out
    assert (len(described[0]["models"]), described[1]["count"]) == (2, 3)


def test_a_bad_start_is_refused_in_one_line(serve, tiny, photos):
    taken = serve(tiny).port
    for options, message in (
        ({"port": taken}, "Cannot listen"),
        ({"port": 0, "test": photos}, "Give the images to audit too"),
    ):
        with pytest.raises(vitscope.InputError, match=message):
            vitscope.serve(tiny, progress=False, **options)


def test_occlude_takes_just_those_patches_from_the_donor(tiny):
    image, donor = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    mixed = image.clone()
    mixed[:, 8:16, 8:24] = donor[:, 8:16, 8:24]
    result = vitscope.occlude(tiny, image, 2, patches="5-6", donor=donor)
    assert result.target.scores == pytest.approx(tiny.predict(torch.stack([image, mixed]))[:, 2].tolist(), abs=1e-5)
    best = vitscope.explain(tiny, image, 2).patches.flatten().topk(3).indices
    assert vitscope.occlude(tiny, image, 2, top=3).patches == sorted(best.tolist())
    with pytest.raises(vitscope.InputError, match="0 to 15"):
        vitscope.occlude(tiny, image, patches="16")


def test_a_newer_request_replaces_a_stale_one_and_a_click_passes_long_work():
    queue, started = JobQueue(), threading.Event()

    def endless():
        with progress_bar("Long", 1, show=False) as advance:
            while True:
                started.set()
                advance(0)

    stale = queue.submit("repair", endless, "lasting")
    started.wait()
    assert queue.submit("click", lambda: {"a": 1}).outcome.result(30)["result"] == {"a": 1}
    assert queue.submit("check", lambda: {"a": 2}, "long").outcome.result(30)["result"] == {"a": 2}
    assert not stale.outcome.done()
    assert "That failed" in queue.submit("repair", lambda: 1 / 0, "lasting").outcome.result(30)["error"]
    assert stale.outcome.result(30) == REPLACED
    assert queue.submit("repair", dict, "lasting").outcome.result(30)["result"] == {}
    queue.close()
