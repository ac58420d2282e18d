"""Each protocol's defining statistic."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import RandomState

import shiftbench as sb
from shiftbench.corruptions import STANDARD
from shiftbench.streams import Stream, make_plan
from shiftbench.streams.chains import walk
from shiftbench.streams.chunks import dirichlet_order
from shiftbench.streams.pacing import Speed
from shiftbench.streams.paths import held_path, refined
from shiftbench.streams.protocols import PROTOCOLS

CLASSES = tuple("abcdefghij")
PHOTOS = sb.ImageSet(np.zeros((2000, 3, 4, 4), np.uint8), np.arange(10).repeat(200))
DATASET = sb.Dataset(CLASSES, {("photos", "scored"): lambda: PHOTOS})
TWO = {"domains": ["fog", "snow"]}
OPEN = {"known": ["a", "c", "d"], "unknown": ["i", "j"], "unknown_share": 0.3}
GENERATED = [name for name in PROTOCOLS if name != "published"]
seeds = st.integers(0, 2**64 - 1)


def linear_difficulty(domain, schedule):
    """Each unit of either severity costs ten points."""
    severities = np.linspace(0, 5, schedule.grid)
    return 1 - (severities[:, None] + severities) / 10


def plan_of(protocol, samples, seed=0, **settings):
    stream = Stream.parse({"protocol": protocol, "samples": samples, **settings}, "test")
    known = CLASSES[:6] if "label_set" in settings else None
    return make_plan(stream, DATASET, seed, model_classes=known, difficulty=linear_difficulty)


def repeat_rate(values):
    return np.mean(values[1:] == values[:-1])


def test_continual_passes_through_the_standard_order_in_whole_batches():
    plan = plan_of("continual", 1500)
    assert plan.shifts == tuple(zip(range(0, 1500, 100), STANDARD, strict=True))
    assert (plan.rows["severity"] == 5).all()
    assert np.diff(plan.batch_bounds).tolist() == [64] * 23 + [28]
    assert plan.resets == plan.lap_starts == ()


def test_reset_each_shift_resets_fourteen_times_and_cuts_its_batches():
    plan = plan_of("reset-each-shift", 1500)
    assert plan.resets == tuple(range(100, 1500, 100))
    assert np.diff(plan.batch_bounds).tolist() == [64, 36] * 15
    assert plan != plan_of("continual", 1500, cut_batches=True)


def test_gradual_has_135_steps_and_15_shifts():
    plan = plan_of("gradual", 270)
    assert plan.rows["severity"][::2].tolist() == [1, 2, 3, 4, 5, 4, 3, 2, 1] * 15
    assert plan.shifts == tuple(zip(range(0, 270, 18), STANDARD, strict=True))


@given(seed=seeds)
def test_mixed_domains_have_equal_shares_and_no_order(seed):
    plan = plan_of("mixed", 3000, seed)
    assert np.bincount(plan.rows["domain"]).tolist() == [200] * 15
    assert repeat_rate(plan.rows["domain"]) == pytest.approx(1 / 15, abs=0.025)
    assert len(plan.shifts) == 1


def test_class_sorted_sorts_each_visit():
    plan = plan_of("class-sorted", 4000, schedule=TWO)
    assert plan.rows["label"].tolist() == np.arange(10).repeat(200).tolist() * 2


@given(seed=seeds)
def test_dirichlet_keeps_each_visits_images_and_has_a_run_per_class_and_chunk_at_most(seed):
    for visit in plan_of("dirichlet", 4000, seed, schedule=TWO).rows.reshape(2, -1):
        assert sorted(visit["image"]) == list(range(2000))
        assert 10 < 1 + np.count_nonzero(np.diff(visit["label"])) <= 10 * 10


def test_a_smaller_delta_gives_longer_runs():
    plans = [plan_of("dirichlet", 2000, schedule=TWO, labels={"delta": d}) for d in (0.02, 0.2, 9)]
    rates = [repeat_rate(plan.rows["label"]) for plan in plans]
    assert rates[0] > rates[1] > rates[2]


class Scripted:
    """Shuffles nothing, and gives these Dirichlet draws."""

    def __init__(self, *draws):
        self.draws = list(draws)

    def permutation(self, values):
        return np.arange(values) if isinstance(values, int) else values

    def dirichlet(self, _):
        return np.array(self.draws.pop(0))


@pytest.mark.parametrize(
    ("even", "draws", "runs"),
    [
        # The first chunk is full after class 0, so class 1 goes wholly to the second.
        (True, [[1, 0], [0.5, 0.5]], [(0, 100), (1, 100)]),
        (False, [[0.75, 0.25], [0.5, 0.5]], [(0, 75), (1, 50), (0, 25), (1, 50)]),
        # The first attempt leaves the first chunk 6 + 3 samples, which is under 10.
        (
            True,
            [[1 / 16, 15 / 16], [1 / 32, 31 / 32], [0.25, 0.75], [0.5, 0.5]],
            [(0, 25), (1, 50), (0, 75), (1, 50)],
        ),
    ],
)
def test_the_dirichlet_order_by_hand(even, draws, runs):
    labels = np.tile([0, 1], 100)
    order = dirichlet_order(labels, 0.1, None, even, Scripted(*draws))
    assert labels[order].tolist() == [label for label, length in runs for _ in range(length)]


def test_the_dirichlet_order_gives_up():
    with pytest.raises(sb.InputError, match="Raise delta, or lower chunks"):
        dirichlet_order(np.zeros(500, int), 0.01, 10, True, RandomState(0))


@given(seed=seeds)
def test_label_shift_gives_each_class_a_period_and_draws_with_replacement(seed):
    rows = plan_of("label-shift", 2000, seed, schedule=TWO).rows.reshape(2, 10, 100)
    for visit in rows:
        counts = np.stack([np.bincount(period, minlength=10) for period in visit["label"]])
        assert sorted(counts.argmax(1)) == list(range(10))
        assert counts.max(1).min() >= 98
    # 1,000 draws from 2,000 images give 2000·(1 − e^−0.5) = 787 distinct ones.
    assert len(set(rows[0]["image"].ravel())) == pytest.approx(787, abs=50)


def test_the_ratio_of_label_shift_sets_the_favourites_share():
    periods = plan_of("label-shift", 30_000, labels={"ratio": 21}).rows["label"].reshape(-1, 100)
    share = np.mean([np.bincount(period).max() for period in periods]) / 100
    assert share == pytest.approx(21 / (21 + 9), abs=0.01)


def test_single_samples():
    assert plan_of("single-sample", 30).batch_bounds.tolist() == list(range(31))


def test_recurring_repeats_the_order_twenty_times():
    plan = plan_of("recurring", 3000)
    assert plan.lap_starts == tuple(range(0, 3000, 150))
    assert [name for _, name in plan.shifts] == list(STANDARD) * 20


@given(samples=st.integers(200, 999), laps=st.integers(2, 9), steps=st.booleans())
def test_a_lap_starts_where_the_first_domain_returns(samples, laps, steps):
    protocol = ["recurring", "gradual" if steps else "continual"]
    plan = plan_of(protocol, samples, schedule=TWO | {"laps": laps})
    assert plan.lap_starts == tuple(start for start, name in plan.shifts if name == "fog")


def test_markov_chains_stay_and_share_as_the_formula_says_and_are_independent():
    rows = plan_of(
        ["markov-domains", "markov-classes"],
        300_000,
        schedule={"domains": ["fog", "snow", "frost"], "imbalance": 4},
        labels={"imbalance": 10},
    ).rows
    domain, label = rows["domain"], rows["label"]
    stays = [np.mean(domain[1:][domain[:-1] == state] == state) for state in range(3)]
    assert stays == pytest.approx([0.85, 0.7, 0.4], abs=0.01)
    assert np.bincount(domain) / len(rows) == pytest.approx([4 / 7, 2 / 7, 1 / 7], abs=0.01)
    stays = [np.mean(label[1:][label[:-1] == state] == state) for state in (0, 9)]
    assert stays == pytest.approx([0.95, 0.5], abs=0.02)
    both = np.mean((np.diff(domain) == 0) & (np.diff(label) == 0))
    assert both == pytest.approx(repeat_rate(domain) * repeat_rate(label), abs=0.003)
    assert (domain[0], label[0]) == (0, 0)


@given(seed=st.integers(0, 999))
def test_a_chain_that_the_formula_does_not_fit_fills_quotas(seed):
    steps = walk(3, 1 / 3, 4, 700, RandomState(seed))
    assert np.bincount(steps).tolist() == [400, 200, 100]
    assert repeat_rate(steps[:200]) == pytest.approx(1 / 3, abs=0.14)


def test_a_chain_that_always_stays_visits_one_domain_after_another():
    schedule = {"domains": ["fog", "snow", "frost"], "stay": 1, "imbalance": 4}
    plan = plan_of("markov-domains", 700, schedule=schedule)
    assert plan.shifts == ((0, "fog"), (400, "snow"), (600, "frost"))


def test_a_held_path_by_hand():
    accuracy = np.array([[0.9, 0.7, 0.5], [0.7, 0.5, 0.1], [0.5, 0.2, 0.0]])
    # Path means, backwards: (1,2) 0.3; (1,1) 0.367, not 0.6; (1,0) 0.45; (2,0) 0.46, not 0.36.
    assert held_path(accuracy, 0.48) == [(2, 0), (1, 0), (1, 1), (1, 2), (0, 2)]
    assert held_path(accuracy, 1) == [(1, 0), (0, 0)]
    assert held_path(np.zeros((2, 2)), 0.5) == [(1, 0), (1, 1), (0, 1)], "ties raise the second"


def test_a_coarse_table_is_interpolated():
    table = refined(np.array([[1, 0.6], [0.2, 0]]))
    assert [table[0, 10], table[10, 0], table[10, 10]] == pytest.approx([0.8, 0.6, 0.45])


@pytest.mark.parametrize("target", [0.6, 0.8])
def test_long_drift_moves_a_notch_at_a_time_and_holds_the_accuracy(target):
    plan = plan_of("long-drift", 1000, schedule={"accuracy": target, "hold": 5})
    severities = np.stack([plan.rows["severity"], plan.second_severity], 1)
    assert np.array_equal(severities, severities[::5].repeat(5, 0))
    starts = [start for start, _ in plan.shifts]
    assert len(starts) > 3
    for path in np.split(severities, starts[1:])[:-1]:
        assert set(map(tuple, np.diff(path[::5], axis=0))) == {(-0.25, 0), (0, 0.25)}
        assert path[0, 1] == path[-1, 0] == 0
        assert 1 - path.sum(1).mean() / 10 == pytest.approx(target, abs=0.01)
    pairs = [name.split(">") for _, name in plan.shifts]
    assert [first for first, _ in pairs[1:]] == [second for _, second in pairs[:-1]]


@pytest.mark.parametrize(
    ("rate", "cost", "missed"), [(1, 1, 0), (1, 1.01, 1), (1, 3, 2), (0.14, 50, 6), (0, 34, 0)]
)
def test_a_slow_agent_misses_one_batch_less_than_its_rounded_cost(rate, cost, missed):
    assert Speed(rate=rate).batches_missed(cost) == missed


@given(seed=seeds)
def test_everything_drifts_bursts_skews_and_has_unknowns(seed):
    rows = plan_of("everything", 6000, seed, label_set={"unknown": list("ghij")}).rows
    assert np.ptp(rows["severity"][:400]) > 4.9
    assert repeat_rate(rows["label"]) >= 1 - 20 / 500
    assert np.mean(rows["target"] == 6) == pytest.approx(0.3, abs=0.03)
    counts = np.stack([np.bincount(e, minlength=7)[:6] for e in rows["target"].reshape(-1, 500)])
    # E[Σp²] = (α + 1) / (Kα + 1) = 0.46, against 0.17 when balanced.
    assert np.square(counts / counts.sum(1, keepdims=True)).sum(1).mean() > 0.28


@pytest.mark.parametrize("protocol", GENERATED)
def test_every_protocol_takes_unknown_and_missing_classes(protocol):
    rows = plan_of(protocol, 6000, label_set=OPEN).rows
    assert set(rows["label"]) == {0, 2, 3, 8, 9}
    assert np.array_equal(PHOTOS.labels[rows["image"]], rows["label"])
    for half in np.split(rows, 2):
        assert np.mean(half["target"] == 6) == pytest.approx(0.3, abs=0.12)
    if protocol in ("class-sorted", "dirichlet", "markov-classes", "everything"):
        assert repeat_rate(rows["label"]) > 0.9


def test_a_label_order_keeps_its_effect_on_mixed_domains():
    rows = plan_of(["mixed", "class-sorted"], 2000).rows
    assert rows["label"].tolist() == np.arange(10).repeat(200).tolist()
    assert repeat_rate(rows["domain"]) < 0.1


@pytest.mark.parametrize(
    "protocol", ["long-drift", ["markov-domains", "markov-classes"], ["recurring", "dirichlet"]]
)
def test_planning_a_long_stream_takes_a_few_bytes_a_sample(protocol):
    tracemalloc.start()
    plan = plan_of(protocol, 300_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / len(plan) < 150


@pytest.mark.parametrize(
    ("protocol", "settings", "message"),
    [
        ("continuall", {}, "Did you mean 'continual'"),
        (3, {}, "a name or a list of names"),
        (["gradual", "mixed"], {}, "'gradual' and 'mixed' conflict: both choose schedule.kind"),
        (["dirichlet", "class-sorted"], {}, "both choose labels.order"),
        (["recurring", "mixed"], {}, "'recurring' conflicts with a mixed schedule"),
        ("mixed", {"schedule": {"kind": "gradual"}}, "'mixed' conflicts with schedule.kind"),
        (["reset-each-shift", "mixed"], {}, "reset_at_shifts conflicts with a mixed schedule"),
        ("reset-each-shift", {"cut_batches": False}, "conflicts with cut_batches = false"),
        ("reset-each-shift", {"schedule": {"fade": 5}}, "cut_batches conflicts with fade"),
        (["label-shift", "markov-classes"], {}, "'markov' conflicts with mix = 'rotating'"),
        ("continual", {"labels": {"mix": "rotating"}}, "needs an episode_length"),
        ("continual", {"labels": {"delta": 1}}, "no effect unless order = 'dirichlet'"),
        ("everything", {}, "'everything' needs classes in label_set.unknown"),
        ("speed-aware", {"few_shot": {}}, "few_shot conflicts with speed"),
        ("class-sorted", {"few_shot": {}}, "few_shot conflicts with order = 'sorted'"),
        ("speed-aware", {"speed": {"cost": {"tent": -1}}}, "a positive number"),
        ("long-drift", {"schedule": {"domains": ["fog", "fog"]}}, "different corruptions"),
        ("long-drift", {"schedule": {"domains": ["fog", "snow@2"]}}, "chooses severities"),
        ("long-drift", {"schedule": {"domains": ["fog", "photos"]}}, "ramps corruptions"),
        ("published", {}, "no official images of 'gaussian_noise'"),
        (["published", "markov-classes"], {}, "'published' conflicts with order = 'markov'"),
        ("published", {"label_set": OPEN}, "'published' conflicts with unknown_share"),
        ("mixed", {"schedule": {"domains": ["fog"]}}, "takes 3,000 samples, but it has 2,000"),
    ],
)
def test_conflicts_are_refused_by_name(protocol, settings, message):
    with pytest.raises(sb.InputError, match=message):
        plan_of(protocol, 3000, **settings)


@pytest.mark.parametrize("protocol", GENERATED)
def test_a_protocol_survives_being_written_out_and_read_again(protocol):
    stream = Stream.parse({"protocol": protocol, "samples": 999, "label_set": OPEN}, "test")
    assert Stream.parse(stream.model_dump(exclude_unset=True), "test") == stream
