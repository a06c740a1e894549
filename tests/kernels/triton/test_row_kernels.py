"""The triton kernels that work row by row, against the reference, with their results poisoned."""

import numpy as np
import pytest
import torch

from infer.kernels.interface import NO_TOKEN, SamplingBatch
from infer.kernels.triton import sampling
from support.triton_kernels import (
    DEVICE,
    REFERENCE,
    assert_close,
    every_dtype,
    normal,
    sum_rows_alike,
    triton_kernels,
    wide,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("poisoned")

both_tilings = pytest.mark.parametrize("architecture", [None, 90])


@both_tilings
@every_dtype
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 7), (37, 576), (3, 5120)])
def test_the_norm_agrees_and_adds_in_place(tokens, hidden, dtype, architecture):
    rng, kernels = np.random.default_rng(hidden), triton_kernels(dtype, False, architecture)
    residual, update = (200 * normal(rng, tokens, hidden, dtype=dtype) for _ in range(2))  # squares overflow float16
    weight, before = normal(rng, hidden, dtype=dtype), residual.clone()
    for each, expected_sum in ((None, before), (update, before + update)):
        result = kernels.add_rms_norm(residual, each, weight, 900.0)
        assert torch.equal(residual, expected_sum)
        assert_close(result, REFERENCE.add_rms_norm(wide(expected_sum), None, wide(weight), 900.0), dtype)


@both_tilings
@every_dtype
@pytest.mark.parametrize(("tokens", "width"), [(1, 5), (37, 100), (2, 4864)])
def test_the_gated_activation_agrees_far_out_too(tokens, width, dtype, architecture):
    rng, kernels = np.random.default_rng(width), triton_kernels(dtype, False, architecture)
    x, weights = torch.eye(tokens, dtype=dtype, device=DEVICE), 3 * normal(rng, 2 * width, tokens, dtype=dtype)
    weights[0], weights[1] = -200, 200
    assert_close(kernels.gated_linear(x, weights), REFERENCE.gated_linear(wide(x), wide(weights)), dtype)


@both_tilings
@every_dtype
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 3, 1), (70, 200, 130), (5, 64, 600), (1100, 8, 70)])
def test_the_deterministic_matmul_agrees(tokens, inputs, outputs, dtype, architecture):
    rng, kernels = np.random.default_rng(inputs), triton_kernels(dtype, True, architecture)
    x, weight = normal(rng, tokens, inputs, dtype=dtype), normal(rng, outputs, inputs, dtype=dtype) / inputs**0.5
    assert_close(kernels.linear(x, weight), REFERENCE.linear(wide(x), wide(weight)), dtype)


@every_dtype
def test_a_row_has_the_same_bits_in_any_batch(dtype, monkeypatch):
    sum_rows_alike(monkeypatch)
    rng, kernels = np.random.default_rng(0), triton_kernels(dtype, deterministic=True)
    x, weights, gain = (normal(rng, *shape, dtype=dtype) for shape in ((150, 272), (96, 272), (48,)))

    def layer(rows):
        return kernels.add_rms_norm(kernels.gated_linear(rows.clone() / 16, weights), None, gain, 1e-5)

    together = layer(x)
    for rows in (slice(149, 150), slice(3, 20), slice(60, 131)):
        assert torch.equal(layer(x[rows]), together[rows])


def assert_draws_as_reference(logits, keys, architecture, **settings):
    usual = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | settings
    types = (torch.float32, torch.int32, torch.float32, torch.float32)
    columns = [
        torch.as_tensor(v, dtype=t).expand(len(keys)).clone() for v, t in zip(usual.values(), types, strict=True)
    ]
    expected = REFERENCE.sample(logits, SamplingBatch(*columns, keys, False))
    batch = SamplingBatch(*(column.to(DEVICE) for column in (*columns, keys)), False)
    assert (
        triton_kernels(torch.float16, False, architecture).sample(logits.to(DEVICE), batch).tolist()
        == expected.tolist()
    )
    return expected.tolist()


def random_keys(rng, rows):
    return torch.from_numpy(rng.integers(-(2**63), 2**63, rows))


@pytest.mark.parametrize(
    ("vocabulary", "rows", "architecture", "lanes"),
    [
        (1, 4, None, 0),
        (5, 20, None, 0),
        (301, 60, None, 0),
        (301, 25, None, 64),
        (9000, 20, 90, 0),
        (128_256, 12, None, 0),
    ],
)
def test_sampling_draws_the_references_tokens(vocabulary, rows, architecture, lanes, monkeypatch):
    if lanes:  # so few that the top k often share one
        monkeypatch.setattr(sampling, "sampling_tile", lambda chip, vocabulary: lanes)
    rng = np.random.default_rng([vocabulary, lanes])
    logits = torch.from_numpy(rng.normal(0, 1, (rows, vocabulary)) * rng.choice([0.1, 2, 6], (rows, 1))).float()
    logits[::3] = logits[::3].bfloat16().float()  # ties
    logits[::4, 1:][:, torch.from_numpy(rng.random(vocabulary - 1) < 0.9)] = -torch.inf
    assert_draws_as_reference(
        logits,
        random_keys(rng, rows),
        architecture,
        temperature=rng.choice([0, 0.3, 1, 1, 2], rows),
        top_k=rng.choice([0, 0, 1, 3, 20, 50, 5000, 2**31 - 1], rows),
        top_p=rng.choice([1, 1, 0.99, 0.9, 0.47, 0.01], rows),
        min_p=rng.choice([0, 0, 0, 0.001, 0.2, 1], rows),
    )


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"temperature": 0}, {3}),
        ({"top_k": 1}, {3, 67}),
        ({"top_k": 3}, {3, 8, 9, 67}),
        ({"top_p": 0.8}, {3, 8, 9, 67}),
    ],
    ids=str,
)
def test_ties_at_a_cut_stay_and_greedy_takes_the_first(settings, kept, monkeypatch):
    monkeypatch.setattr(sampling, "sampling_tile", lambda chip, vocabulary: 64)
    logits = torch.full((24, 100), -torch.inf)
    logits[:, [3, 67, 8, 9, 1]] = torch.tensor([0.26, 0.26, 0.17, 0.17, 0.14]).log()
    assert set(assert_draws_as_reference(logits, random_keys(np.random.default_rng(0), 24), None, **settings)) == kept


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1e-30}, {"temperature": 1e30}, {"top_k": 5, "top_p": 1e-30}],
    ids=str,
)
def test_a_broken_row_gives_no_token_and_extreme_settings_end(settings):
    logits = torch.full((6, 301), -torch.inf)
    logits[:5, 17] = 2
    logits[1, 0], logits[2, 300], logits[3, 150] = torch.nan, torch.nan, torch.inf
    tokens = assert_draws_as_reference(logits, random_keys(np.random.default_rng(0), 6), None, **settings)
    assert tokens == [17, NO_TOKEN, NO_TOKEN, NO_TOKEN, 17, NO_TOKEN]
