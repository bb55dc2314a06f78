import math

import pytest
import torch
import torch.nn.functional as F
from zoo import assert_same

from vitscope.features.autoencoder import Autoencoder, geometric_median, standardise
from vitscope.features.autoencoder_trainer import AutoencoderTrainer, KSearch, auxiliary_loss, largest_k, unexplained
from vitscope.features.clip_naming import coherence
from vitscope.features.scaling_law import fit_law
from vitscope.models.precision import lowered
from vitscope.sparse import topk
from vitscope.sparse.base_trainer import DEAD_AFTER


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def coder(width=150, features=96, k=5):
    shapes = (features, width), (features,), (features, width), (width,)
    return Autoencoder(*(random(*shape, seed=seed) for seed, shape in enumerate(shapes)), k)


def dense_codes(sae, tokens):
    scores = ((tokens - sae.decoder_bias) @ sae.encoder.T + sae.encoder_bias).relu()
    return scores * (scores >= scores.topk(sae.k or sae.features).values[:, -1:])


def planted(count, seed, width=24, atoms=32, active=3):
    generator = torch.Generator().manual_seed(seed)
    dictionary = F.normalize(random(atoms, width, seed=99))
    chosen = torch.rand(count, atoms, generator=generator).topk(active).indices
    weights = 1 + torch.rand(count, active, 1, generator=generator)
    return (dictionary[chosen] * weights).sum(1), dictionary


@pytest.mark.parametrize(("columns", "k"), [(96, 1), (96, 5), (97, 5), (512, 8), (64, 64)])
def test_top_k_is_exact(columns, k):
    scores = random(40, columns)
    values, indices = topk.top_k(scores, k)
    assert torch.equal(indices.sort().values, scores.topk(k).indices.sort().values)
    assert torch.equal(values, scores.gather(1, indices))


@pytest.mark.parametrize("k", [5, 80, None])  # at 80, some of the top are negative
@pytest.mark.parametrize("dense_up_to", [0, 1000])
def test_both_kinds_of_step_equal_dense_autograd(k, dense_up_to, monkeypatch):
    monkeypatch.setitem(topk.DENSE_UP_TO, "cpu", dense_up_to)
    sae, tokens = coder(k=k).requires_grad_(), random(600, 150, seed=7).requires_grad_()
    fast, plain = sae.decode(sae.codes(tokens)), dense_codes(sae, tokens) @ sae.decoder + sae.decoder_bias
    assert_same(fast, plain, 1e-5)
    inputs, cotangent = [tokens, *sae.parameters()], random(600, 150, seed=8)
    for ours, theirs in zip(*(torch.autograd.grad(y, inputs, cotangent) for y in (fast, plain)), strict=True):
        assert_same(ours, theirs, 1e-4)


def test_the_decoders_backward_pass_follows_a_lowered_forward_one():
    rows, cotangent = random(256, 192), random(40, 192, seed=1)
    values, indices = random(40, 256, seed=2).topk(16)

    def gradient(dtype):
        codes = topk.Codes(values.clone().requires_grad_(), topk.Active(indices, 256))
        with lowered(dtype):
            decoded = topk.decode(codes, rows)
        return torch.autograd.grad(decoded, codes.values, cotangent)[0]

    low, expected = gradient(torch.bfloat16), (cotangent @ rows.T).gather(1, indices)
    assert_same(low, expected, 0.02)
    assert low.dtype == torch.float32 and torch.equal(low, low.bfloat16().float())
    assert_same(gradient(None), expected, 1e-5)


def test_encode_and_reconstruct_follow_the_equation_for_any_shape():
    sae, x = coder(), 30 * random(3, 7, 150, seed=5) + 4
    mean, std = x.mean(-1, keepdim=True), x.std(-1, keepdim=True)
    z = dense_codes(sae, ((x - mean) / (std + 1e-5)).flatten(0, 1)).view(3, 7, -1)
    assert_same(sae.encode(x), z, 1e-5)
    assert_same(sae.reconstruct(x), std * (z @ sae.decoder + sae.decoder_bias) + mean, 1e-5)
    assert torch.equal(sae.encode(x).flatten(0, 1), sae.encode(x.flatten(0, 1)))
    assert_same(sae.encode(x[0, 0]), z[0, 0], 1e-5)
    assert standardise(torch.ones(2, 4)).tokens.eq(0).all()


def test_training_recovers_a_planted_dictionary():
    tokens, dictionary = planted(512, seed=0)
    trainer = AutoencoderTrainer(Autoencoder.initial(tokens, 64, 3, seed=0), 400)
    for step in range(400):
        trainer.step(planted(512, seed=step + 1)[0])
    rows = trainer.coder.decoder.detach()
    assert ((dictionary @ rows.T).amax(1) > 0.95).float().mean() > 0.9
    assert torch.allclose(rows.norm(dim=1), torch.ones(64), atol=1e-5)


def test_a_looser_limit_gives_a_sparser_code():
    chosen = {}
    for limit in (0.1, 0.3):
        batches = [planted(256, seed, width=48, atoms=96, active=12)[0] for seed in range(303)]
        trainer = AutoencoderTrainer(
            Autoencoder.initial(batches[0], 128, 10, 0),
            300,
            KSearch(torch.cat(batches[-3:]), limit, largest_k(batches[0].shape[1], 128)),
        )
        for batch in batches[:300]:
            trainer.step(batch)
        assert unexplained(trainer.coder, planted(2000, 1000, width=48, atoms=96, active=12)[0]) < limit
        chosen[limit] = trainer.coder.k
    assert chosen[0.3] < chosen[0.1]


def test_the_auxiliary_loss_reaches_the_encoder_of_dead_features_alone():
    sae, tokens = coder(), random(64, 150, seed=3)
    sae.encoder_bias[:4] = -1e3
    trainer = AutoencoderTrainer(sae, 10)
    trainer.idle[:4] = DEAD_AFTER
    auxiliary_loss(sae, tokens, random(64, 150, seed=4), trainer.dead).backward()
    assert sae.encoder.grad.any(1).tolist() == sae.decoder.grad.any(1).tolist() == [True] * 4 + [False] * 92
    assert sae.decoder_bias.grad is None


@pytest.mark.parametrize("idle", [DEAD_AFTER - 1, DEAD_AFTER])
def test_a_step_revives_a_silent_feature_once_it_counts_as_dead(idle):
    sae = coder()
    sae.encoder_bias[0] = -1e3
    trainer = AutoencoderTrainer(sae, 10)
    trainer.idle[0] = idle
    trainer.backward(random(64, 150, seed=3))
    assert sae.encoder.grad[0].any() == (idle == DEAD_AFTER)


def test_the_geometric_median_ignores_an_outlier():
    points = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1], [0, 0], [900, 900]])
    assert geometric_median(points, 60).norm() < 0.1


def test_the_scaling_law_is_fitted():
    def law(features, k):
        f, k = math.log(features), math.log(k)
        return math.exp(0.4 - 0.3 * k - 0.1 * f - 0.01 * k * f) + math.exp(-2.5 - 0.1 * k)

    runs = [{"features": f, "k": k, "fvu": law(f, k)} for f in (256, 1024, 4096) for k in (8, 32, 128)]
    assert fit_law(runs)["worst_error"] < 1e-3 and fit_law(runs[:4]) is None


def test_coherence_is_the_mean_pairwise_cosine():
    rows = F.normalize(random(4, 6))
    assert coherence(rows) == pytest.approx((rows @ rows.T)[~torch.eye(4, dtype=torch.bool)].mean().item(), abs=1e-6)
