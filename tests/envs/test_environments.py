import gc
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import shiftbench as sb
from shiftbench.environment_ids import STREAM_OF_ID
from shiftbench.envs import StreamEnv

every_id = pytest.mark.parametrize("env_id", STREAM_OF_ID)


def observations(env, seed):
    obs, info = env.reset(seed=seed)
    done = False
    while not done:
        yield obs, info
        obs, _, _, done, info = env.step(np.ones((len(obs["images"]), env.action_space.shape[1])))


def pixels(env, seed):
    return np.concatenate([obs["images"] for obs, _ in observations(env, seed)])


@every_id
def test_gymnasium_accepts_the_environment(env_id):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        env = gym.make(env_id)
        check_env(env.unwrapped)
    assert gym.envs.registration.EnvSpec.from_json(env.spec.to_json()).id == env_id


@every_id
def test_every_sample_is_served_inside_the_observation_space(env_id):
    env = gym.make(env_id)
    served = [obs for obs, _ in observations(env, 3)]
    assert all(obs in env.observation_space for obs in served)
    assert sum(len(obs["images"]) for obs in served) == env.unwrapped.stream.samples >= 2000


@every_id
def test_a_vector_of_environments_runs_to_its_last_step(env_id):
    envs = gym.make_vec(env_id, num_envs=2)
    obs, _ = envs.reset(seed=7)
    assert not np.array_equal(obs["images"][0], obs["images"][1])
    steps, truncated = 0, np.zeros(2, bool)
    while not truncated.all():
        _, _, _, truncated, _ = envs.step(envs.action_space.sample())
        steps += 1
    stream = envs.envs[0].unwrapped.stream
    assert steps == -(-stream.samples // stream.samples_per_batch)


@every_id
def test_rendering_gives_contact_sheets_of_one_size(env_id):
    env = gym.make(env_id, render_mode="rgb_array")
    sheets = [(obs, env.render()) for obs, _ in observations(env, 0)]
    assert len({(sheet.shape, sheet.dtype.name) for _, sheet in sheets}) == 1
    obs, sheet = sheets[-1]
    first = obs.get("support_images", obs["images"])[0]
    assert np.array_equal(sheet[2:34, 2:34], first.transpose(1, 2, 0))


@settings(max_examples=10)
@given(seed=st.integers(0, 2**40), batch_size=st.integers(1, 700), noise=st.integers(0, 99))
def test_pixels_depend_on_the_seed_alone(starter, tmp_path_factory, seed, batch_size, noise):
    expected = pixels(StreamEnv("gradual", starter, samples=600), seed)
    torch.manual_seed(noise)
    np.random.seed(noise)
    store = tmp_path_factory.mktemp("frames")
    for _ in ("rendering", "reading the store"):
        env = StreamEnv("gradual", starter, samples=600, batch_size=batch_size, frame_store=store)
        assert np.array_equal(pixels(env, seed), expected)
    assert not np.array_equal(pixels(env, seed + 1), expected)


@settings(max_examples=15)
@given(stream=st.sampled_from(sorted(STREAM_OF_ID.values())), seed=st.integers(0, 2**32))
def test_nothing_but_pixels_is_reachable_from_an_observation(starter, stream, seed):
    env = StreamEnv(stream, starter)
    obs, _ = env.reset(seed=seed)
    support = {"support_images", "support_labels"} if stream == "few-shot" else set()
    assert type(obs) is dict
    assert obs.keys() == {"images"} | support
    for array in obs.values():
        # The array's memory is its own tensor's: no labels, and no images still to come.
        assert type(array) is np.ndarray
        assert array.base.untyped_storage().nbytes() == array.nbytes
        assert array.base._base is None
        assert not [r for r in gc.get_referents(array.base) if r and not isinstance(r, type)]


def test_writing_to_an_observation_changes_nothing_else(starter):
    env = StreamEnv("domains", starter)
    first = env.reset(seed=0)[0]["images"]
    kept = first.copy()
    first[:] = 0
    assert np.array_equal(env.reset(seed=0)[0]["images"], kept)


@pytest.mark.filterwarnings("error")
def test_a_device_gives_tensors(starter):
    obs, _ = gym.make("shiftbench/FewShot-v0", device="cpu").reset(seed=0)
    arrays, _ = StreamEnv("few-shot", starter).reset(seed=0)
    assert all(torch.equal(obs[key], torch.from_numpy(arrays[key])) for key in arrays)


def test_the_reward_is_the_batchs_accuracy(starter):
    env = StreamEnv("domains", starter)
    _, info = env.reset(seed=0)
    answers = info["labels"].copy()
    answers[:16] = (answers[:16] + 1) % 10
    _, reward, _, _, after = env.step(torch.eye(10)[answers] * 7)
    assert reward == 0.75
    assert np.array_equal(after["answer"]["labels"], info["labels"])
    assert (after["answer"]["confidence"] == 1).all()


def test_only_open_streams_reject_by_entropy(starter):
    # Of six classes, ln 2 / ln 6 = 0.39 is under 0.55 and ln 3 / ln 6 = 0.61 is over it.
    def predictions(stream, rows, **options):
        env = StreamEnv(stream, starter, batch_size=len(rows), **options)
        env.reset(seed=0)
        return env.step(np.array(rows))[4]["answer"]["prediction"].tolist()

    rows = [[0, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 0]]
    assert predictions("open-set", rows) == [1, 6]
    assert predictions("open-set", rows, threshold=0.3) == [6, 6]
    assert predictions("open-set", [[2, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 2]]) == [0, 6]
    assert predictions("domains", [[2] + [1] * 9]) == [0]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (-np.ones((64, 10)), "as logits do"),
        (np.full((64, 10), np.nan), "NaN"),
        (np.zeros((64, 10)), "all zeros"),
        (np.ones(64), r"shape \[64\]"),
        (np.ones((63, 10)), r"shape \[63, 10\]"),
        (np.ones((64, 12)), r"shape \[64, 12\]"),
        (None, "NoneType"),
        ({"scores": 1}, "dict"),
    ],
)
def test_a_bad_action_is_told_what_to_return(starter, action, message):
    env = StreamEnv("domains", starter)
    env.reset(seed=0)
    with pytest.raises(sb.ActionError, match=message + r".*shape \[64, 10\]"):
        env.step(action)


def test_stepping_past_the_end_is_refused(starter):
    env = StreamEnv("domains", starter, samples=800, batch_size=500)
    assert [len(obs["images"]) for obs, _ in observations(env, 0)] == [500, 300]
    with pytest.raises(gym.error.ResetNeeded):
        env.step(np.ones((300, 10)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": "gradaul"}, "Did you mean 'gradual'"),
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"suite": "startr"}, "Did you mean 'starter'"),
        ({"device": "cdua"}, "Did you mean 'cuda'"),
    ],
)
def test_mistyped_arguments_get_a_suggestion(options, message):
    with pytest.raises(sb.InputError, match=message):
        gym.make("shiftbench/GradualCorruption-v0", **options)
