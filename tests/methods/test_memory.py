import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from fsjax.engine.population import MemberSpec, Population
from fsjax.engine.schedule import Schedule
from fsjax.kernels.top_k import find_top_k_indices
from fsjax.methods.fewsome_extensions import ExtendedFewSOME
from fsjax.methods.memory import Memory, PatchMemory
from tests.helpers import build_explain_function, build_score_function, draw_normal, fit_method


def mahalanobis(query, references, neighbors):
    near = references[np.argsort(cdist(query[None], references)[0])[:neighbors]].astype(float)
    scatter, z = np.cov(near.T, bias=True) * len(near), query - near.mean(0)
    penalty = 0.3 * np.trace(scatter) / len(near)
    return np.sqrt(penalty * z @ np.linalg.solve(scatter + penalty * np.eye(len(z)), z))


def test_ridge_is_the_shrunk_mahalanobis_distance_whatever_the_padding():
    method, x, tests = (
        Memory.from_mapping({"neighbours": 8}),
        draw_normal(30, 12),
        draw_normal(10, 12, seed=1),
    )
    members = [MemberSpec(method, Schedule(epochs=0), 0, np.arange(count)) for count in (5, 30)]
    for member, trained in zip(members, Population(members, x).train(), strict=True):
        expected = np.array([mahalanobis(query, x[member.rows], 8) for query in tests])
        np.testing.assert_allclose(
            build_score_function(method, trained.model)(tests), expected, rtol=1e-4
        )
        shares = build_explain_function(method, trained.model)(tests)
        np.testing.assert_allclose(shares.sum(1), expected**2, rtol=1e-4)


@pytest.mark.parametrize("count", [9, 40])  # All the references, and the nearest of them.
def test_fewsomes_ridge_is_that_distance_between_embeddings(count):
    method = ExtendedFewSOME(backbone="none", embedding_size=12, scorer="ridge", alpha=0.0)
    x, tests = draw_normal(count, 12), draw_normal(10, 12, seed=1)
    model = fit_method(method, x, epochs=0).model
    references, queries = (
        1 / (1 + np.exp(-each @ model["params"]["head"]["kernel"])) for each in (x, tests)
    )
    expected = [mahalanobis(query, references, 32) / np.sqrt(12) for query in queries]
    np.testing.assert_allclose(build_score_function(method, model)(tests), expected, rtol=1e-3)


def test_one_neighbour_is_the_nearest_reference():
    method, x, tests = (
        Memory.from_mapping({"neighbours": 1}),
        draw_normal(30, 4),
        draw_normal(10, 4, seed=1),
    )
    scores = build_score_function(method, fit_method(method, x, epochs=0).model)(tests)
    np.testing.assert_allclose(scores, cdist(tests, x).min(1), rtol=1e-5)


def tokens(count, seed):
    x = draw_normal(count, 1 + 15 * 15, 8, seed=seed)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_blocked_patch_search_equals_a_full_one():
    method, x, tests = PatchMemory.from_mapping({"whole_weight": 0.0}), tokens(11, 0), tokens(3, 1)
    model = fit_method(method, x, epochs=0).model
    assert len(model["memory"]["patches"]) > 1
    expected = cdist(tests[:, 1:].reshape(-1, 8), x[:, 1:].reshape(-1, 8)).min(1).reshape(3, -1)
    maps = build_explain_function(method, model)(tests)
    np.testing.assert_allclose(maps.reshape(3, -1), expected, atol=1e-4)
    assert build_score_function(method, model)(tests) == pytest.approx(
        np.sort(expected)[:, -2:].mean(1), abs=1e-4
    )


def test_the_bank_is_bounded_and_covers_every_image_and_position():
    x = np.zeros((1000, 1 + 15 * 15, 2), np.float32)
    x[..., 0], x[..., 1] = np.arange(1000)[:, None], np.arange(226)
    method = PatchMemory.from_mapping({"patch_capacity": 2048})
    bank = fit_method(method, x, epochs=0).model["memory"]["patches"]
    assert bank.shape == (2, 2, 1024)
    assert (len(np.unique(bank[:, 0])), len(np.unique(bank[:, 1]))) == (1000, 225)


@settings(max_examples=6)
@given(st.integers(100, 3000), st.sampled_from([1, 3, 16]), st.sampled_from([4, 1000]))
def test_highest_equals_a_stable_sort_even_among_ties(count, k, distinct):
    values = np.random.default_rng(count).integers(distinct, size=(count, 5)).astype(np.float32)
    expected = np.argsort(-values.T, kind="stable")[:, :k]
    np.testing.assert_array_equal(
        jax.jit(find_top_k_indices, static_argnums=1)(values, k), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("columns", [3, 40])
def test_a_row_alone_breaks_ties_between_neighbours_as_it_does_in_a_batch(columns):
    x = np.random.default_rng(0).integers(4, size=(2060, columns)).astype(np.float32)
    method = Memory.from_mapping({"standardise": True, "neighbours": 16})
    score = build_score_function(method, fit_method(method, x[60:], epochs=0).model)
    alone = np.concatenate([score(row[None]) for row in x[:60]])
    np.testing.assert_allclose(alone, score(x[:60]), rtol=1e-4, atol=1e-5)
