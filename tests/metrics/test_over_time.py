import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from shiftbench.metrics.collapse import collapse_onset
from shiftbench.metrics.confidence import auroc, calibration_error
from shiftbench.metrics.measures import is_behind
from shiftbench.metrics.recovery import recovery_samples


def stretches(*parts):
    """From (length, n) pairs: n of every ten answers are right, the first n."""
    return np.concatenate([np.arange(length) % 10 < right for length, right in parts])


def samples(correct, source_correct, **columns):
    zeros = np.zeros(len(correct), int)
    columns = {"target": zeros, "domain": zeros, "severity": zeros} | columns
    target = columns["target"]
    return columns | {
        "prediction": np.where(correct, target, target + 1),
        "source_prediction": np.where(source_correct, target, target + 1),
    }


def test_recovery_is_the_mean_over_shifts_and_leaves_out_the_start():
    correct = stretches((500, 0), (500, 10), (200, 0), (800, 10), (1000, 10), (100, 0), (900, 10))
    run = samples(correct, stretches((4000, 5)))
    assert recovery_samples(run, [1000, 2000, 3000]) == (200 + 0 + 100) / 3
    assert np.isnan(recovery_samples(run, []))


def test_recovery_lasts_until_the_last_rise():
    correct = stretches((100, 10), (200, 0), (200, 7), (600, 10))
    assert recovery_samples(samples(correct, np.zeros(1100, bool)), [100]) == 400


def test_an_agent_that_stays_behind_has_not_recovered():
    source = np.ones(1100, bool)
    rising = samples(stretches((100, 10), (200, 0), (800, 7)), source)
    assert recovery_samples(rising, [100]) == 1000
    assert np.isnan(recovery_samples(samples(stretches((1100, 1)), source), [100]))


def test_a_hard_class_a_fade_or_a_changing_severity_is_no_recovery():
    correct, source = stretches((100, 10), (200, 0), (800, 10)), np.zeros(1100, bool)
    hard = (~correct).astype(int)
    assert recovery_samples(samples(correct, source), [100]) == 200
    assert recovery_samples(samples(correct, source, target=hard), [100]) == 0
    assert recovery_samples(samples(correct, source, domain=hard), [100]) == 0
    assert np.isnan(recovery_samples(samples(correct, source, domain=np.arange(1100) % 3), [100]))
    for column in ("severity", "second_severity"):
        assert np.isnan(recovery_samples(samples(correct, source, **{column: hard}), [100]))


@pytest.mark.parametrize("seed", range(10))
def test_frozen_models_neither_recover_nor_collapse_as_domains_and_classes_get_harder(seed):
    rng = np.random.default_rng(seed)
    target, domain = rng.integers(10, size=600).repeat(50), np.arange(15).repeat(2000)
    chance = np.linspace(0.95, 0.2, 15)[domain] * rng.uniform(0.5, 1, 10)[target]
    # Two checkpoints that are equally good, and err independently.
    correct, source = rng.random((2, 30_000)) < chance
    run = samples(correct, source, target=target, domain=domain)
    assert recovery_samples(run, range(2000, 30_000, 2000)) == 0
    assert collapse_onset(correct, source, last_shift=28_000) is None


@pytest.mark.parametrize("seed", range(5))
def test_recovery_and_onset_are_found_through_noise(seed):
    rng, time = np.random.default_rng(seed), np.arange(50_000)
    source = rng.random(50_000) < 0.6
    slow = rng.random(50_000) < np.where(time % 5000 < 300, 0.3, 0.8)
    recovery = recovery_samples(samples(slow, source), range(5000, 50_000, 5000))
    assert recovery == pytest.approx(300, abs=25)
    falling = rng.random(50_000) < np.where(time < 30_000, 0.6, 0.2)
    assert collapse_onset(falling, source, 45_000) == pytest.approx(30_000, abs=300)


@pytest.mark.parametrize(
    ("parts", "last_shift", "onset"),
    [
        ([(6000, 10), (4000, 0)], 9000, 6000),
        ([(10_000, 0)], 9000, 0),
        ([(9000, 10), (1000, 0)], 0, 9000),
        ([(9010, 10), (990, 0)], 0, None),  # too short
        ([(2000, 10), (6000, 0), (2000, 8)], 9000, None),  # it comes back
        ([(8000, 10), (2000, 0)], 8000, None),  # only the last domain
        ([(4000, 10), (6000, 0)], 4000, 4000),  # the last domain is most of the stream
    ],
)
def test_a_collapse_lasts_to_the_end(parts, last_shift, onset):
    assert collapse_onset(stretches(*parts), stretches((10_000, 8)), last_shift) == onset


def test_a_collapse_shows_though_the_last_domain_defeats_the_source_too():
    source = stretches((8000, 8), (2000, 0))
    assert collapse_onset(stretches((3000, 10), (7000, 0)), source, 8000) == 3000


def test_being_behind_takes_a_tenth_of_the_answers_and_significance():
    source = np.ones(1000, bool)
    assert [is_behind(np.arange(1000) < n, source) for n in (899, 901)] == [True, False]
    assert [is_behind(~source[:7], source[:7], tests) for tests in (1, 2)] == [True, False]


@pytest.mark.parametrize("seed", range(5))
def test_auroc_agrees_with_scikit_learn_despite_ties(seed):
    rng = np.random.default_rng(seed)
    unknown = rng.random(500) < 0.3
    score = (rng.random(500) + 0.3 * unknown).round(1).astype(np.float16)
    assert auroc(unknown, score) == pytest.approx(roc_auc_score(unknown, score))


def test_opposite_errors_of_calibration_cancel_only_within_a_bin():
    correct = np.array([True, False])
    assert calibration_error(correct, np.array([0.49, 0.51])) == pytest.approx(0)
    assert calibration_error(correct, np.array([0.25, 0.75])) == 0.75
    assert np.isnan(calibration_error(correct[:0], np.empty(0)))
