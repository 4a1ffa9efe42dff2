"""The native kernels against plain references, on every instruction set of this machine."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from shardwalk import _native
from shardwalk.csr import Csr
from shardwalk.parallel import Pool
from shardwalk.serving.ranking import score_lists, top_k

every_set = pytest.mark.parametrize("kernels", _native.instruction_sets())
seeds = st.integers(0, 2**32)


def skip_gram_reference(inputs, outputs, sources, targets, negatives, rate, bias):
    batch, group = _native.BATCH_PAIRS, _native.NEGATIVE_GROUP
    for first, shared in zip(range(0, len(sources), batch), negatives, strict=True):
        pairs = list(
            zip(sources[first : first + batch], targets[first : first + batch], strict=True)
        )
        for start in range(0, len(shared), group):
            noise = shared[start : start + group]

            def gradient(source, target, label):
                return rate * (label - 1 / (1 + np.exp(-inputs[source] @ outputs[target] - bias)))

            positive = [gradient(s, t, 1) * (start == 0) for s, t in pairs]
            negative = [np.array([gradient(s, n, 0) for n in noise]) for s, _ in pairs]
            noise_rows, moves = outputs[noise], 0
            for (source, target), up, down in zip(pairs, positive, negative, strict=True):
                row = inputs[source].copy()
                inputs[source] += up * outputs[target] + down @ noise_rows
                outputs[target] += up * row
                moves = moves + np.outer(down, row)
            np.add.at(outputs, noise, moves)


@every_set
@given(seeds, st.sampled_from([16, 48, 128]), st.integers(1, 12), st.integers(1, 70))
def test_skip_gram_matches_its_reference(kernels, seed, width, negative_count, pairs):
    rng = np.random.default_rng(seed)
    inputs, outputs = rng.normal(0, 0.4, (2, 20, width)).astype(np.float32)
    batches = -(-pairs // _native.BATCH_PAIRS)
    sources, targets = rng.integers(20, size=(2, batches * _native.BATCH_PAIRS), dtype=np.uint32)
    negatives = rng.integers(20, size=(batches, negative_count), dtype=np.uint32)
    expected = inputs.astype(np.float64), outputs.astype(np.float64)
    skip_gram_reference(*expected, sources[:pairs], targets[:pairs], negatives, 0.05, -1.2)
    _native.skip_gram_kernel(
        inputs, outputs, sources, targets, negatives, pairs, 0.05, -1.2, kernels
    )
    np.testing.assert_allclose([inputs, outputs], expected, atol=2e-5)


def pairs_in(block, inputs, shift):
    found = Counter()
    for source in range(inputs):
        for target in range(inputs << shift):
            sources, targets = block.pairs(source, target)
            rows = sources * inputs + source, targets * (inputs << shift) + target
            found.update(zip(*(side.tolist() for side in rows), strict=True))
    return found


@given(
    seeds,
    st.lists(st.integers(1, 150), max_size=6),
    st.sampled_from([1, 3, 10, 40, 255]),
    st.integers(1, 7),
    st.integers(0, 1),
)
def test_buckets_hold_each_pair_of_a_window_once(seed, lengths, window, inputs, shift):
    # Every position has a node of its own, so a pair tells where it came from.
    nodes = np.random.default_rng(seed).permutation(1000)[: sum(lengths)].astype(np.uint32)
    walks = np.array(lengths, np.uint16)
    whole = pairs_in(_native.WalkBlock(nodes, walks, 1000, 1, 0, window, seed), 1, 0)
    cut = _native.WalkBlock(nodes, walks, 1000, inputs, shift, window, seed)
    assert pairs_in(cut, inputs, shift) == whole
    contexts = {centre: set() for centre in nodes.tolist()}
    for (source, centre), count in whole.items():
        assert count == 1
        contexts[centre].add(source)
    for walk in np.split(nodes, np.cumsum(lengths, dtype=int)):
        walk = walk.tolist()
        for at, centre in enumerate(walk):
            reach = max((abs(walk.index(node) - at) for node in contexts[centre]), default=1)
            assert reach <= window
            assert contexts[centre] == set(walk[max(0, at - reach) : at + reach + 1]) - {centre}


def test_the_window_shrinks_uniformly():
    nodes = np.arange(60_000, dtype=np.uint32)
    block = _native.WalkBlock(nodes, np.array([60_000], np.uint16), 60_000, 1, 0, 5, 1)
    reaches = np.bincount(block.pairs(0, 0)[1])[5:-5] // 2
    assert chisquare(np.bincount(reaches)[1:]).pvalue > 1e-4
    assert set(reaches) == {1, 2, 3, 4, 5}


def test_negatives_are_drawn_exactly_and_within_their_type():
    weights = np.array([5, 0, 1, *np.arange(1, 200) ** -0.75, 0], np.float32)
    sampler = _native.NegativeSampler(weights, [0, 3, 3, len(weights)])
    for node_type, rows in ((0, [0, 2]), (2, list(range(3, 202)))):
        drawn = np.bincount(sampler.draw(node_type, 7, 500_000), minlength=len(weights))
        assert np.flatnonzero(drawn).tolist() == rows
        share = weights[rows].astype(np.float64)
        assert chisquare(drawn[rows], share / share.sum() * 500_000).pvalue > 1e-4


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
