"""The ranking models' solver and gradients, against dense references in double precision."""

import numpy as np
import pytest
from graphs import names_of
from harness import config_of, write_edges
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwalk import _native
from shardwalk.arrays import aligned_zeros
from shardwalk.csr import Csr
from shardwalk.graph.connect import open_local_graph
from shardwalk.models.als import method as als
from shardwalk.models.dense import product
from shardwalk.models.ease import teacher
from shardwalk.models.lightgcn.method import LightGcn
from shardwalk.models.ranking import matrix
from shardwalk.models.ranking.edges import Edges
from shardwalk.models.ranking.state import RankingState
from shardwalk.parallel import Pool
from shardwalk.serving.fold_in import FoldIn, FoldInSolver, Weighting

POOL = Pool(2)
every_set = pytest.mark.parametrize("kernels", _native.instruction_sets())
seeds = st.integers(0, 2**32)


def padded(values):
    table = aligned_zeros(len(values), -(-values.shape[1] // 16) * 16)
    table[:, : values.shape[1]] = values
    return table


def entries_of(dense, left=None, right=None):
    rows, columns = np.nonzero(dense)
    lists = Csr.of_pairs(rows, columns, len(dense))
    return lists.offsets, lists.indices, dense[rows, columns].astype(np.float32), left, right


@every_set
@given(seeds, st.sampled_from([16, 48, 64, 128]), st.integers(1, 3))
def test_the_solver_reaches_the_exact_minimum(kernels, seed, width, relations):
    rng = np.random.default_rng(seed)
    gram, masses, ridges = (rng.uniform(0.2, 2, n).astype(np.float32) for n in (width, 6, 6))
    terms, values, others = [], [], []
    for columns in rng.integers(1, 30, relations):
        dense = rng.uniform(0.5, 2, (6, columns)) * (rng.random((6, columns)) < 0.4)
        left, right = (rng.uniform(0.5, 2, n).astype(np.float32) for n in dense.shape)
        others.append(padded(rng.normal(0, 0.2, (columns, width))))
        terms.append((entries_of(dense, left, right), others[-1]))
        values.append(left[:, None] * dense * right)
    values, others = np.hstack(values), np.vstack(others).astype(float)
    found = padded(rng.normal(0, 0.3, (6, width)))
    diagonals = masses[:, None] * gram + ridges[:, None]
    before = (values * (1 - found @ others.T) ** 2).sum() + (diagonals * found**2).sum()
    loss = _native.solve_least_squares(terms, gram, masses, ridges, 40, found, kernels)
    assert loss == pytest.approx(before, rel=1e-4)
    for ours, weights, diagonal in zip(found, values, diagonals, strict=True):
        exact = np.linalg.solve((others.T * weights) @ others + np.diag(diagonal), weights @ others)
        np.testing.assert_allclose(ours, exact, atol=2e-5)


@every_set
@given(seeds, st.integers(1, 110), st.integers(1, 50), st.sampled_from([16, 64, 80]), st.booleans())
def test_the_denominators_and_their_gradients(kernels, seed, count, negatives, width, may_round):
    rng = np.random.default_rng(seed)
    sources, items = (padded(rng.normal(0, width**-0.5, (n, width))) for n in (count, 30))
    masses, shifts = (rng.random(n, np.float32) for n in (count, 30))
    drawn, is_seen = (
        rng.integers(30, size=negatives, dtype=np.uint32),
        rng.random((count, 30)) < 0.3,
    )
    ours, theirs = padded(np.ones((count, width))), padded(np.ones((negatives, width)))
    loss = _native.softmax_denominators(
        sources,
        items,
        masses,
        drawn,
        shifts,
        entries_of(is_seen),
        0.2,
        ours,
        theirs,
        kernels,
        may_round,
    )
    # bfloat16 has 8 bits, and the temperature magnifies a score's error.
    error = 2e-2 if may_round and kernels == "avx512bf16" else 1e-4
    powers = (np.exp((sources.astype(float) @ items.T + shifts) / 0.2) * ~is_seen)[:, drawn]
    sums = np.where(powers.any(axis=1), powers.sum(axis=1), 1)
    shares = powers * (masses / sums)[:, None]
    assert loss == pytest.approx(0.2 * masses @ np.log(sums), rel=error, abs=error / 10)
    np.testing.assert_allclose(ours, 1 + shares @ items[drawn], atol=error)
    np.testing.assert_allclose(theirs, shares.T @ sources, atol=error)


@every_set
@given(seeds, st.integers(1, 40), st.integers(1, 300), st.sampled_from([16, 80]), st.booleans())
def test_dense_products(kernels, monkeypatch, seed, rows, inner, columns, is_transposed):
    monkeypatch.setenv("SHARDWALK_KERNELS", kernels)
    rng = np.random.default_rng(seed)
    left, right = (rng.normal(size=s).astype(np.float32) for s in ((rows, inner), (inner, columns)))
    found = product(left.T.copy().T if is_transposed else left, right)
    np.testing.assert_allclose(found, left.astype(float) @ right, atol=2e-4)


@every_set
def test_adam_keeps_one_second_moment_for_each_row(kernels):
    rng = np.random.default_rng(0)
    values, means, gradients = (padded(rng.normal(size=(5, 32))) for _ in range(3))
    squares, rates = rng.random((2, 5), np.float32)
    moved = 0.6 * means + 0.4 * gradients
    sizes = 0.9 * squares + 0.1 * (gradients**2).sum(axis=1)
    expected = values - moved * (rates / np.sqrt(sizes))[:, None]
    _native.row_adam(gradients, rates, 0.6, 0.9, values, means, squares, kernels)
    np.testing.assert_allclose([values, means], [expected, moved], atol=1e-6)
    np.testing.assert_allclose(squares, sizes, rtol=1e-5)


@pytest.mark.parametrize(
    ("offsets", "columns", "message"),
    [
        ([0, 1, 2], [0, 3], "no such column"),
        ([0, 2, 1], [0, 1], "offsets"),
        ([0, 1, 3], [0, 1], "offsets"),
    ],
)
def test_entries_outside_their_arrays_are_refused(offsets, columns, message):
    entries = np.array(offsets), np.array(columns, np.uint32), None, None, None
    out = aligned_zeros(2, 16)
    with pytest.raises(ValueError, match=message):
        _native.propagate([(entries, aligned_zeros(3, 16))], out[:0], out, "baseline")


class Shop:
    """Three types with weights, repeats and a relation within one type, also as dense matrices."""

    def __init__(self, seed, names=("u2buy2i", "u2view2i", "i2t", "u2u"), **keys):
        rng, counts = np.random.default_rng(seed), {"u": 9, "i": 12, "t": 3}
        edges = {
            name: rng.integers([0, 0, 1], [counts[name[0]], counts[name[-1]], 3], (size, 3))
            for name, size in zip(names, (40, 60, 14, 10), strict=False)
        }
        files = {name: write_edges(f"{name}.tsv", some.tolist()) for name, some in edges.items()}
        self.config = config_of(model="auto", etype2files=files, embed_size=5, **keys)
        client = open_local_graph(self.config)
        self.state = RankingState(target=names[0], weighting="raw", relation_weights={"i2t": 0.5})
        self.graph = matrix.GraphMatrix(Edges.of(client), self.state, self.config, POOL)
        row = {name: number for number, name in enumerate(names_of(client))}
        self.types = np.array([name[0] for name in row])
        self.relations = {}
        """Each relation's weights, from its sources to its destinations."""
        for name, some in edges.items():
            dense = np.zeros((len(row), len(row)))
            for source, destination, weight in some:
                dense[row[f"{name[0]}:{source}"], row[f"{name[-1]}:{destination}"]] += weight
            self.relations[name] = dense + dense.T if name[0] == name[-1] else dense
        pairs = np.count_nonzero(self.relations[names[0]])
        for name, dense in self.relations.items():
            share = self.state.relation_weights.get(name, 1)
            dense *= share * np.sqrt(np.count_nonzero(dense) * pairs) / dense.sum()
        self.adjacency = sum(self.both_ways(name, dense) for name, dense in self.relations.items())
        self.degrees = self.adjacency.sum(axis=1)
        self.rows = rng.normal(size=(len(row), 5))

    @staticmethod
    def both_ways(name, dense):
        return dense if name[0] == name[-1] else dense + dense.T

    def is_pair_of(self, source, destination):
        return np.outer(self.types == source, self.types == destination)


@settings(max_examples=8)
@given(seeds, st.sampled_from("uit"))
def test_als_solves_the_objective_that_it_states(seed, node_type):
    shop = Shop(seed)
    discounts, shares = shop.degrees.clip(min=1) ** -0.2, shop.degrees**als.SHARE_POWER
    for name in "uit":
        shares[shop.types == name] /= shares[shop.types == name].mean()
    weights, everything = shop.adjacency * np.outer(discounts, discounts), 0
    for ends in ("ui", "iu", "it", "ti", "uu"):
        is_pair = shop.is_pair_of(*ends)
        everything += als.ALL_PAIRS * weights[is_pair].mean() * np.outer(shares, shares) * is_pair
    total = weights + everything
    expected = shop.rows.copy()
    for row in np.flatnonzero(shop.types == node_type):
        ridge = 0.2 * total[row].sum() / (1 + als.ALL_PAIRS)
        normal = (shop.rows.T * total[row]) @ shop.rows + ridge * np.eye(5)
        expected[row] = np.linalg.solve(normal, weights[row] @ shop.rows)
    if node_type == "u":
        expected = (expected + shop.rows) / 2
    state, table = RankingState(regularization=0.2, degree_discount=0.2), padded(shop.rows)
    als.Als(shop.graph, shop.config, state).solve(table, node_type, solver_steps=12)
    np.testing.assert_allclose(table, padded(expected), atol=1e-4)


@every_set
@pytest.mark.parametrize(
    ("layers", "keeps_own", "alpha"),
    [(3, False, None), (1, True, None), (0, True, None), (2, False, 0.3)],
)
def test_lightgcn_s_loss_and_gradient_match_finite_differences(
    kernels, monkeypatch, layers, keeps_own, alpha
):
    monkeypatch.setenv("SHARDWALK_KERNELS", kernels)
    shop = Shop(layers, res_alpha=alpha)
    adjacency = shop.adjacency / np.sqrt(np.outer(shop.degrees, shop.degrees))
    powers = [np.linalg.matrix_power(adjacency, layer) for layer in range(layers + 1)]
    smoothing = sum(powers[not keeps_own :])
    if alpha:
        smoothing = (
            alpha * powers[0] + alpha * (1 - alpha) * powers[1] + (1 - alpha) ** 2 * powers[2]
        )
    terms = []
    for name, dense in shop.relations.items():
        is_pair = shop.is_pair_of(name[0], name[-1])
        if name == "u2u":
            terms.append((dense * np.outer(shop.degrees, shop.degrees) ** -0.25, is_pair))
        else:
            terms.append((dense * shop.degrees[:, None] ** -0.5, is_pair & (dense == 0)))
            terms.append((terms[-1][0].T, terms[-1][1].T))
    mass = sum(weights.sum() for weights, _ in terms)

    def loss_of(rows):
        units = smoothing @ rows / np.linalg.norm(smoothing @ rows, axis=1, keepdims=True)
        logits, loss = units @ units.T / 0.3, 0
        for weights, is_negative in terms:
            sums = np.where(is_negative.any(axis=1), (np.exp(logits) * is_negative).sum(axis=1), 1)
            loss += (weights * (np.log(sums)[:, None] - logits)).sum()
        return loss / mass

    state = RankingState(layers=layers, keeps_own=keeps_own, temperature=0.3)
    model = LightGcn(shop.graph, shop.config, state)
    gradient, loss = model.gradient(padded(shop.rows), np.random.default_rng(0))
    assert loss == pytest.approx(loss_of(shop.rows), rel=1e-4, abs=1e-5)
    nudges = 1e-6 * np.eye(shop.rows.size).reshape(-1, *shop.rows.shape)
    slopes = [(loss_of(shop.rows + one) - loss_of(shop.rows - one)) / 2e-6 for one in nudges]
    expected = padded(np.reshape(slopes, shop.rows.shape))
    np.testing.assert_allclose(gradient / 0.3 / mass, expected, atol=1e-3 * abs(expected).max())


@pytest.mark.parametrize("size", [16, 80, 400])
def test_the_inverse_of_a_positive_definite_matrix(size):
    half = np.random.default_rng(size).normal(size=(size, size))
    ours = padded(half @ half.T + 10 * np.eye(size))
    exact = np.linalg.inv(ours.astype(float))
    teacher.invert(ours, POOL)
    np.testing.assert_allclose(ours, exact, atol=1e-5)


def test_ease_regresses_each_item_on_the_others(monkeypatch):
    monkeypatch.setattr(teacher, "RIDGE", 2.0)
    shop = Shop(0, names=["u2i"])
    edges = shop.relations["u2i"][shop.is_pair_of("u", "i")].reshape(9, -1)

    def discounts(degrees, power):
        return degrees**-power / np.sqrt(np.average(degrees ** (-2 * power), weights=degrees))

    of_items = discounts(edges.sum(axis=0), teacher.ITEM_POWER)
    scaled = edges * np.outer(discounts(edges.sum(axis=1), teacher.SOURCE_POWER), of_items)
    ours = teacher.Teacher(shop.graph, padded(shop.rows)).weights
    for item in range(edges.shape[1]):
        others = np.delete(np.arange(edges.shape[1]), item)
        inputs = scaled[:, others]
        exact = np.linalg.solve(
            inputs.T @ inputs + 2 * np.eye(len(others)), inputs.T @ scaled[:, item]
        )
        np.testing.assert_allclose(
            ours[others, item], exact * of_items[others] / of_items[item], atol=1e-4
        )


histories = st.lists(
    st.tuples(st.integers(0, 19), st.sampled_from([1, 2, 50])), min_size=1, max_size=12
)
recipes = st.builds(
    FoldIn,
    st.builds(Weighting, st.sampled_from(["none", "log", "raw"]), st.just(2.0), st.just(20.0)),
    st.sampled_from([None, 6.0]),
    st.sampled_from([0.0, 1.5]),
    st.just(2.0),
)


def as_lists(*some):
    pairs = np.array([pair for history in some for pair in history]).reshape(-1, 2)
    sizes = np.array([len(history) for history in some])
    return Csr.of_sizes(sizes, pairs[:, 0].astype(np.uint32), pairs[:, 1].astype(np.float32))


@given(recipes, histories, histories, st.sampled_from([3, 64]))
def test_a_score_is_the_sum_of_its_contributions_in_any_batch(recipe, history, other, size):
    items = np.random.default_rng(0).normal(size=(20, size)).astype(np.float32)
    solver = FoldInSolver(recipe, items, np.arange(1, 21, dtype=np.float32))
    _, nothing, vector = solver.vectors(as_lists(other, [], history))
    assert not nothing.any()
    parts = solver.contributions(as_lists(history), 7)
    assert len(parts) == len(history)
    assert parts.sum() == pytest.approx(vector @ items[7], rel=2e-3, abs=2e-3)


def test_fold_in_takes_a_weighted_mean_leans_to_the_latest_and_remembers_a_prior():
    items, history = np.eye(3, dtype=np.float32), as_lists([(0, 1), (1, 2), (0, 1)])
    np.testing.assert_allclose(FoldInSolver(FoldIn(), items).vectors(history), [[0.5, 0.5, 0]])
    [vector] = FoldInSolver(FoldIn(lean=1, half_life=1), items).vectors(history)
    np.testing.assert_allclose(
        vector, np.array([1, 1, 0]) / 2**0.5 + np.array([2, 1, 0]) / 5**0.5, 1e-6
    )
    both, priors = as_lists([(0, 1)], []), items[[2, 2]]
    fresh, unchanged = FoldInSolver(FoldIn(mean_degree=3), items).vectors(both, priors)
    np.testing.assert_allclose(fresh, np.array([1, 0, 3]) / 10**0.5, atol=1e-6)
    np.testing.assert_array_equal(unchanged, items[2])
