import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import jensenshannon
from scipy.stats import spearmanr
from zoo import assert_same

from vitscope.compact import losses
from vitscope.compact.export import export
from vitscope.compact.network import Conditioning, ZachViT, fused
from vitscope.compact.quantise import integers
from vitscope.compact.raso import RASO
from vitscope.compact.runtime import OnnxModel
from vitscope.compact.scores import classification_scores, map_agreement
from vitscope.compact.splits import Classes
from vitscope.compact.stored import Compact


def images(count=3, seed=0):
    coarse = torch.rand(count, 3, 28, 28, generator=torch.Generator().manual_seed(seed))
    return (255 * F.interpolate(coarse, 224, mode="bilinear")).byte()


def calibrated(outputs=3, conditioning=None, narrow=False):
    network = ZachViT(outputs, conditioning=conditioning, narrow=narrow)
    with torch.no_grad():
        for number, (name, weight) in enumerate(network.named_parameters()):
            if "bias" in name or "norm" in name:
                weight += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(number))
        network.set_dropout_generator(torch.Generator().manual_seed(0))
        network(images(seed=9) / 255)
    labels = list("abc"[: max(outputs, 2)])
    return Compact(network.eval().requires_grad_(False), Classes(labels, labels, "macro_f1"))


@pytest.fixture(scope="module", params=[(1, None), (3, Conditioning(30, 4)), (3, Conditioning(30, 4), True)])
def compact(request):
    return calibrated(*request.param)


@pytest.mark.parametrize("classes", [1, 4, 11])
def test_the_baseline_has_the_papers_number_of_parameters(classes):
    assert sum(p.numel() for p in ZachViT(classes, explains=False).parameters()) == 248_192 + 65 * classes


def test_the_unquantised_network_is_its_equations():
    network, x = calibrated().network, images(1) / 255

    def linear(layer, x):
        layer = getattr(layer, "projection", layer)
        return x @ layer.weight.T + layer.bias

    h, stages = linear(network.patch_embedding, F.unfold(x, 16, stride=16)[0].T).relu(), []
    for block in network.blocks:
        mha, n = block.attention, F.layer_norm(h, [128], *block.attention_norm.parameters(), 1e-6)
        heads = zip(*(linear(part, n).chunk(8, dim=1) for part in (mha.query, mha.key, mha.value)), strict=True)
        a = h + linear(mha.out, torch.cat([(q @ k.T / q.shape[1] ** 0.5).softmax(1) @ v for q, k, v in heads], dim=1))
        h = (linear(block.shortcut, a) if block.shortcut else a) + linear(block.dense, block.norm(a)).relu()
        stages.append(h)
    late = linear(network.head[2], linear(network.head[1], linear(network.head[0], h).relu()).relu())
    expected = 0.25 * linear(network.early_head, stages[0]).mean(0) + 0.75 * late.mean(0)
    assert_same(fused(network.stages(network.patches(x), False)).sum(1)[0], expected, 1e-5)
    assert_same(network(x)[0], expected, 0.05)


def test_the_evidence_adds_up_and_shuffling_patches_only_moves_it(compact):
    x, order = images() / 255, torch.randperm(196, generator=torch.Generator().manual_seed(0))
    shuffled = F.fold(F.unfold(x, 16, stride=16)[..., order], 224, 16, stride=16)
    evidence = compact.network.evidence(x)
    assert evidence.shape[2:] == (14, 14)
    assert_same(evidence.sum((2, 3)), compact.network(x), 1e-5)
    assert_same(compact.network(shuffled), compact.network(x), 2e-3)
    assert_same(compact.network.evidence(shuffled).flatten(2), evidence.flatten(2)[..., order], 0.05)
    baseline = ZachViT(3, explains=False).eval()
    assert_same(baseline(shuffled), baseline(x), 1e-5)


def test_rounding_is_half_to_even_and_its_gradient_passes_straight_through():
    x = torch.tensor([0.25, 0.75, 1.25, -0.25, 100.0, -100.0], requires_grad=True)
    rounded = integers(x, torch.tensor(0.5))
    assert rounded.tolist() == [0, 2, 2, 0, 127, -128] and torch.autograd.grad(rounded.sum(), x)[0].eq(2).all()


def test_the_graph_computes_the_network_and_no_image_depends_on_its_batch(compact):
    deployed, x = OnnxModel(export(compact)), images().numpy()
    x[2] //= 8
    assert deployed.integer_products() == 16 and deployed.labels == compact.classes.labels
    (logits, evidence), (trained_logits, trained_evidence) = deployed(x), compact(x)
    assert np.allclose(evidence.sum((2, 3)), logits, atol=1e-5) and np.allclose(logits, trained_logits, atol=0.02)
    # A value within a rounding error of a tie may go either way. Through attention, that moves every patch a little.
    assert map_agreement(evidence.reshape(3, -1), trained_evidence.reshape(3, -1))["map_cosine"].min() > 0.999
    assert np.array_equal(deployed(x[2:])[1], evidence[2:]) and np.allclose(
        compact(x[2:])[0], trained_logits[2:], atol=1e-3
    )
    assert len(deployed.content) < 0.3 * 4 * sum(p.numel() for p in compact.network.parameters())
    plain = fused(compact.network.stages(compact.network.patches(torch.from_numpy(x) / 255), False)).sum(1)
    for form in ("float32", "float32-tuned"):
        assert np.allclose(OnnxModel(export(compact, form))(x)[0], plain, atol=1e-4)


def integer_products(content, x):
    """Each product's weights, and its sums on these images."""
    model = onnx.load_from_string(content)
    products = [node for node in model.graph.node if node.op_type == "MatMulInteger"]
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    names = [node.output[0] for node in products]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(n, onnx.TensorProto.INT32, None) for n in names)
    sums = onnxruntime.InferenceSession(model.SerializeToString()).run(names, {"image": (x / 255).numpy()})
    return [constants[node.input[1]] for node in products], sums


def test_no_input_can_saturate_a_product_of_the_default_file():
    """Without VNNI, x86 adds each pair of u8 × s8 products in 16 bits."""
    compact = calibrated(1, Conditioning(30, 4), narrow=True)
    for weight in compact.network.parameters():
        weight.copy_(weight.sign() * weight.abs().mean())  # every weight is the largest of its row
    compact.network.patch_embedding.projection.weight.fill_(0.01)
    x = torch.cat([torch.full_like(images(1), 255), images(1)])
    weights, sums = integer_products(export(compact), x)
    assert len(weights) == 16 and {weight.dtype.name for weight in weights} == {"int8"}
    assert 2 * 255 * max(np.abs(weight.astype(int)).max() for weight in weights) == 32_130 < 2**15
    assert (sums[0][0] == 768 * 255 * 63).all()
    assert np.array_equal(sums[0], integer_products(export(compact, "u8"), x)[1][0])


def test_eight_bit_weights_never_get_the_product_that_could_saturate():
    assert OnnxModel(export(calibrated(1))).metadata.arithmetic == "u8"


def test_signed_and_unsigned_graphs_give_the_same_integers(compact):
    sums = {}
    for arithmetic, kind in (("u8", "uint8"), ("s8", "int8")):
        weights, sums[arithmetic] = integer_products(export(compact, arithmetic), images())
        assert len(weights) == 16 and {weight.dtype.name for weight in weights} == {kind}
    assert all(np.array_equal(*pair) and pair[0].any() for pair in zip(*sums.values(), strict=True))
    if not compact.network.conditioning:
        layer = compact.network.patch_embedding
        rounded = integers(compact.network.patches(images() / 255), layer.quantiser.scale).long()
        assert np.array_equal(
            sums["u8"][0].reshape(3, 196, -1), rounded @ layer.projection.integer_weight()[0].long().T
        )


def test_the_adaptive_graph_gives_the_same_results_whichever_product_it_takes(compact):
    x, model = images().numpy(), onnx.load_from_string(export(compact, "adaptive"))
    expected, adaptive = OnnxModel(export(compact, "u8"))(x), OnnxModel(model.SerializeToString())
    assert adaptive.integer_products() == 16 and len(adaptive.content) < 0.3 * 4 * 248_192
    (probe,) = (node for node in model.graph.node if node.op_type == "Equal")
    probe.op_type = "Greater"  # false on any processor, as Equal is on one that saturates
    for deployed in (adaptive, OnnxModel(model.SerializeToString())):
        assert all(np.array_equal(*pair) for pair in zip(deployed(x), expected, strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_raso_never_opposes_the_first_loss_and_ignores_the_seconds_scale(seed):
    g, a = torch.randn(2, 7, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)

    def step(scale):
        first, second, unused = (torch.zeros(n, dtype=torch.float64, requires_grad=True) for n in (3, 4, 1))
        w = torch.cat([first, second])
        conflict = RASO(torch.optim.SGD([first, second, unused], lr=1), weight=0.7).step(w @ g, scale * (w @ a))
        assert unused.grad is None and conflict == bool(scale * g @ a < 0)
        return -torch.cat([first, second]).detach()

    w = torch.ones(2, requires_grad=True)
    assert not RASO(torch.optim.SGD([w], lr=1)).step(w.sum(), torch.tensor(0.0)) and not w.any()
    u = a * g.norm() / a.norm()
    assert torch.allclose(step(1), g + 0.7 * (u if u @ g > 0 else u - g * (u @ g) / (g @ g)))
    assert step(1) @ g >= g @ g - 1e-12 and torch.equal(step(0), g)
    assert torch.allclose(step(1e-9), step(1)) and torch.allclose(step(1e9), step(1))


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_agreement_loss_is_two_jensen_shannon_divergences(outputs):
    e1, e2, f1, f2 = torch.randn(4, 1, 20, outputs, generator=torch.Generator().manual_seed(0))
    sign = -1 if outputs == 1 else 1
    p1, p2, p, q = ((sign * e[0, :, 0]).softmax(0) for e in (e1, e2, 0.25 * e1 + 0.75 * e2, 0.25 * f1 + 0.75 * f2))
    loss = losses.agreement_loss([e1, e2], [f1, f2], torch.tensor([0]))
    assert loss.item() == pytest.approx(jensenshannon(p1, p2) ** 2 + jensenshannon(p, q) ** 2, rel=1e-4)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_flat_map_does_not_minimise_the_sufficiency_loss(outputs):
    """For a model whose logit is the sum of the evidence that is shown."""
    label, peaked = F.one_hot(torch.tensor([1, 1]), max(outputs, 2)).float(), torch.zeros(2, 8, outputs)
    peaked[:, [2, 5], outputs // 2] = 3
    shows_top = torch.tensor([True, False])

    def loss(evidence):
        shown = losses.top_patches([evidence], label.argmax(1)) == shows_top[:, None]
        return losses.sufficiency_loss((evidence * shown[..., None]).sum(1), label, shows_top).item()

    assert losses.top_patches([peaked], label.argmax(1))[0].nonzero()[:, 0].tolist() == [2, 5]
    assert loss(peaked) == pytest.approx(np.log(max(outputs, 2)) / 2, abs=0.01)
    flat = peaked.mean(1, keepdim=True).expand_as(peaked)
    assert all(loss(scale * flat) > loss(peaked) + 0.2 for scale in (0, 0.1, 0.3, 1, 10))


def test_scores_have_their_known_values():
    scores = classification_scores(np.array([[-1.0], [-1], [2], [3], [-2]]), np.array([0, 0, 0, 1, 1]))
    assert scores.confusion == [[2, 1], [1, 1]]
    assert (scores.accuracy, scores.balanced_accuracy, scores.macro_f1) == pytest.approx((0.6, 7 / 12, 7 / 12))
    first = np.arange(20.0)[None]
    second = first[:, [*range(17), 18, 17, 19]]
    agreement = map_agreement(first, second)
    assert agreement["rank_correlation"][0] == pytest.approx(spearmanr(first[0], second[0]).statistic)
    assert agreement["top_overlap"][0] == 0.5
