import json

import numpy as np
import pytest
import torch
import zoo

import vitscope
from vitscope.evaluation.cancellation import Sums, channel_gammas
from vitscope.tracing.hooks import Hooks


def test_c_and_a_against_their_definitions():
    module, pixels = (
        zoo.shaken(zoo.timm_vit(depth=1, global_pool="avg", fc_norm=False, final_norm=False)),
        zoo.pixels(3),
    )
    block, terms = module.blocks[0], []
    with Hooks() as hooks:
        hooks.before(block.norm2, lambda args, _: terms.append(args[0]))
        hooks.after(block.mlp, terms.append)
        hooks.after(block, terms.append)
        (g,) = torch.autograd.grad(module(pixels)[:, 2].sum(), terms[2])  # the head is linear, so no rule changes it
    a, b, y = terms
    last = vitscope.diagnose(module, list(pixels), target=2, batch_size=2).models[0]["additions"][-1]
    assert (last["block"], last["depth"]) == (0, 1)
    assert last["C"] == pytest.approx(((a.abs() + b.abs()).sum() / y.abs().sum()).item(), rel=1e-4)
    assert last["A"] == pytest.approx((((a * g).abs() + (b * g).abs()).sum() / (y * g).abs().sum()).item(), rel=1e-4)
    assert 1 <= last["A_gamma"] < min(last["A"], 3)


def test_channels_are_chosen_across_additions():
    sums = [Sums(0, torch.tensor([values, [1.0, 1.0]]), torch.ones(2)) for values in ([1.0, 9.0], [3.0, 2.0])]
    assert [gamma.tolist() for gamma in channel_gammas(sums, 0.75, 1).values()] == [[0, 1], [0, 0]]
    assert [gamma.tolist() for gamma in channel_gammas(sums, 0, 0.5).values()] == [[1, 0], [0, 1]]


def test_several_models_are_compared():
    models = [zoo.model(name) for name in ("vit", "timm-map", "timm-swinv2")]
    diagnosis = vitscope.diagnose(models, list(zoo.pixels(2)))
    summary = json.loads(json.dumps(diagnosis))
    assert summary == diagnosis.summary() and list(summary) == ["format_version", "models", "correlation"]
    assert diagnosis.models[1].additions[-1].block is None and "over models" in diagnosis._repr_html_()
    assert [len(model["additions"]) for model in summary["models"]] == [6, 7, 8]
    c, a = ([model[name] for model in summary["models"]] for name in "CA")
    assert summary["correlation"]["over_models"] == pytest.approx(np.corrcoef(c, a)[0, 1])


def test_the_command_with_its_experiments(run, photos, tiny_folder, tmp_path):
    flags = "--sweep", "--channels", "--ablate", "--steps", 4, "--limit", 4, "--out", "out"
    code, out, _ = run("diagnose", photos, "--model", tiny_folder, *flags)
    assert code == 0 and "no norm rule" in out
    assert (tmp_path / "out/by-depth.png").is_file() and (tmp_path / "out/cancellation-map.png").is_file()
    experiments = json.loads((tmp_path / "out/diagnosis.json").read_text())["models"][0]["experiments"]
    sweep, channels, ablate = (
        {name: row["scores"]["srg"]["mean"] for name, row in table["methods"].items()} for table in experiments.values()
    )
    assert (sweep["γ = 0"], sweep["γ = 1"]) == (ablate["no residual rule"], ablate["reslrp"])
    assert len(set(ablate.values())) == 4 and len(channels) == 5 and experiments["channels"]["images"] == 2
