"""The methods by name, and which models each one applies to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from vitscope.attribution import attention, baselines
from vitscope.attribution.answers import GATED, MEASURED, AnswerMethod
from vitscope.attribution.base import Attribution, Attributor, Request
from vitscope.attribution.contrastive import ContrastiveResLRP
from vitscope.attribution.gate import why_no_gate
from vitscope.attribution.gated import GatedResLRP
from vitscope.attribution.lrp import libra_fullgrad_plus, lrp, reslrp_plus
from vitscope.attribution.measured import MeasuredResLRP, can_measure
from vitscope.errors import InputError, did_you_mean
from vitscope.models.model import Model, OutputKind
from vitscope.rules.recipe import ATTNLRP, CP_LRP, LRP, RESLRP, RESLRP_GAMMA
from vitscope.targets.viewers import viewer_of
from vitscope.tracing.hooks import differentiable

DEFAULT, CONTRASTIVE = "measured-reslrp", "contrastive-reslrp"


@dataclass(frozen=True)
class Method:
    name: str
    run: Attributor
    summary: str = ""
    why_not: Callable[[Model], str | None] = lambda model: None
    needs_gradient: bool = True
    has_layers: bool = False  # whether it can give the tokens' relevance after a block
    shares_pass: bool = False  # whether one forward pass serves several targets of an image
    measures: Callable[[Model], bool] = lambda model: False  # whether it chooses by hiding patches in the mean colour

    def undefined_for(self, model: Model) -> str | None:
        """Why this method does not apply to the model, or None if it does."""
        reason = model.structure.why_not("gradient") if self.needs_gradient else None
        return reason or VARIANTS[model.output_kind].of_method(self).why_not(model)

    def __call__(self, request: Request) -> Attribution:
        with differentiable():
            result = self.run(request.without_repeats() if self.shares_pass else request)
        if not result.relevance.isfinite().all():
            model = request.model
            raise InputError(
                f"{self.name} overflowed on {model.name} in {model.dtype}. Try --dtype bfloat16 or float32."
            )
        return result


def _input_times_gradient(
    name: str, run: Attributor, summary: str = "", why_not: Callable[[Model], str | None] = Method.why_not
) -> Method:
    """A method that ends in `times_input`, and so can map a layer and share a forward pass."""
    return Method(name, run, summary, why_not, has_layers=True, shares_pass=True)


def _needs_one_grid(model: Model) -> str | None:
    reason = model.structure.why_not("attention")
    return reason and f"it follows one set of tokens through all blocks, and {reason}"


def _needs_plain_tokens(model: Model) -> str | None:
    return _needs_one_grid(model) or model.structure.why_not("order")


def _needs_one_width(model: Model) -> str | None:
    if reason := _needs_plain_tokens(model):
        return reason
    if not model.structure.reads_every_block:
        return "it applies the head to every block, and the blocks differ in width"
    return why_no_gate(model)


def _needs_last_tokens(model: Model) -> str | None:
    return model.structure.why_not("grid")


def _needs_evidence(model: Model) -> str | None:
    has_evidence = isinstance(model, baselines.SelfExplaining) and model.has_evidence
    return None if has_evidence else "only models from 'vitscope compact train' have this built-in map"


def _needs_a_feature(model: Model) -> str | None:
    return None if model.outputs_are_activations else "it shows a feature, so it needs a target such as L6#123"


METHODS = {
    method.name: method
    for method in (
        Method(
            DEFAULT,
            MeasuredResLRP(),
            "One of two ResLRP heatmaps, chosen by a test on the image",
            has_layers=True,
            shares_pass=True,
            measures=can_measure,
        ),
        _input_times_gradient(CONTRASTIVE, ContrastiveResLRP(), "ResLRP with linear γ, minus what all classes share"),
        _input_times_gradient("gated-reslrp", GatedResLRP(), "ResLRP with linear γ, times a class gate", why_no_gate),
        _input_times_gradient("reslrp-gamma", partial(lrp, RESLRP_GAMMA), "CP attention, residual γ and linear γ"),
        _input_times_gradient("reslrp", partial(lrp, RESLRP), "As published: AttnLRP and residual γ = 1"),
        Method("reslrp+", reslrp_plus, "ResLRP, averaged over four shifted inputs"),
        _input_times_gradient("attnlrp", partial(lrp, ATTNLRP), "LRP through the attention weights"),
        _input_times_gradient("cp-lrp", partial(lrp, CP_LRP), "LRP with attention held constant"),
        Method("legrad", attention.legrad, "Attention gradients of each block's read-out", _needs_one_width),
        Method("libra-fullgrad+", libra_fullgrad_plus, "Block inputs and biases under LibraGrad", _needs_plain_tokens),
        Method("chefer-lrp", attention.chefer_lrp, "Rollout of gradient × attention's relevance", _needs_plain_tokens),
        Method("chefer-rollout", attention.chefer_rollout, "Rollout of gradient × attention", _needs_one_grid),
        Method(
            "grad-rollout", attention.grad_rollout, "Rollout of the top tenth of gradient × attention", _needs_one_grid
        ),
        Method(
            "rollout",
            attention.rollout,
            "Attention rollout; the same for every class",
            _needs_one_grid,
            needs_gradient=False,
        ),
        _input_times_gradient("input-x-grad", baselines.input_x_grad, "Input × plain gradient"),
        Method("saliency", baselines.saliency, "Magnitude of the plain gradient"),
        Method("integrated-gradients", baselines.integrated_gradients, "Gradients at 32 points from zero to the image"),
        Method("grad-cam", baselines.grad_cam, "Last tokens, weighted by their mean gradient", _needs_last_tokens),
        Method("rise", baselines.rise, "500 forward passes under random masks", needs_gradient=False),
        Method(
            "activation-map", baselines.activation_map, "Where a feature fires", _needs_a_feature, needs_gradient=False
        ),
        Method("evidence", baselines.evidence, "A compact model's own map; it sums to the logit", _needs_evidence),
        Method("random", baselines.random, "Noise: the chance level", needs_gradient=False),
    )
}

FOR_ANSWERS: dict[str, Attributor] = {
    DEFAULT: MEASURED,
    "gated-reslrp": GATED,
    "reslrp-gamma": AnswerMethod(RESLRP_GAMMA),
    "reslrp": AnswerMethod(RESLRP),
    "attnlrp": AnswerMethod(ATTNLRP),
    "cp-lrp": AnswerMethod(CP_LRP),
    "input-x-grad": AnswerMethod(None),
    "random": baselines.random,
}


def _for_answers(method: Method) -> Method:
    if method.name in FOR_ANSWERS:
        run = FOR_ANSWERS[method.name]
        return replace(method, run=run, why_not=lambda _: None, shares_pass=False, measures=lambda _: run is MEASURED)
    if method.name in METHODS:
        return replace(method, why_not=lambda model: f"a vision-language model takes {', '.join(FOR_ANSWERS)}")
    return method


def _of_recipe(recipe: LRP) -> Method:
    return _input_times_gradient(repr(recipe), partial(lrp, recipe))


def _of_recipe_for_answers(recipe: LRP) -> Method:
    return replace(_of_recipe(recipe), run=AnswerMethod(recipe), shares_pass=False)


class Variants(NamedTuple):
    """How methods and recipes are adapted to one kind of model output."""

    of_method: Callable[[Method], Method]
    of_recipe: Callable[[LRP], Method]


VARIANTS: dict[OutputKind, Variants] = {
    "scores": Variants(lambda method: method, _of_recipe),
    "answer": Variants(_for_answers, _of_recipe_for_answers),
}

MethodLike = str | LRP | Method | None


def method_named(name: str) -> Method:
    if name.lower() not in METHODS:
        raise InputError(f"There is no method {name!r}. {did_you_mean(name, METHODS, 'See: vitscope methods')}")
    return METHODS[name.lower()]


def choose_method(model: Model, method: MethodLike, layer: int | None = None) -> Method:
    """The method to run. None is the default. With `layer`, it must be able to map that block's tokens."""
    variants = VARIANTS[model.output_kind]
    if isinstance(method, LRP):
        chosen = variants.of_recipe(method)
    elif isinstance(method, Method):
        chosen = variants.of_method(method)
    elif isinstance(method, str | None):
        chosen = variants.of_method(method_named(DEFAULT if method is None else method))
    else:
        raise InputError(f"{method!r} is not a method. Give a name such as 'reslrp', or a vitscope.LRP recipe.")
    if reason := chosen.undefined_for(model):
        raise InputError(f"{chosen.name} is undefined for {model.name}: {reason}. See: vitscope methods --model ID")
    if layer is not None:
        viewer_of(model).check_layer(layer)
        if not chosen.has_layers:
            able = ", ".join(name for name, known in METHODS.items() if known.has_layers)
            raise InputError(f"{chosen.name} gives no relevance for a layer. Use one of {able}.")
    return chosen
