import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from shiftbench.harness.threshold import fit_threshold
from shiftbench.metrics.measures import class_mean_accuracy, h_score, harmed_windows, stability

TARGET = np.repeat([0, 1, 2], [100, 10, 10])


def window(both, source_only, agent_only):
    """Correctness of the agent and of the source over 200 samples."""
    counts = [both, source_only, agent_only, 200 - both - source_only - agent_only]
    return np.repeat([[True, False, True, False], [True, True, False, False]], counts, axis=1)


def test_h_score_averages_known_classes_rather_than_pooling_them():
    prediction = np.repeat([0, 2, 1, 0, 2, 1], [90, 10, 1, 9, 8, 2])
    assert h_score(TARGET, prediction, unknown=2) == pytest.approx(0.6154, abs=1e-4)


def test_always_or_never_rejecting_scores_zero():
    assert h_score(TARGET, np.full(120, 2), unknown=2) == 0
    assert h_score(TARGET, np.minimum(TARGET, 1), unknown=2) == 0
    assert h_score(TARGET, (TARGET + 1) % 3, unknown=2) == 0


def test_h_score_is_undefined_without_knowns_or_unknowns():
    assert np.isnan(h_score(TARGET[:110], TARGET[:110], unknown=2))
    assert np.isnan(h_score(TARGET[110:], TARGET[110:], unknown=2))


def test_absent_classes_are_left_out_of_the_class_mean():
    assert class_mean_accuracy(np.array([0, 0, 5]), np.array([True, False, True])) == 0.75


def test_harm_begins_at_seven_losses_without_a_win():
    # 2^-6 = 0.016 and 2^-7 = 0.008.
    windows = np.hstack([window(100, 6, 0), window(100, 7, 0), window(100, 0, 50)])
    assert harmed_windows(*windows).tolist() == [0, 1, 0]


@given(lost=st.integers(0, 80), won=st.integers(1, 80))
def test_harm_agrees_with_an_exact_binomial_test(lost, won):
    expected = binomtest(lost, lost + won, alternative="greater").pvalue < 0.01
    assert harmed_windows(*window(20, lost, won)).tolist() == [expected]


def test_windows_where_the_source_fails_are_left_out():
    windows = np.hstack([window(0, 19, 0), window(0, 20, 0), window(150, 0, 0), window(90, 3, 3)])
    assert stability(*windows) == (pytest.approx(2 / 3), 1)
    assert np.isnan(stability(*window(0, 19, 0)).share)


def test_a_constant_wrong_answer_is_unstable_and_the_source_is_stable():
    source = np.arange(1000) % 5 > 0
    assert stability(np.zeros(1000, bool), source).share == 0
    assert stability(source, source).share == 1


@given(scale=st.floats(1e-6, 1))
def test_the_fitted_threshold_separates_unknowns_at_any_scale(scale):
    target = np.repeat([0, 1, 2], [30, 30, 40])
    entropy = np.linspace(0, scale, 100)
    threshold = fit_threshold(target, np.minimum(target, 1), entropy, unknown=2)
    assert np.array_equal(entropy > threshold, target == 2)
