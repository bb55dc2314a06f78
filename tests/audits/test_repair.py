import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from audits import planted
from zoo import assert_same

import vitscope
from vitscope.audits.comparison import compare_predictions
from vitscope.audits.config import RepairConfig
from vitscope.audits.cue_selection import select_cues
from vitscope.audits.judging import judge
from vitscope.audits.observing import head_to_watch
from vitscope.audits.real_images import Gain
from vitscope.audits.repair_text import verdict
from vitscope.audits.swap_rounds import SPOT_CHECKS
from vitscope.audits.tasks.one_class import OneClass
from vitscope.audits.tokens import TokenReader
from vitscope.audits.training_set import training_rows
from vitscope.data.dataset import read_data, read_pixels
from vitscope.models.heads import linear_head, with_head
from vitscope.models.refit import RefitSettings, balanced, refit
from vitscope.tracing import forward

repair = partial(vitscope.repair, progress=False)
# On the planted images the head alone is already perfect, so fine-tuned blocks would never be kept.
ALWAYS_KEEP_BLOCKS = "vitscope.audits.repairing.TUNED_GAIN", float("inf")


def accuracy(model, examples):
    predicted = model.predict(read_pixels(examples, model.preprocess)).argmax(1).tolist()
    correct = [model.labels[index] == each.label for index, each in zip(predicted, examples, strict=True)]
    return sum(correct) / len(correct)


def test_the_refit_is_the_minimum_of_its_loss_and_spares_absent_classes():
    torch.manual_seed(0)
    weight, bias, features, classes = (
        torch.randn(5, 6),
        torch.randn(5),
        3 * torch.randn(60, 6) + 1,
        torch.arange(60) % 3,
    )
    differences, importance = torch.randn(20, 6), balanced(classes.tolist(), (torch.arange(60) < 12).tolist())
    assert importance[:12].sum() == pytest.approx(0.5) and importance.sum() == pytest.approx(1)
    new, new_bias = refit(weight, bias, features, classes, importance, differences, RefitSettings(1, 0.3, 0.5))
    assert torch.equal(new[3:], weight[3:]) and torch.equal(new_bias[3:], bias[3:])
    assert torch.allclose(new.sum(0), weight.sum(0), atol=1e-4)

    rows, shift = new[:3].clone().requires_grad_(), new_bias[:3].clone().requires_grad_()
    logits = F.linear(features, torch.cat([rows, weight[3:]]), torch.cat([shift, bias[3:]]))
    loss = F.cross_entropy(logits, classes, reduction="none") @ importance
    loss = loss + 0.3 * (differences @ (rows - rows.mean(0)).T).square().mean()
    loss = loss + 0.25 * features.var(0).mean() * (rows - weight[:3]).square().sum()
    for gradient in torch.autograd.grad(loss, [rows, shift]):
        assert (gradient - gradient.mean(0)).abs().max() < 2e-3


def test_a_repair_is_saved_loaded_and_exported_as_a_plain_model(audited, unconfirmed, home, tmp_path):
    original, test = audited._findings.survey.model, read_data(home / "test.csv")
    before = zoo.state(original.as_module())
    result = repair(home / "audit", tmp_path / "repaired", test=home / "test.csv", swaps_to=tmp_path / "data")
    assert result.helped and result.cues == ["C0", "C1"] and zoo.state(original.as_module()) == before
    assert result.test.before.worst_group < 0.2 and result.test.after.worst_group >= 0.9
    loaded, pixels = vitscope.load(tmp_path / "repaired"), read_pixels(test, original.preprocess)
    assert accuracy(loaded, test) == result.test.after.accuracy
    assert unconfirmed.outcome == "unconfirmed" and not unconfirmed.helped
    assert torch.equal(linear_head(unconfirmed.model).weight, linear_head(loaded).weight)

    vitscope.export(tmp_path / "repaired", tmp_path / "plain", progress=False)
    plain = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "plain")
    assert torch.allclose(plain(pixels).logits, result.model.predict(pixels).cpu(), atol=1e-3)

    swaps = read_data(tmp_path / "data/swaps.csv")
    assert len(swaps) == result.swaps and accuracy(original, swaps) == 0.5 and accuracy(loaded, swaps) > 0.9


def test_no_held_out_image_gives_pixels_to_another_fold_and_each_swap_has_a_control(audited):
    survey = audited._findings.survey
    rows = training_rows(survey, survey.find("C0,C1"), seed=0)
    folds = {row.image: row.fold for row in rows[:60]}
    assert sorted(folds) == list(range(60)) and len(rows) > 120
    for row in rows[60:]:
        assert row.fold == folds[row.image] == folds[row.donor] and rows[row.original].image == row.image
        assert (survey.classes[row.donor] == survey.classes[row.image]) == (row.kind == "control")
    pairs = [(row.image, rows[row.partner]) for row in rows if row.kind == "swapped"]
    assert 2 * len(pairs) == len(rows) - 60
    assert all((partner.image, partner.kind) == (image, "control") for image, partner in pairs)


def test_copies_are_fitted_on_once_and_a_patient_stays_in_one_fold(audited, monkeypatch):
    survey = audited._findings.survey
    patients = {example.name: str(number // 4) for number, example in enumerate(survey.examples)}
    monkeypatch.setattr("vitscope.audits.training_set.case_of", lambda example: patients[example.name])
    copies = survey.copies.copy()
    copies[59] = 1  # so the first patient and the last one must share a fold too
    rows = training_rows(replace(survey, copies=copies), survey.find("C0,C1"), seed=0)
    assert 59 not in {image for row in rows for image in (row.image, row.donor)}
    assert len({(row.image // 4 % 14, row.fold) for row in rows}) == 14 and len({row.fold for row in rows}) == 5


def test_cues_may_be_chosen_by_what_to_keep_or_by_a_subject(audited, home, quick):
    subject = [cue.id for cue in audited.cues if cue.part_of_subject]
    for choice in {"keep": subject}, {"subject": "a disc", "subject_model": planted.namer()}:
        result = repair(audited, test=home / "test.csv", **choice)
        assert {"C0", "C1"} < set(result.cues) and result.test.after.worst_group >= 0.9
    assert result.chosen_by == "model-labelled"
    choice = select_cues(audited._findings, RepairConfig(keep=[*subject, "C0", "C1"]))
    assert choice.ids and not {"C0", "C1"} & set(choice.ids)


def test_a_test_set_that_was_audited_is_refused(audited, home, cheat, quick):
    with pytest.raises(vitscope.InputError, match=r"train/0.png was audited.*--split"):
        repair(audited, ignore="C0,C1", test=home / "train.csv")
    in_memory = vitscope.audit(cheat, planted.examples(24, "own"), progress=False)
    with pytest.raises(vitscope.InputError, match=r"20.png was audited"):
        repair(in_memory, ignore="C0", test=planted.examples(4, "own", first=20))


def test_a_repair_that_does_not_help_keeps_the_original_head(honest, home, quick, tmp_path):
    found = vitscope.audit(honest, home / "train.csv", progress=False)
    result = repair(found, tmp_path / "out", test=home / "test.csv")
    assert result.outcome == "failed" and result.model is not None and "original head is kept" in result.verdict
    pixels = torch.randn(2, 3, 64, 64)
    assert torch.equal(vitscope.load(tmp_path / "out").predict(pixels), honest.predict(pixels))
    with pytest.raises(vitscope.InputError, match="found no shortcut"):
        repair(vitscope.audit(honest, planted.examples(20, "none"), progress=False))


@pytest.fixture(scope="module")
def unconfirmed(audited):
    return repair(audited)


@pytest.mark.parametrize(
    ("fixed", "broken", "start", "ending"),
    [
        (20, 0, "The repair helped", "rose from 80.0% to 100.0%."),
        (40, 8, "The repair helped", "But a class or group got worse."),
        (3, 0, "The repair is unconfirmed", "no real images show that it is better."),
        (3, 4, "Accuracy on the test images fell from 97.0% to 96.0%.", "no real images show that it is better."),
        (0, 20, "Accuracy on the test images fell from 100.0% to 80.0%.", "The original head is kept."),
    ],
)
def test_the_verdict_says_what_the_test_images_show(unconfirmed, cheat, fixed, broken, start, ending):
    examples, classes = 100 * planted.examples(1, "none"), (torch.arange(100) >= 50).long()
    before, after = classes.clone(), classes.clone()
    before[:fixed], after[50 : 50 + broken] = 1, 0
    evidence = unconfirmed._repaired.evidence._replace(
        test=Gain.of(before == classes, after == classes, classes, 100 * [None]),
        tested=compare_predictions(2 * [OneClass(cheat)], examples, classes, before, after, shown=0),
        test_chance=0.5,
    )
    said = verdict(unconfirmed._repaired._replace(evidence=evidence, reason=judge(evidence)))
    assert said.startswith(start) and said.endswith(ending)


def test_classes_that_are_not_in_the_data_keep_their_logits(cheat, home, quick):
    torch.manual_seed(0)
    wide = torch.nn.Linear(32, 1000)
    wide.weight.data[:2], wide.bias.data[:2], wide.bias.data[2:] = cheat.head.weight, cheat.head.bias, -20
    model = with_head(cheat, wide, [*planted.LABELS, *(f"class {n}" for n in range(998))])
    data = [*planted.examples(60, "own"), replace(planted.examples(1, "none")[0], label="class 5")]
    found = vitscope.audit(model, data, classes=["red", "blue"], progress=False)
    result, pixels = repair(found, test=home / "test.csv"), torch.randn(4, 3, 64, 64)
    assert found.images == 60 and result.test.after.worst_group >= 0.9
    assert torch.allclose(result.model.predict(pixels)[:, 2:], model.predict(pixels)[:, 2:], atol=1e-5)


def test_the_last_blocks_are_trained_and_kept_only_if_they_do_better(audited, home, quick, tmp_path, monkeypatch):
    original = audited._findings.survey.model
    before = zoo.state(original.as_module())
    with monkeypatch.context() as patch:
        patch.setattr(*ALWAYS_KEEP_BLOCKS)
        result = repair(audited, tmp_path, blocks=1, test=home / "test.csv")
    loaded = vitscope.load(tmp_path)
    same = [
        all(torch.equal(*pair) for pair in zip(old.parameters(), new.parameters(), strict=True))
        for old, new in zip(original.blocks, loaded.blocks, strict=True)
    ]
    assert result.blocks == 1 and same == [True, True, False] and zoo.state(original.as_module()) == before
    assert accuracy(loaded, read_data(home / "test.csv")) == result.test.after.accuracy >= 0.95
    monkeypatch.setattr("vitscope.audits.fine_tuning.RATE", 0.0)
    idle = repair(audited, blocks=1)
    assert idle.outcome == "unconfirmed" and idle.blocks == 0 and "did no better" in idle._repr_html_()


def stored(folder, name):
    index = json.loads((Path(folder) / f"{name}.json").read_text())
    return index["cues"], index.get("held_out"), index.get("file")


@pytest.fixture
def one_thread():
    """As in the workers. With another number of threads, matrix products round differently."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["audit", "repair"])
def test_after_ctrl_c_it_goes_on_and_two_processes_give_the_same(
    audited, cheat, home, quick, one_thread, run, torchrun, monkeypatch, name
):
    inputs = {
        "audit": (home / "train.csv", "--model", home / "cheat", "--limit=24", "--batch-size=4"),
        "repair": (home / "audit", "--blocks=1", "--batch-size=6"),
    }
    patch = quick | dict([ALWAYS_KEEP_BLOCKS])
    patch["vitscope.audits.auditing.SWAP_PASSES"] = 100
    patch["vitscope.audits.swap_precision.TRIED"] = 4
    patch["vitscope.audits.training_set.PASSES"] = 1.0
    patch["vitscope.audits.training_set.LEAST_PASSES"] = 0
    command = name, *inputs[name], "--device=cpu"
    call, passes, stop = forward._call, [], [0]

    def counted(model, module, pixels, trace):
        passes.append(1)
        if len(passes) == stop[0]:
            raise KeyboardInterrupt
        return call(model, module, pixels, trace)

    monkeypatch.setattr(forward, "_call", counted)
    for setting in patch.items():
        monkeypatch.setattr(*setting)
    assert run(*command, "--out=whole")[0] == 0
    whole, stop[0] = len(passes), len(passes) // 2
    passes.clear()
    monkeypatch.setattr("vitscope.runs.checkpoints.SAVE_EVERY", -1)
    assert run(*command, "--out=broken")[0] == 130 and run(*command, "--out=broken")[0] == 0
    assert len(passes) < 1.25 * whole and stored("broken", name) == stored("whole", name)
    assert not Path("broken/vitscope-work").exists()

    printed = json.loads(torchrun(*command, "--out=two", "--json", patch=patch).stdout)
    assert printed["cues"] == stored("whole", name)[0]
    if name == "repair":
        one, two = map(vitscope.load, ("whole", "two"))
        # A matrix product may round differently in a batch of another size, and the ill-conditioned refit turns an
        # error of 1e-6 in a feature into one of 1% in a small weight. Here each process gets 30 images and 30 swaps,
        # which are whole batches. So both runs see the same batches, and their heads must be identical.
        assert (printed["images"], printed["swaps"], printed["blocks"]) == (60, 60, 1)
        assert printed["settings"]["kept"] == 0
        assert torch.equal(one.head.weight, two.head.weight) and torch.equal(one.head.bias, two.head.bias)
        # The processes do divide each step of fine-tuning, and Adam magnifies the rounding of their summed gradients.
        alone, shared, start = (model.blocks[-1].mlp.fc2.weight.flatten() for model in (one, two, cheat))
        assert F.cosine_similarity(alone - start, shared - start, dim=0) > 0.5
        assert accuracy(two, read_data(home / "test.csv")) >= 0.9


@pytest.mark.real_weights
def test_the_tutorial_on_real_weights(require, tmp_path):
    try:
        backbone = vitscope.load("facebook/dinov2-small")
    except vitscope.InputError as error:
        require(str(error))
    data = vitscope.sample_data(tmp_path, progress=False)
    found = vitscope.audit(planted.probe(backbone, data.train), data.train, progress=False)
    assert [cue.kind for cue in found.cues if cue.suspect] == ["mark", "mark"]
    result = repair(found, test=data.test)
    assert result.test.before.worst_group < 0.5 and result.test.after.worst_group >= 0.95


def test_the_options_of_the_data_are_stored_with_the_audit(run, home, quick, tmp_path, monkeypatch):
    monkeypatch.setattr("vitscope.audits.auditing.SWAP_PASSES", 0)
    rows = [
        f"{example.source.stem},{example.label},wrong,{split}"
        for split in ("train", "test")
        for example in read_data(home / "train.csv")[slice(24) if split == "train" else slice(40, None)]
    ]
    (tmp_path / "table.csv").write_text("\n".join(["id,colour,label,split", *rows]))
    options = "--label-column", "colour", "--root", home / "train"
    assert run("audit", "table.csv", "--model", home / "cheat", *options, "--out", "audit")[0] == 0
    code, _, err = run("repair", "audit", "--test", "table.csv", "--keep", "C0")
    assert code == 0 and "24 images in 2 classes" in err and "20 images in 2 classes" in err


def test_a_repair_takes_the_features_of_the_images_from_the_audit(audited, cheat, home, quick, monkeypatch):
    survey = vitscope.load_audit(home / "audit", progress=False)._findings.survey
    assert_same(survey.head_features, linear_head(cheat).features(read_pixels(survey.examples, cheat.preprocess)))
    images, call = [], forward._call

    def counted(model, module, pixels, trace):
        images.append(len(pixels))
        return call(model, module, pixels, trace)

    monkeypatch.setattr(forward, "_call", counted)
    reused, passes = repair(audited), sum(images)
    images.clear()
    monkeypatch.setitem(vars(audited._findings.survey), "head_features", None)  # as in a large audit, or an old one
    recomputed = repair(audited)
    assert sum(images) == passes + len(survey.examples) - SPOT_CHECKS
    pixels = read_pixels(survey.examples, cheat.preprocess)
    assert_same(reused.model.predict(pixels), recomputed.model.predict(pixels), 0.01)


def test_kept_features_that_the_model_no_longer_gives_are_not_used(cheat, home, quick):
    """As happens in another precision. A model with other weights is refused."""
    audit = vitscope.audit(cheat, home / "train.csv", limit=30, progress=False)
    audit._findings.survey.head_features.neg_()
    with_stale = repair(audit, ignore="C0")
    vars(audit._findings.survey)["head_features"] = None
    assert with_stale["held_out"] == repair(audit, ignore="C0")["held_out"]


def test_a_model_that_takes_one_image_at_a_time_gives_each_image_its_own_features_and_tokens():
    batched = zoo.model("timm-vit")
    single = vitscope.load(zoo.OneAtATime(batched.module), image_size=32)
    assert_same(*(linear_head(model).features(zoo.pixels(3)) for model in (single, batched)))
    assert_same(*(TokenReader(model, None).tokens(zoo.pixels(3)).late for model in (single, batched)), 0.01)


class OddHead(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.network, self.form = zoo.module("timm-vit"), form

    def forward(self, pixels):
        tokens, head = self.network.forward_features(pixels), self.network.head
        if self.form == "squeezed":
            return head(tokens[:, 0].squeeze()).view(len(pixels), -1)
        if self.form == "two views":
            return sum(head(torch.cat([tokens[:, 0], tokens.mean(1)])).chunk(2))
        return head(tokens.flatten(0, 1)).unflatten(0, (len(pixels), -1)).mean(1)


@pytest.mark.parametrize("form", ["squeezed", "two views", "on each patch"])
def test_an_odd_head_does_not_stop_an_audit(form):
    model = vitscope.load(OddHead(form), image_size=32)
    head = head_to_watch(model, 100)
    if form == "squeezed":
        assert_same(head.features(zoo.pixels(3)[:1]), head.features(zoo.pixels(3))[:1])
    else:
        assert head is None


def test_an_audit_of_format_1_is_not_repaired_for_a_model_without_batches(audited, monkeypatch):
    survey = audited._findings.survey
    monkeypatch.setitem(vars(survey), "background_classes", None)
    survey.check_cue_places()
    monkeypatch.setitem(vars(survey.model.structure), "takes_batches", False)
    with pytest.raises(vitscope.InputError, match="Run it again"):
        repair(audited)
