"""The native kernels against plain references, on every instruction set of this machine."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwalk import _native
from shardwalk.csr import Csr
from shardwalk.parallel import Pool
from shardwalk.serving.ranking import score_lists, top_k

every_set = pytest.mark.parametrize("kernels", _native.instruction_sets())
seeds = st.integers(0, 2**32)


def skip_gram_reference(inputs, outputs, sources, targets, negatives, rate, bias, drawn):
    batch, group = _native.BATCH_PAIRS, _native.NEGATIVE_GROUP

    def step(sources, targets, noise):
        def gradient(source, target, label):
            return rate * (label - 1 / (1 + np.exp(-inputs[source] @ outputs[target] - bias)))

        positive = [
            0 if t is None else gradient(s, t, 1) for s, t in zip(sources, targets, strict=True)
        ]
        negative = [np.array([gradient(s, n, 0) for n in noise]) for s in sources]
        noise_rows, moves = outputs[noise], 0
        for source, target, up, down in zip(sources, targets, positive, negative, strict=True):
            row = inputs[source].copy()
            inputs[source] += up * outputs[target or 0] + down @ noise_rows
            outputs[target or 0] += up * row
            moves = moves + np.outer(down, row)
        np.add.at(outputs, noise, moves)

    for first, shared in zip(range(0, len(sources), batch), negatives, strict=True):
        at, together = slice(first, first + batch), group * (drawn is None)
        step(sources[at], targets[at], shared[:together])
        others = (sources if drawn is None else drawn)[at]
        for start in range(together, len(shared), group):
            step(others, [None] * len(others), shared[start : start + group])


@every_set
@given(seeds, st.sampled_from([16, 48, 128]), st.integers(1, 12), st.integers(1, 70), st.booleans())
def test_skip_gram_matches_its_reference(kernels, seed, width, negative_count, pairs, draws):
    rng = np.random.default_rng(seed)
    inputs, outputs = rng.normal(0, 0.4, (2, 20, width)).astype(np.float32)
    batches = -(-pairs // _native.BATCH_PAIRS)
    sources, targets, drawn = rng.integers(
        20, size=(3, batches * _native.BATCH_PAIRS), dtype=np.uint32
    )
    negatives = rng.integers(20, size=(batches, negative_count), dtype=np.uint32)
    expected = inputs.astype(np.float64), outputs.astype(np.float64)
    skip_gram_reference(
        *expected,
        sources[:pairs],
        targets[:pairs],
        negatives,
        0.05,
        -1.2,
        drawn[:pairs] if draws else None,
    )
    _native.skip_gram_kernel(
        inputs,
        outputs,
        sources,
        targets,
        negatives,
        pairs,
        0.05,
        -1.2,
        kernels,
        drawn if draws else None,
    )
    np.testing.assert_allclose([inputs, outputs], expected, atol=2e-5)


@every_set
@given(seeds, st.integers(1, 30), st.integers(1, 200), st.integers(1, 20), st.integers(1, 25))
def test_top_k_matches_a_full_sort(kernels, monkeypatch, seed, queries, items, dim, k):
    monkeypatch.setenv("SHARDWALK_KERNELS", kernels)
    rng = np.random.default_rng(seed)
    # Small integers make the products exact, and ties common.
    left, right = (rng.integers(-3, 4, (n, dim)).astype(np.float32) for n in (queries, items))
    is_seen = rng.random((queries, items)) < 0.3
    best = top_k(left, right, Csr.of_pairs(*np.nonzero(is_seen), queries), k, Pool(2))
    for query, scores in enumerate(left @ right.T):
        order = [item for item in np.argsort(-scores, kind="stable") if not is_seen[query, item]]
        assert best[query].tolist() == (order + [_native.NO_ROW] * k)[:k]


def test_ranking_scores_match_a_hand_calculation():
    best = np.array([[4, 9, 2], [1, 2, 3]], np.uint32)
    held_out = Csr.of_pairs(np.array([0, 0, 0, 0, 1]), np.array([4, 2, 7, 8, 5]), 2)
    scores = score_lists(best, held_out)
    assert scores.recall == pytest.approx((2 / 4 + 0) / 2)
    assert scores.ndcg == pytest.approx((1 + 1 / 2) / (1 + 1 / np.log2(3) + 1 / 2) / 2)
    assert scores.hit_rate == 0.5
    only_one = Csr.of_pairs(np.array([0]), np.array([9]), 1)
    assert score_lists(best[:1], only_one).ndcg == pytest.approx(1 / np.log2(3))
