"""Each command gives on a GPU what it gives on the CPU. Without one, these need --simulate-gpu."""

from dataclasses import replace
from itertools import islice
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import zoo
from audits import planted
from zoo import assert_same

import vitscope
from vitscope.cli import app
from vitscope.data.dataset import read_data
from vitscope.explanations import batch_explainer
from vitscope.features.chain import Chain
from vitscope.features.stacks import TrainerStack
from vitscope.models import batch_size
from vitscope.models.precision import lowered
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.activations import StoredActivations
from vitscope.sparse.buffer import ActivationBuffer

SMALL = {"features": 48, "k": 6, "steps": 20, "progress": False}


@pytest.fixture(scope="module", autouse=True)
def gpu(request):
    if request.config.getoption("--simulate-gpu"):
        return torch.accelerator.current_accelerator().type
    return "cuda" if torch.cuda.is_available() else pytest.skip("needs CUDA")


@pytest.fixture
def both(gpu, tiny, tiny_folder, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return tiny, vitscope.load(tiny_folder, device=gpu)


@pytest.mark.parametrize(
    "method", [own.name for own in vitscope.methods() if own.name not in ("evidence", "activation-map")]
)
def test_heatmaps(both, method):
    assert_same(*(vitscope.explain(model, zoo.pixels()[0], 1, method).relevance for model in both), 0.02)


def test_a_target_function_may_hold_a_tensor_on_the_gpu(both):
    def explained(model):
        weights = torch.arange(model.num_outputs, dtype=torch.float32).to(model.device)
        return vitscope.explain(model, zoo.pixels(2), lambda outputs: outputs @ weights)[1].relevance

    assert_same(*map(explained, both), 0.02)


def test_a_batch_of_default_heatmaps_waits_no_more_often_for_having_more_images(both, request):
    if not request.config.getoption("--simulate-gpu"):
        pytest.skip("only the stand-in counts waits")
    from devices.simulated_gpu import waits

    def waits_for(images):
        waits.clear()
        vitscope.explain(both[1], images, check=False, batch_size=32)
        return waits.total()

    images = zoo.pixels(6)
    waits_for(images)  # the first call also inspects the model
    assert 0 < waits_for(images) == waits_for(torch.cat([images, images.flip(0)]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(gpu, tiny, tiny_folder, dtype):
    half = vitscope.load(tiny_folder, device=gpu, dtype=dtype)
    maps = [vitscope.explain(model, zoo.pixels()[0], 1).patches.flatten() for model in (tiny, half)]
    assert torch.cosine_similarity(*maps, dim=0) > 0.95


def test_only_a_large_product_is_lowered(gpu, monkeypatch):
    monkeypatch.setattr("vitscope.models.precision.LEAST_ON_A_GPU", 16 * 256 * 256)
    x, weight = torch.randn(16, 256).to(gpu), torch.randn(256, 256).to(gpu)
    with lowered(torch.bfloat16):
        small, large = (F.linear(rows, weight).cpu() for rows in (x[:15], x))
    assert torch.equal(small, F.linear(x[:15], weight).cpu()) and torch.equal(large, large.bfloat16().float())


def test_a_buffer_that_reads_ahead_gives_the_same_batches(both, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("vitscope.sparse.buffer.capacity", lambda _: 8)
    by_device = []
    for model in both:
        activations = StoredActivations(model, read_data(photos), [0])
        activations.collect(tmp_path, ProcessGroup(), lambda _: None)
        batches = ActivationBuffer(activations, range(12), 0, ProcessGroup(), batch=64).batches(start=3)
        by_device.append(torch.stack([batch[0].unpack().cpu() for batch in islice(batches, 6)]))
    assert torch.equal(*by_device)


def test_evaluate_diagnose_and_probe(both, photos):
    first, second = (vitscope.evaluate(m, photos, "reslrp", "all", limit=2).scores("srg", "reslrp") for m in both)
    assert first == pytest.approx(second, abs=1e-3)
    first, second = (vitscope.diagnose(m, photos, limit=2).summary()["models"][0]["C"] for m in both)
    assert first == pytest.approx(second, rel=1e-2) and vitscope.fit_probe(both[1], photos).train_accuracy == 1


def test_features_circuits_and_edits(both, photos, tmp_path):
    on_cpu, features = (vitscope.train_features(model, photos, **SMALL) for model in both)
    assert features.scores[1]["fvu"] == pytest.approx(on_cpu.scores[1]["fvu"], rel=0.1)
    found = [vitscope.circuit(features, photos / "teapot/0.png", model=model, nodes=3) for model in both]
    assert [node["id"] for node in found[0].nodes] == [node["id"] for node in found[1].nodes]
    assert found[1].save(tmp_path / "c").exists()
    removed, pixels = found[0].nodes[0]["id"], zoo.pixels(2)
    assert_same(*(vitscope.edit(features, [removed], model=model).predict(pixels).cpu() for model in both))
    assert vitscope.build_atlas(features, photos, tmp_path / "a")["features"]
    assert vitscope.find_detectors(features, photos)["layers"]
    assert vitscope.find_shortcuts(features, photos, tmp_path / "s")["classes"]
    assert vitscope.evaluate_circuits(features, photos, sizes=[2, 4], limit=2)["methods"]


@pytest.mark.filterwarnings("ignore:The held-out FVU")
def test_default_features_are_trained_in_stacks_and_with_one_batch_for_the_chain(both, photos, monkeypatch):
    stacked, batches, train_on, loss = [], [], TrainerStack.train_on, Chain.loss
    monkeypatch.setattr(TrainerStack, "train_on", lambda self, batch: stacked.append(self) or train_on(self, batch))
    monkeypatch.setattr(Chain, "loss", lambda self, x, sizes: batches.append(len(x)) or loss(self, x, sizes))
    on_cpu = vitscope.train_features(both[0], photos, features=48, steps=40, progress=False)
    assert not stacked and max(batches) < 8
    batches.clear()
    features = vitscope.train_features(both[1], photos, features=48, steps=40, progress=False)
    assert [[trainer.layer for trainer in stack.trainers] for stack in stacked] == [[0, 1]] * 40 and batches == [8] * 10
    for layer in features:
        assert features.scores[layer]["fvu"] == pytest.approx(on_cpu.scores[layer]["fvu"], rel=0.1)


@pytest.mark.parametrize(
    ("flags", "images_of_room", "largest"),
    [([], 0, 4), ([], 6, 6), ([], 99, 16), (["--batch-size=2"], 99, 2), (["--device=cpu"], 99, 4)],
)
def test_the_command_explain_takes_as_many_images_as_there_is_room_for(
    gpu, tiny, tiny_folder, tmp_path, monkeypatch, flags, images_of_room, largest
):
    explained = mock.Mock(wraps=batch_explainer.explain_batch)
    free = images_of_room * batch_size.ROOM * batch_size.kept_for_gradient(vitscope.load(tiny_folder, device=gpu))
    monkeypatch.setattr(batch_size, "free_memory", lambda device: free)
    monkeypatch.setattr(batch_explainer, "explain_batch", explained)
    for number, pixels in enumerate(zoo.pixels(17)):
        tiny.preprocess.restore(pixels).save(tmp_path / f"{number}.png")
    words = ["explain", *map(str, tmp_path.glob("*.png")), f"--model={tiny_folder}", f"--out={tmp_path / 'out'}"]
    app([*words, "--method=saliency", f"--device={gpu}", *flags], standalone_mode=False)
    sizes = [len(call.args[0].views) for call in explained.call_args_list]
    assert max(sizes) == largest and sum(sizes) == 17


def test_a_batch_is_not_enlarged_if_it_is_large_already_or_its_memory_is_unknown(both, monkeypatch):
    model = both[1]
    monkeypatch.setattr(batch_size, "MOST_KEPT", 5 * batch_size.kept_for_gradient(model))
    native = model.derive(preprocess=replace(model.preprocess, fit="native"))
    frozen = model.derive(structure=model.structure.with_limit("it runs under no_grad", "gradient"))
    assert [batch_size.spare_images(each) for each in (model, native, frozen)] == [5, 0, 0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_two_processes_match_one(both, torchrun, tiny_folder, photos, tmp_path):
    sizes = "--features=48", "--k=6", "--steps=20"
    torchrun("features", "train", photos, "--model", tiny_folder, "--out", tmp_path / "f", *sizes)
    shared, alone = vitscope.load_features(tmp_path / "f"), vitscope.train_features(both[1], photos, **SMALL)
    assert shared.scores[1]["fvu"] == pytest.approx(alone.scores[1]["fvu"], rel=0.1)


@pytest.mark.parametrize("activation", ["relu-topk", "abs-topk", "jumprelu"])
def test_transcoders(both, photos, tmp_path, activation):
    on_cpu, own = (vitscope.train_transcoder(model, photos, activation=activation, **SMALL) for model in both)
    assert own.details["r2"] == pytest.approx(on_cpu.details["r2"], abs=0.05)
    first, second = (vitscope.evaluate_transcoder(own, photos, model=model) for model in both)
    assert first["fit"]["all"]["mean"] == pytest.approx(second["fit"]["all"]["mean"], rel=1e-2)
    assert vitscope.inspect_transcoder(own, photos / "teapot/0.png", tmp_path / "i", data=photos)["nearest"]
    assert vitscope.explain(own.replacement(both[1]), zoo.pixels()[0]).relevance.any()


@pytest.mark.parametrize("paper", [False, True])
def test_compact_models(gpu, photos, tmp_path, paper):
    compact = vitscope.train_compact(photos, tmp_path / "m", shots=4, epochs=12, paper=paper, device=gpu)
    result = vitscope.verify_compact(compact, vitscope.export_compact(compact, tmp_path), photos)
    assert result["agreement"] == 1 and result["map_cosine"] > 0.999
    assert vitscope.explain(vitscope.load(tmp_path / "m", device=gpu), photos / "teapot/0.png").relevance.any()


def test_audit_repair_and_export(gpu, tmp_path):
    train = planted.write(tmp_path / "train.csv", planted.examples(60, "own"))
    test = planted.write(tmp_path / "test.csv", planted.examples(40, "mixed", first=100))
    planted.probe(planted.save_backbone(tmp_path / "backbone"), train, tmp_path / "cheat")
    models = [vitscope.load(tmp_path / "cheat", device=device) for device in ("cpu", gpu)]
    on_cpu = vitscope.audit(models[0], tmp_path / "train.csv")
    audit = vitscope.audit(models[1], tmp_path / "train.csv", tmp_path / "audit")
    assert [cue.id for cue in audit.cues if cue.suspect] == [cue.id for cue in on_cpu.cues if cue.suspect] != []
    repaired = vitscope.repair(audit, tmp_path / "repaired", test=test, blocks=1)
    assert repaired.helped
    assert vitscope.compare(models[1], repaired.model, test).after.worst_group > 0.8
    vitscope.export(repaired.model, tmp_path / "plain")
    assert (tmp_path / "plain/config.json").exists()
