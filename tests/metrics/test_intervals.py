import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from shiftbench.metrics.intervals import estimate, tied_ranks


def test_an_interval_worked_by_hand():
    # The seeds' means are 0.5, 0.6 and 0.7, and tables give t = 4.303 for two degrees of freedom.
    found = estimate(np.array([[0.4, 0.6, 0.5], [0.6, 0.6, 0.9]]))
    assert found[:3] == pytest.approx((0.6, 4.303 * 0.1 / 3**0.5, 3), abs=1e-4)


@given(st.integers(0, 1000), st.integers(2, 8))
def test_a_difference_agrees_with_scipys_paired_test(seed, seeds):
    a, b = np.random.default_rng(seed).random((2, 4, seeds))
    found, expected = estimate(a - b), stats.ttest_rel(a.mean(0), b.mean(0))
    interval = (found.mean - found.margin, found.mean + found.margin)
    assert (*interval, found.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_three_seeds_cover_the_true_mean_19_times_in_20():
    draws = map(estimate, np.random.default_rng(0).normal(size=(2000, 1, 3)))
    assert np.mean([abs(d.mean) < d.margin for d in draws]) == pytest.approx(0.95, abs=0.015)


def test_an_interval_needs_the_same_seeds_on_every_stream():
    ragged = estimate(np.array([[0.2, 0.4, 0.6], [0.8, 1.0, np.nan]]))
    assert ragged[:3] == pytest.approx((0.65, np.nan, 2), nan_ok=True)
    assert np.isnan(estimate(np.array([[0.5]])).margin)
    assert np.isnan(estimate(np.array([[0.5], [np.nan]])).mean)


def test_ties_do_not_chain():
    # The third cannot be told from the noisy second, but is behind the first on every seed.
    scores = [[0.5, 0.7, 0.9], [0.9, 0.5, 0.67], [0.47, 0.669, 0.871]]
    assert tied_ranks([np.array([row]) for row in scores]) == [1, 1, 3]


def test_with_one_seed_only_equal_scores_tie():
    scores = [[0.31, 0.3], [0.1, 0.2 + 0.3], [0.3, 0.3]]
    assert tied_ranks([np.array(row)[:, None] for row in scores]) == [1, 2, 2]
