import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shiftbench as sb
from shiftbench.streams import Stream, make_plan

CLASSES = tuple("abcdefgh")
SCHEDULES = {
    "abrupt": {"kind": "sequence", "domains": ["day", "night"], "laps": 2},
    "fading": {"kind": "sequence", "domains": ["day", "night+fog"], "laps": 2, "fade": 400},
    "gradual": {"kind": "gradual", "domains": ["fog", "night+contrast"], "laps": 2},
    "random": {"kind": "random", "domains": ["day", "night", "snow@2"]},
}
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
seeds = st.integers(0, 2**64 - 1)


def blank(labels):
    return lambda: sb.ImageSet(np.zeros((len(labels), 3, 4, 4), np.uint8), np.array(labels))


DATASET = sb.Dataset(
    CLASSES,
    {
        ("day", "scored"): blank(np.arange(8).repeat(200)),
        ("night", "scored"): blank(np.arange(8).repeat(150)),
        ("gappy", "scored"): blank(np.repeat([0, 1, 5], [700, 200, 100])),
    },
)


def plan_of(seed=0, model_classes=None, **settings):
    settings = {"samples": 4000, "schedule": SCHEDULES["abrupt"]} | settings
    if "few_shot" not in settings:
        settings.setdefault("episode_length", 500)
    return make_plan(Stream.parse(settings, "test"), DATASET, seed, model_classes=model_classes)


def shares_by_episode(plan):
    return (
        np.stack([np.bincount(e, minlength=8) for e in plan.rows["label"].reshape(-1, 500)]) / 500
    )


def repeat_rate(labels):
    return np.mean(labels[1:] == labels[:-1])


@every_schedule
@given(seed=seeds)
def test_the_natural_mix_is_balanced_and_shuffled(schedule, seed):
    plan = plan_of(seed, schedule=schedule)
    assert shares_by_episode(plan).max() < 0.22
    assert repeat_rate(plan.rows["label"]) == pytest.approx(1 / 8, abs=0.03)


@every_schedule
@given(seed=seeds)
def test_dirichlet_episodes_have_their_own_skew(schedule, seed):
    labels = {"mix": "dirichlet", "concentration": 0.1}
    shares = shares_by_episode(plan_of(seed, schedule=schedule, labels=labels))
    # E[Σp²] = (α + 1) / (Kα + 1) = 0.61, against 0.125 when balanced.
    assert 0.33 < np.square(shares).sum(1).mean() < 0.92
    assert len(set(shares.argmax(1))) > 1


@every_schedule
@given(seed=seeds)
def test_the_long_tail_halves_from_class_to_class(schedule, seed):
    plan = plan_of(seed, schedule=schedule, labels={"mix": "long-tail", "ratio": 128})
    ranked = np.sort(shares_by_episode(plan))[:, ::-1].mean(0)
    assert ranked == pytest.approx(np.array([128, 64, 32, 16, 8, 4, 2, 1]) / 255, abs=0.035)


@every_schedule
@pytest.mark.parametrize("mix", ["natural", "dirichlet", "long-tail"])
@given(seed=seeds)
def test_bursts_make_runs_and_keep_the_first_episodes_counts(schedule, mix, seed):
    bursts = plan_of(seed, schedule=schedule, labels={"mix": mix, "order": "bursts"})
    shuffled = plan_of(seed, schedule=schedule, labels={"mix": mix})
    # An episode of 500 has at most 500 / 50 whole bursts and 8 remainders.
    assert repeat_rate(bursts.rows["label"]) >= 1 - 18 / 500
    assert np.array_equal(shares_by_episode(bursts)[0], shares_by_episode(shuffled)[0])
    assert np.array_equal(
        bursts.rows[["domain", "severity"]], shuffled.rows[["domain", "severity"]]
    )


@every_schedule
@pytest.mark.parametrize("labels", [{}, {"mix": "dirichlet", "order": "bursts"}])
@given(seed=seeds)
def test_label_sets_keep_their_effect(schedule, labels, seed):
    label_set = {
        "known": ["c", "a"],
        "unknown": ["g", "h"],
        "unknown_share": 0.3,
        "unknown_from": 0.3,
    }
    rows = plan_of(
        seed,
        ("c", "b", "a"),
        schedule=schedule,
        labels=labels,
        label_set=label_set,
        reuse_images=True,
    ).rows
    assert set(zip(rows["label"], rows["target"], strict=True)) <= {(2, 0), (0, 2), (6, 3), (7, 3)}
    assert not (rows["target"][:1200] == 3).any()
    assert np.mean(rows["target"][1200:] == 3) == pytest.approx(0.3, abs=0.04)


@given(seed=seeds, mix=st.sampled_from(["natural", "dirichlet"]))
def test_images_have_their_label_even_where_a_domain_lacks_classes(seed, mix):
    schedule = {"kind": "sequence", "domains": ["day", "gappy"], "laps": 3, "fade": 300}
    plan = plan_of(seed, schedule=schedule, labels={"mix": mix, "order": "bursts"})
    for index, domain in enumerate(plan.domains):
        rows = plan.rows[plan.rows["domain"] == index]
        pool = DATASET.part(domain.base, "scored").labels
        assert np.array_equal(pool[rows["image"]], rows["label"])


@given(seed=seeds)
def test_a_pass_over_an_uneven_domain_shows_each_image_once(seed):
    plan = plan_of(seed, samples=1000, schedule={"kind": "sequence", "domains": ["gappy"]})
    assert sorted(plan.rows["image"]) == list(range(1000))


def test_a_tiny_concentration_gives_one_class_an_episode():
    plan = plan_of(labels={"mix": "dirichlet", "concentration": 1e-9})
    assert (shares_by_episode(plan).max(1) == 1).all()


def test_a_gradual_schedule_ramps_up_and_down():
    plan = plan_of(samples=8, schedule={"kind": "gradual", "domains": ["fog@4", "snow"]})
    assert plan.rows["severity"].tolist() == [1, 3, 3, 1, 1.25, 3.75, 3.75, 1.25]
    assert plan.shifts == ((0, "fog@4"), (4, "snow"))


def test_a_sequence_revisits_its_domains():
    plan = plan_of(samples=8)
    assert plan.table()["domain"].tolist() == (["day"] * 2 + ["night"] * 2) * 2


def test_a_fade_raises_the_next_domains_share_linearly():
    schedule = {"kind": "sequence", "domains": ["day", "night"], "fade": 800}
    runs = [plan_of(s, samples=2000, schedule=schedule).rows["domain"] for s in range(20)]
    share = np.mean(runs, axis=0).reshape(10, 200).mean(1)
    assert share == pytest.approx([0, 0, 0, 0.125, 0.375, 0.625, 0.875, 1, 1, 1], abs=0.03)


def test_random_domains_last_an_episode_and_follow_the_seed_unless_fixed():
    def domains(run, **extra):
        return plan_of(run, schedule=SCHEDULES["random"] | extra).rows["domain"].reshape(8, 500)

    assert (domains(0) == domains(0)[:, :1]).all()
    assert not np.array_equal(domains(0), domains(1))
    assert np.array_equal(domains(0, seed=5), domains(1, seed=5))


@every_schedule
@given(seed=seeds, balanced=st.booleans())
def test_few_shot_episodes(schedule, seed, balanced):
    shape = {"ways": 3, "shots": 2, "queries": 20} | ({} if balanced else {"max_shots": 6})
    labels = {} if balanced else {"mix": "dirichlet"}
    plan = plan_of(seed, samples=1800, schedule=schedule, few_shot=shape, labels=labels)
    episodes = np.split(plan.rows, plan.batch_bounds[1:-1])
    shots = np.stack([np.bincount(e["target"][e["support"]], minlength=3) for e in episodes])
    queries = np.stack([np.bincount(e["target"][~e["support"]], minlength=3) for e in episodes])
    assert (queries.sum(1) == 60).all()
    assert shots.min() >= 2
    assert (shots == 2).all() == (queries == 20).all() == balanced
    for episode in episodes:
        bases = [plan.domains[d].base for d in episode["domain"]]
        assert len(set(zip(bases, episode["image"], strict=True))) == len(episode)
        assert len(set(zip(episode["label"], episode["target"], strict=True))) == 3
    assert len({tuple(e["target"][:6]) for e in episodes}) > 10, "position must not give the label"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": {"kind": "sequense", "domains": ["day"]}}, "Did you mean 'sequence'"),
        ({"schedule": {"kind": "sequence", "domains": ["nigt"]}}, "Did you mean 'night'"),
        ({"schedule": {"kind": "sequence", "domains": ["fog@7"]}}, "above 5"),
        ({"schedule": {"kind": "gradual", "domains": ["night"]}}, "ramps corruptions"),
        ({"schedule": SCHEDULES["abrupt"] | {"fade": 1001}}, "longer than a visit"),
        ({"schedule": SCHEDULES["random"], "episode_length": None}, "needs an episode_length"),
        ({"schedule": {"kind": "recorded"}}, "conflicts with episode_length"),
        ({"labels": {"mix": "dirichlett"}}, "Did you mean 'dirichlet'"),
        ({"labels": {"concentration": 0.1}}, "no effect unless mix = 'dirichlet'"),
        ({"label_set": {"unknown": ["a"]}}, "which the model knows"),
        ({"label_set": {"unknown_share": 0.5}}, "need classes"),
        ({"few_shot": {}, "batch_size": 8}, "few_shot conflicts with batch_size"),
        ({"few_shot": {}, "label_set": {"unknown": ["h"]}}, "conflicts with label_set.unknown"),
        ({"few_shot": {"ways": 10, "queries": 10}}, "share only 8"),
        ({"few_shot": {"queries": 200}}, "a class has only 150"),
        ({"sampels": 5}, "Did you mean 'samples'"),
        ({"samples": 5000}, "takes 1,250 samples, but it has 1,200"),
        ({"samples": 10**12}, "less than or equal to 20000000"),
    ],
)
def test_mistakes_and_conflicts_are_refused_by_name(settings, message):
    with pytest.raises(sb.InputError, match=message) as error:
        plan_of(**settings)
    assert "\n" not in str(error.value)


def test_plans_are_hashable_and_follow_the_seed():
    assert len({plan_of(0), plan_of(0), plan_of(1), plan_of(2**32)}) == 3
