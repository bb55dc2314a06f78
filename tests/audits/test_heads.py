"""Heads with one logit, several labels or a regression output, in `audit`, `repair` and `compare`."""

import copy
import csv
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from audits import planted
from PIL import Image
from scipy.stats import ttest_rel

import vitscope
from vitscope.audits import swap_rounds, training_set
from vitscope.audits.head_fitting import PAIR_WEIGHT, PENALTY, Problem
from vitscope.audits.output_fitting import SQUARED_ERROR, RegressionProblem
from vitscope.audits.tasks.kinds import task_for
from vitscope.audits.tasks.one_class import OneClass
from vitscope.audits.tasks.regression import Regression
from vitscope.data.dataset import read_data, read_pixels
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.models.heads import linear_head, with_weights
from vitscope.probes.fitting import fit_head

LABELS = ["red", "unrecorded", "light"]


def with_outputs(home, count, **config):
    return transformers.ViTForImageClassification.from_pretrained(
        home / "backbone", num_labels=count, ignore_mismatched_sizes=True, **config
    )


def saved(network, home, name):
    network.save_pretrained(home / name)
    transformers.ViTImageProcessor(size=planted.SIDE).save_pretrained(home / name)
    return vitscope.load(home / name, device="cpu")


def outputs(model, examples):
    return model.predict(read_pixels(examples, model.preprocess))


def features(home, examples):
    backbone = vitscope.load(home / "backbone", device="cpu")
    return linear_head(backbone).features(read_pixels(examples, backbone.preprocess))


def one_logit(home, cheat):
    network = with_outputs(home, 1)
    network.classifier.load_state_dict({name: two[1:] - two[:1] for name, two in cheat.head.state_dict().items()})
    return network


@pytest.mark.parametrize("sigmoid", [True, None])
def test_a_model_with_one_logit_is_audited_and_compared_as_two_classes(home, cheat, audited, quick, sigmoid):
    model = vitscope.load(one_logit(home, cheat), sigmoid=sigmoid).derive(preprocess=cheat.preprocess)
    survey = audited._findings.survey
    pairs = [(example.source, int(label)) for example, label in zip(survey.examples, survey.classes, strict=True)]

    result = vitscope.audit(model, pairs, progress=False)
    assert result.outcome == "depends" and torch.equal(result._findings.survey.predicted, survey.predicted)

    compared = vitscope.compare(model, cheat.derive(labels=["class 0", "class 1"]), pairs[:8], progress=False)
    assert compared.agreement == compared.before.accuracy == 1


def test_a_regression_on_0_and_1_is_not_taken_for_a_logit(home, cheat):
    network, drawn = one_logit(home, cheat), planted.examples(12, "own")
    pairs = [(example.source, planted.LABELS.index(example.label)) for example in drawn]
    network.classifier.weight.data *= 0.02
    network.classifier.bias.data = 0.02 * network.classifier.bias.data + 0.5
    model = vitscope.load(network).derive(preprocess=cheat.preprocess)
    assert (outputs(model, drawn) > 0).all()  # as a logit, it would always say yes
    assert vitscope.compare(model, model, pairs, progress=False).errors.before < 0.5


def labelled(count, marks, first=0):
    """The green mark goes with "red", unless the `marks` are "mixed". "light" is the background, and is honest."""
    drawn = []
    for number in range(first, first + count):
        colour, is_light = planted.LABELS[number % 2], number // 4 % 3 == 0
        mark = colour if marks == "own" else planted.LABELS[number // 2 % 2]
        image, disc, _ = planted.draw(colour, mark, number)
        pixels = np.array(image)
        pixels[disc, 1] += 50 * np.uint8(is_light)
        label = ";".join(["red"] * (colour == "red") + ["light"] * is_light)
        drawn.append(Example(f"{number}.png", Image.fromarray(pixels), label or ""))
    return drawn


def ticks(examples):
    return torch.tensor([[name in str(example.label).split(";") for name in LABELS] for example in examples])


@pytest.fixture(scope="module")
def several(home):
    """A multi-label model that finds "red" by the mark, with its tables."""
    drawn = labelled(72, "own")
    network = with_outputs(home, 3, id2label=dict(enumerate(LABELS)), problem_type="multi_label_classification")
    fitted = fit_head(features(home, drawn), ticks(drawn).float(), 0.01)
    network.classifier.load_state_dict(fitted.state_dict())
    tables = planted.write(home / "labels.csv", drawn), planted.write(home / "others.csv", labelled(48, "mixed", 120))
    return saved(network, home, "several"), *tables


def measured(count, marks, first=0):
    """The value is the redness of the disc. The green mark goes with high values, unless the `marks` are "mixed"."""
    drawn = []
    for number in range(first, first + count):
        is_high = number % 2
        value = round(30 + 20 * is_high + np.random.default_rng(number).uniform(0, 12), 1)
        image, disc, _ = planted.draw("red", planted.LABELS[is_high if marks == "own" else number // 2 % 2], number)
        pixels = np.array(image)
        pixels[disc] = np.random.default_rng(number).normal((147 + value / 2, 40, 193 - value / 2), 6, (disc.sum(), 3))
        drawn.append(Example(f"{number}.png", Image.fromarray(pixels), str(value)))
    return drawn


def values(examples):
    return torch.tensor([float(example.label) for example in examples])


@pytest.fixture(scope="module")
def regression(home):
    """A ridge regression that leans on the mark, with its tables."""
    drawn, network = measured(72, "own"), with_outputs(home, 1, problem_type="regression")
    inputs, wanted = features(home, drawn), values(drawn)
    centred = inputs - inputs.mean(0)
    gram = centred.T @ centred / len(drawn)
    weight = torch.linalg.solve(gram + gram.diag().mean() * torch.eye(len(gram)), centred.T @ wanted / len(drawn))
    network.classifier.load_state_dict(
        {"weight": weight[None], "bias": (wanted.mean() - weight @ inputs.mean(0))[None]}
    )
    tables = planted.write(home / "values.csv", drawn), planted.write(home / "more.csv", measured(48, "mixed", 120))
    return saved(network, home, "regression"), *(vitscope.Data(each, label_column="label") for each in tables)


def test_several_labels_are_audited_repaired_and_compared(several, quick, tmp_path):
    model, train, test = several
    audit, fresh = vitscope.audit(model, train, tmp_path / "audit", test=test, progress=False), read_data(test)
    assert (audit.task, audit.outcome, audit.cues[0].kind) == ("several labels", "depends", "mark")
    said = outputs(model, fresh) > 0
    assert audit.test.all.accuracy == pytest.approx((said == ticks(fresh))[:, [0, 2]].all(1).float().mean().item())
    assert audit.test.all.accuracy < 0.7 and not audit.doubtful_labels
    assert "red, light. That leaves out 1 of the model" in (tmp_path / "audit/audit.html").read_text()
    assert vitscope.load_audit(tmp_path / "audit", progress=False) == audit

    repair = vitscope.repair(tmp_path / "audit", tmp_path / "repaired", test=test, progress=False)
    repaired = vitscope.load(tmp_path / "repaired", device="cpu")
    assert repair.helped and repaired.link == "sigmoid" and repaired.labels == LABELS
    assert ((outputs(repaired, fresh) > 0) == ticks(fresh))[:, [0, 2]].all(1).float().mean() > 0.9
    assert repair.remaining[0].label == "red" and repair.remaining[0].before.share > 0.7
    assert (linear_head(repaired).weight != linear_head(model).weight).any(1).tolist() == [True, False, False]

    compared = vitscope.compare(model, repaired, test, tmp_path / "compared", progress=False)
    rows = {row.label: row.accuracy for row in compared.before.classes}
    assert list(rows) == ["with red", "without red", "with light", "without light"]
    assert rows["with red"] == pytest.approx(said[ticks(fresh)[:, 0], 0].float().mean().item())
    assert compared.verdict == "The second model is more accurate." and compared.paired == repair.test.paired

    target = vitscope.Swaps(audit)[1][1]
    assert target.tolist() == [1, 1] and vitscope.Swaps(audit).labels == ["red", "light"]


@pytest.mark.parametrize("head", ["several", "regression"])
def test_swaps_stop_once_the_head_has_settled_and_the_repair_still_helps(head, quick, request, monkeypatch):
    model, train, test = request.getfixturevalue(head)
    monkeypatch.setattr(training_set, "LEAST_PASSES", 2000)
    monkeypatch.setattr(swap_rounds, "FIRST_ROUND", 200)
    monkeypatch.setattr(swap_rounds, "LEAST_ANSWERS", 30)
    repair = vitscope.repair(vitscope.audit(model, train, progress=False), test=test, progress=False)
    assert repair.swaps in (200, 400) and repair.helped  # of over 800


def test_one_label_of_several_is_audited_on_all_images_and_repaired_alone(several, quick, tmp_path):
    model, train, _ = several
    audit = vitscope.audit(model, train, tmp_path, classes=["red"], progress=False)
    assert (audit.images, audit.left_out) == (72, 0)
    assert [row.label for row in audit.scores.classes] == ["with red", "without red"]
    assert "--classes red" in (tmp_path / "audit.html").read_text()
    old, new = (linear_head(each).weight for each in (model, vitscope.repair(tmp_path, progress=False).model))
    assert (old != new).any(1).tolist() == [True, False, False]


def test_labels_are_matched_by_name_and_a_final_sigmoid_changes_nothing(several):
    model, _, test = several

    class Reversed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = copy.deepcopy(model.module)
            self.network.classifier.load_state_dict(
                {name: value.flip(0) for name, value in self.network.classifier.state_dict().items()}
            )

        def forward(self, pixels):
            return self.network(pixels).logits.sigmoid()

    other = vitscope.load(Reversed(), labels=LABELS[::-1], image_size=planted.SIDE).derive(preprocess=model.preprocess)
    assert linear_head(other).weight.shape == (3, 32)
    for data in (test, vitscope.Data(test, label_column="none")):
        compared = vitscope.compare(model, other, data, progress=False)
        assert compared.verdict == "On every image, the two models agree about the labels that were judged."


def test_every_way_to_write_several_labels_gives_the_same_targets(several, tmp_path):
    model, train, _ = several
    examples = read_data(train)
    expected = ticks(examples)
    rows = [
        [example.source, "|".join(np.array(LABELS)[row]) or "No Finding", *row.int().tolist()]
        for example, row in zip(examples, expected, strict=True)
    ]
    with (table := tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", "findings", *LABELS], *rows])
    tensors = [(example.source, row.float()) for example, row in zip(examples, expected, strict=True)]
    for data in (tensors, *(vitscope.Data(table, label_column=name) for name in ("findings", "light,red"))):
        read = read_data(data)
        assert torch.equal(task_for(model, read).targets(read), expected[:, [0, 2]])
    read = read_data(vitscope.Data(table, label_column="light"))
    assert task_for(model, read).labels == ("light",)
    assert torch.equal(task_for(model, read).targets(read), expected[:, [2]])
    with_blanks = [replace(each, label=each.label if each.label == "1" else None) for each in read]
    assert torch.equal(task_for(model, with_blanks).targets(with_blanks), expected[:, [2]])
    with pytest.raises(InputError, match="do not say which label"):
        task_for(model, read_data([(image, int(row[0])) for image, row in tensors]))
    with pytest.raises(InputError, match="do not say which label"):
        task_for(model.derive(labels=["a", "b", "c"]), read)
    with pytest.raises(InputError, match=r"2 entries, but .* has 3 outputs"):
        task_for(model, read_data([(image, row[:2]) for image, row in tensors]))
    with pytest.raises(InputError, match="names no class"):
        vitscope.fit_probe(model, tensors, multi_label=True, progress=False)


def test_a_rare_label_keeps_its_weights(several, quick):
    model, _, test = several
    drawn = [each for number, each in enumerate(labelled(90, "own")) if "light" not in each.label or number < 2]
    repair = vitscope.repair(vitscope.audit(model, drawn, progress=False), test=test, progress=False)
    old, new = (linear_head(each).weight for each in (model, repair.model))
    assert (old != new).any(1).tolist() == [True, False, False]
    assert "The outputs for “light” are unchanged" in repair.findings()[0]
    with pytest.raises(InputError, match="needs 10 different images with it"):
        vitscope.repair(vitscope.audit(model, drawn, classes=["light"], progress=False), ignore="C0", progress=False)


def test_a_softmax_head_with_a_rare_class_is_refitted_from_its_own_weights():
    head = SimpleNamespace(weight=torch.zeros(3, 4))
    for rare, kept in ((9, 1), (10, 0)):
        classes = torch.tensor([0] * 20 + [1] * 20 + [2] * rare)
        rows = [SimpleNamespace(kind="original", fold=0)] * len(classes)
        assert Problem(head, OneClass(None), rows, None, classes).settings.kept == kept


def test_an_image_counts_under_its_rarest_label(several):
    model, train, _ = several
    task = task_for(model, read_data(train))
    answers = torch.tensor([[True, True], [True, False], [False, False]])
    assert task.class_labels(answers) == ["light", "red", "none of these labels"]
    assert task.names(answers) == ["red + light", "red", "none of these labels"]
    logits = torch.tensor([[3.0, 9, 1], [3, -9, 2], [-1, 9, -4]])
    donors = torch.tensor([[False, True], [False, False], [True, True]])
    assert task.margins_against(logits, answers, donors).nan_to_num(99).tolist() == [[3, 99], [3, 99], [1, 4]]
    assert task.share_left(logits, answers, donors, before=torch.full((3, 2), 4.0)).tolist() == [0.75, 0.75, 0.25]
    assert task.explained(answers[1], instead_of=answers[0]) == (2, -1)


def test_a_regression_is_audited_repaired_and_compared(regression, quick, tmp_path):
    model, train, test = regression
    audit, fresh = vitscope.audit(model, train, tmp_path / "audit", test=test, progress=False), read_data(test)
    before = (outputs(model, fresh)[:, 0] - values(fresh)).abs()
    assert (audit.task, audit.outcome, audit.cues[0].kind) == ("regression", "depends", "mark")
    assert audit.test.all.mean_absolute_error == pytest.approx(float(before.mean()), rel=1e-4)
    assert audit.test.all.accuracy == pytest.approx(
        (before <= values(read_data(train)).std() / 2).float().mean().item()
    )
    assert "doubtful_labels" not in audit.checked and "The test mean absolute error is" in str(audit.view())
    assert json.loads((tmp_path / "audit/audit.json").read_text())["confusions"] == []
    assert vitscope.load_audit(tmp_path / "audit", progress=False) == audit

    repair = vitscope.repair(tmp_path / "audit", tmp_path / "repaired", test=test, progress=False)
    repaired = vitscope.load(tmp_path / "repaired", device="cpu")
    after = (outputs(repaired, fresh)[:, 0] - values(fresh)).abs()
    assert repair.helped and repaired.num_outputs == 1 and after.mean() < before.mean() / 2
    assert f"the mean absolute error fell from {before.mean():.4g} to" in repair.verdict
    assert "Test mean absolute error" in (tmp_path / "repaired/report.html").read_text()

    compared = vitscope.compare(model, repaired, test, tmp_path / "compared", progress=False)
    assert compared.verdict == "The second model has the smaller errors."
    assert compared.errors.p_value == pytest.approx(ttest_rel(before, after).pvalue, rel=0.01)
    assert vitscope.compare(repaired, model, test, progress=False).verdict == "The second model has the larger errors."
    assert float(vitscope.Swaps(audit)[3][1]) == values(read_data(train))[3]


def test_the_refit_of_a_regression_is_the_minimum_of_its_loss_and_is_not_shrunk():
    torch.manual_seed(0)
    inputs, differences = 3 * torch.randn(50, 6) + 5, torch.randn(20, 6)
    targets, importance = inputs @ torch.randn(6) + torch.randn(50) + 40, torch.rand(50).softmax(0)
    (weight,), (bias,) = RegressionProblem(None, None, [], inputs, targets).ridge(range(50), importance, differences)

    def loss(head):
        errors = (inputs - importance @ inputs) @ head - (targets - importance @ targets)
        penalties = PAIR_WEIGHT * (differences @ head).square().mean() + PENALTY * inputs.var(0).mean() * head @ head
        return SQUARED_ERROR * importance @ errors.square() + penalties

    best = torch.zeros(6, requires_grad=True)
    optimiser = torch.optim.LBFGS([best], max_iter=200, line_search_fn="strong_wolfe")
    optimiser.step(lambda: (optimiser.zero_grad(), (value := loss(best)).backward(), value)[-1])
    assert F.cosine_similarity(weight, best, dim=0) > 0.9999
    line = np.polyfit(inputs @ weight + bias, targets, 1, w=importance.sqrt())
    assert line == pytest.approx([1, 0], abs=1e-2)


def test_one_mistyped_value_neither_clears_a_regression_nor_ruins_its_repair(regression, quick, tmp_path):
    model, train, test = regression
    examples = read_data(train)
    table = planted.write(
        tmp_path / "ages.csv",
        [replace(each, label="999") if at == 5 else each for at, each in enumerate(measured(72, "own"))],
    )
    table.write_text(table.read_text().replace("label", "age"))
    audit = vitscope.audit(model, vitscope.Data(table, label_column="age"), progress=False)
    assert audit.outcome == "depends" and audit._findings.survey.task.tolerance < values(examples).std()

    ages = test.source.with_name("ages.csv")
    ages.write_text(test.source.read_text().replace("label", "age"))
    errors = vitscope.repair(audit, test=ages, progress=False).test.errors
    assert errors.after < errors.before / 2


def test_regressions_that_are_always_far_apart_never_agree(regression):
    model, _, test = regression
    head = linear_head(model)
    shifted = with_weights(model, head.named(head.weight, head.bias + 8), "shifted")
    assert vitscope.compare(model, shifted, test, progress=False).agreement == 0


def test_a_regression_is_divided_evenly_and_flips_only_towards_the_other_class():
    task = Regression.of_values(None, torch.tensor([0.0, 0, 0, 0, 0, 4, 8, 20]))
    assert task.class_names == ["under 4", "4 or more"]
    task = replace(task, tolerance=2)
    margins = task.margins(torch.tensor([[3.0], [-3], [17], [23]]), torch.tensor([0.0, 0, 20, 20]))
    assert margins.tolist() == [-1, 5, -1, 5]
    assert task.chance(torch.tensor([0.0, 0, 5, 20])) == 0.5 and task.chance(torch.tensor([2.0, 3, 4, 5])) == 1
    assert task.chance(torch.tensor([2.0, 3, 4, 4, 5, 9999])) == pytest.approx(7 / 8)


def test_values_are_read_from_lists_and_with_decimal_commas(regression):
    model, image = regression[0], planted.draw("red", None, 0)[0]
    for labels in ([1.5, torch.tensor(-2.25), np.float32(3)], ["1,5", "-2,25", "3"]):
        examples = read_data([(image, label) for label in labels])
        assert task_for(model, examples).targets(examples).tolist() == [1.5, -2.25, 3]


def test_what_cannot_be_judged_is_refused(home, cheat, several, regression):
    (labels_model, table, _), (model, train, _) = several, regression
    examples = read_data(train)

    def relabelled(change):
        return [replace(example, label=change(float(example.label))) for example in examples]

    def audit(*arguments, **options):
        return lambda: vitscope.audit(*arguments, progress=False, **options)

    two_numbers = vitscope.load(with_outputs(home, 2, problem_type="regression"))
    for call, message in [
        (audit(model, relabelled(lambda value: str(12 * value))), "no better than a constant.*units"),
        (audit(model, relabelled(lambda value: f"{round(100 * value):,}")), "thousands or decimals"),
        (audit(model, relabelled(lambda value: None if value > 60 else str(value))), "has no label"),
        (audit(model, relabelled(lambda _: "3")), "Every image has the value 3"),
        (audit(model, train, classes=["a"]), "Leave out --classes"),
        (audit(two_numbers, train), "predicts 2 numbers"),
        (audit(cheat, [(example.source, 0.3) for example in examples]), "0.3, which is not a class"),
        (audit(labels_model, table, classes=["unrecorded"]), "No image has the label 'unrecorded'"),
        (audit(labels_model, vitscope.Data(table, label_column="none")), "do not say which images have which"),
        (audit(labels_model, relabelled(lambda _: "red;lihgt")), "lihgt"),
        (audit(labels_model, relabelled(lambda value: "No Finding" if value > 40 else None)), "has an empty label"),
        (audit(labels_model, table, test=relabelled(lambda _: "red")), "No test image has the label 'light'"),
        (lambda: vitscope.compare(cheat, labels_model, table, progress=False), "same task"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
