"""Tokens are drawn as often as SamplingBatch says they should be, and alike on the reference and cpu kernels."""

import math

import numpy as np
import pytest
import torch

from infer.kernels.cpu.backend import CpuKernels
from infer.kernels.interface import NO_TOKEN, SamplingBatch
from infer.kernels.reference import ReferenceKernels, random_bits

LARGE = 128_256
SIGNIFICANCE = 1e-4

SETTINGS = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.7},
    {"top_k": 9},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"temperature": 1.4, "top_k": 12, "top_p": 0.85, "min_p": 0.05},
    {"temperature": 0.8, "top_k": 30, "top_p": 0.85, "min_p": 0.15},
]


@pytest.fixture(scope="module")
def backends():
    return {"reference": ReferenceKernels(torch.device("cpu"), torch.float32), "cpu": CpuKernels(torch.float32)}


@pytest.fixture(params=["reference", "cpu"])
def kernels(request, backends):
    return backends[request.param]


def batch_of(keys, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Each setting is one value for all rows, or one for each."""

    def column(values, dtype=torch.float32):
        return torch.as_tensor(values, dtype=dtype).expand(len(keys)).contiguous()

    greedy = not column(temperature).any()
    return SamplingBatch(column(temperature), column(top_k, torch.int32), column(top_p), column(min_p), keys, greedy)


def random_keys(count, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(-(2**63), 2**63, count))


def frequencies(kernels, logits, draws, **settings):
    rows = torch.as_tensor(logits, dtype=torch.float32).repeat(min(draws, 2**22 // len(logits)), 1)
    tokens = [
        kernels.sample(rows[: len(keys)], batch_of(keys, **settings)) for keys in random_keys(draws).split(len(rows))
    ]
    return np.bincount(torch.cat(tokens), minlength=len(logits))


def exact_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """From the definitions, on probabilities in float64, for logits with no ties at a cut."""
    p = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    p[p < min_p * p.max()] = 0
    order = np.argsort(-p)
    if top_k:
        p[order[top_k:]] = 0
    p /= p.sum()
    if top_p < 1:
        p[order[np.cumsum(p[order]) - p[order] >= top_p]] = 0
    return p / p.sum()


def chance_of(counts, p):
    """Pearson's chi-square test. Rare tokens are pooled, likeliest first, until about ten draws are expected."""
    if counts[p == 0].any():
        return 0.0
    order = np.argsort(-p)[: np.count_nonzero(p)]
    expected = p[order] * counts.sum()
    pools = np.unique(np.minimum(np.cumsum(expected) - expected, counts.sum() - 10) // 10, return_inverse=True)[1]
    seen, expected = np.bincount(pools, counts[order]), np.bincount(pools, expected)
    statistic = ((seen - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2), torch.tensor(statistic / 2)))


def small_logits():
    logits = np.random.default_rng(1).normal(3, 1.2, 37).astype(np.float32)
    logits[[0, 20]] = -np.inf
    return logits


def large_logits():
    """Forty likely tokens, and a long tail that holds about a tenth of the mass."""
    rng = np.random.default_rng(2)
    logits = rng.normal(-10.5, 1, LARGE).astype(np.float32)
    logits[[*rng.choice(LARGE - 1, 39, replace=False), LARGE - 1]] = rng.normal(0, 1, 40)
    return logits


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_frequencies_follow_the_distribution(kernels, settings):
    logits = small_logits()
    assert (
        chance_of(frequencies(kernels, logits, 20_000, **settings), exact_distribution(logits, **settings))
        > SIGNIFICANCE
    )


@pytest.mark.parametrize("wrong", [{"temperature": 1.2}, {"top_k": 13}, {"top_p": 0.95}, {"min_p": 0.5}], ids=str)
def test_the_statistic_tells_near_settings_apart(backends, wrong):
    logits, settings = small_logits(), {"temperature": 1.4, "top_k": 12}
    counts = frequencies(backends["cpu"], logits, 20_000, **settings)
    assert chance_of(counts, exact_distribution(logits, **settings | wrong)) < SIGNIFICANCE


# The reference sorts every row, so at this size it gets few draws. That it draws what `cpu` does is tested below.
@pytest.mark.parametrize("settings", [*SETTINGS, {"top_p": 0.95}, {"top_k": 20_000}], ids=str)
@pytest.mark.parametrize(("name", "draws"), [("cpu", 2000), pytest.param("reference", 200, marks=pytest.mark.slow)])
def test_frequencies_follow_the_distribution_at_a_large_vocabulary(backends, name, draws, settings):
    logits = large_logits()
    counts = frequencies(backends[name], logits, draws, **settings)
    assert chance_of(counts, exact_distribution(logits, **settings)) > SIGNIFICANCE


@pytest.mark.parametrize("share", [1e-9, 0.02])
@pytest.mark.parametrize(("name", "draws"), [("cpu", 6000), pytest.param("reference", 600, marks=pytest.mark.slow)])
def test_junk_is_drawn_as_rarely_as_it_should_be(backends, name, draws, share):
    logits = np.full(LARGE, math.log(share / (1 - share) / (LARGE - 1)))
    logits[777] = 0
    junk = draws - frequencies(backends[name], logits, draws)[777]
    assert abs(junk - draws * share) <= 4 * math.sqrt(draws * share)


@pytest.mark.parametrize(
    ("bits", "logit", "winner"), [(0, -40, 0), (0, -10, 5), (2**32 - 1, -40, 0), (2**32 - 1, 9, 5)]
)
def test_the_most_extreme_bits_give_finite_noise(kernels, bits, logit, winner):
    """Undo the hash to find a key that gives token 5 these bits."""

    def unscramble(x):
        x = (x ^ x >> 16) * pow(0xC2B2AE35, -1, 2**32) % 2**32
        x = (x ^ x >> 13 ^ x >> 26) * pow(0x85EBCA6B, -1, 2**32) % 2**32
        return x ^ x >> 16

    keys = torch.tensor([unscramble(unscramble(bits) ^ 99) ^ 5 | 99 << 32])
    assert random_bits(keys, 6)[0, 5] == bits
    logits = torch.tensor([[0, *[-torch.inf] * 4, logit]])
    assert kernels.sample(logits, batch_of(keys)).item() == winner


@pytest.mark.parametrize(("vocabulary", "rows"), [(1, 20), (5, 500), (301, 3000), (LARGE, 64)])
def test_the_back_ends_draw_the_same_tokens(backends, vocabulary, rows):
    rng = np.random.default_rng(3)
    logits = torch.from_numpy(rng.normal(0, 1, (rows, vocabulary)) * rng.choice([0.1, 2, 6], (rows, 1))).float()
    logits[::3] = logits[::3].bfloat16().float()  # ties
    logits[::4, 1:][:, torch.from_numpy(rng.random(vocabulary - 1) < 0.9)] = -torch.inf
    batch = batch_of(
        random_keys(rows),
        temperature=rng.choice([0, 0.3, 1, 1, 2], rows),
        top_k=rng.choice([0, 0, 1, 3, 50, 5000, 2**31 - 1], rows),
        top_p=rng.choice([1, 1, 0.99, 0.9, 0.47, 0.01], rows),
        min_p=rng.choice([0, 0, 0, 0.001, 0.2, 1], rows),
    )
    assert torch.equal(backends["cpu"].sample(logits, batch), backends["reference"].sample(logits, batch))


def test_a_rows_token_does_not_depend_on_the_other_rows(kernels):
    logits, keys = torch.randn(30, 301, generator=torch.Generator().manual_seed(0)), random_keys(30)
    settings = {"top_k": 100, "top_p": 0.7}
    alone = [kernels.sample(logits[i : i + 1], batch_of(keys[i : i + 1], **settings)) for i in range(30)]
    assert torch.equal(torch.cat(alone), kernels.sample(logits, batch_of(keys, **settings)))


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1e-6}, {"temperature": 1e-40}, {"top_p": 1e-30}, {"top_k": 1}, {"min_p": 1}],
    ids=str,
)
def test_the_narrowest_settings_take_the_likeliest_token(kernels, settings):
    logits = torch.randn(50, 1001, generator=torch.Generator().manual_seed(0))
    assert torch.equal(kernels.sample(logits, batch_of(random_keys(50), **settings)), logits.argmax(dim=1))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"temperature": 0}, [3]),
        ({"top_k": 1}, [3, 600]),
        ({"top_k": 3}, [3, 8, 9, 600]),
        ({"top_p": 0.8}, [3, 8, 9, 600]),
    ],
    ids=str,
)
def test_ties_at_a_cut_stay_and_greedy_takes_the_first(kernels, settings, kept):
    logits = np.full(601, -np.inf)
    logits[[3, 600, 8, 9, 1]] = np.log([0.35, 0.35, 0.12, 0.12, 0.06])
    assert frequencies(kernels, logits, 300, **settings).nonzero()[0].tolist() == kept


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}], ids=str)
def test_a_broken_row_gives_no_token_and_spares_the_others(kernels, settings):
    logits = torch.full((6, 301), -torch.inf)
    logits[:5, 17] = 2
    logits[1, 0], logits[2, 300], logits[3, 150] = torch.nan, torch.nan, torch.inf
    tokens = kernels.sample(logits, batch_of(random_keys(6), **settings))
    assert tokens.tolist() == [17, NO_TOKEN, NO_TOKEN, NO_TOKEN, 17, NO_TOKEN]
