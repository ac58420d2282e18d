"""Every shipped suite is valid, and those with no real files here plan on mock ones."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import shiftbench as sb
from shiftbench.files import shipped_boards
from shiftbench.harness.selection import select_agents
from shiftbench.suites import Benchmark
from shiftbench.suites.suite import find_suite, read_suite


@pytest.mark.parametrize("name", shipped_boards())
def test_a_shipped_suite_and_its_agents_settings_are_valid(name):
    suite = read_suite(find_suite(name))
    assert suite.name == name
    assert "bn" in [spec.label for spec in select_agents(suite, None)]


@pytest.mark.parametrize("name", ["cifar10", "digits", "cifar10-c", "cifar100-c", "imagenet-c"])
def test_its_models_and_domains_exist(name):
    benchmark = sb.load_benchmark(name)
    assert all(
        model.domain in benchmark.dataset.domains for model in benchmark.suite.models.values()
    )


def shortened(name, root, samples):
    full = sb.load_benchmark(name, root)
    suite = full.suite
    for stream in suite.streams | suite.tuning:
        suite = suite.with_stream_settings(stream, {"samples": samples, "reuse_images": True})
    return Benchmark(suite, full.file, root)


@pytest.mark.parametrize(
    ("name", "domains"),
    [
        ("office-home", ["Art", "Clipart", "Product", "Real World"]),
        ("visda", ["train", "validation"]),
        ("pacs", ["art_painting", "cartoon", "photo", "sketch"]),
    ],
)
def test_the_adaptation_suites_plan_without_their_source_domain(tmp_path, name, domains):
    rng = np.random.RandomState(0)
    for domain in domains:
        for index in range(20):
            (folder := tmp_path / name / domain / "ab"[index % 2]).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(rng.randint(256, size=(4, 4, 3), dtype="u1")).save(
                folder / f"{index}.png"
            )
    benchmark = shortened(name, tmp_path, 30)
    for stream in benchmark.suite.streams | benchmark.suite.tuning:
        plan = benchmark.plan(stream, 0)
        assert len(plan) == 30
        assert benchmark.suite.models["source"].domain not in plan.bases


@pytest.fixture
def cifar10_test_set(shared, tmp_path):
    """A data folder without training images."""
    for name in ("cifar10/test.npz", "models/resnet20-12fca82f.th"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(shared / "data" / name, tmp_path / name)
    return tmp_path


def test_resnet20_scores_its_published_accuracy_through_the_environment(cifar10_test_set):
    env = gym.make(
        "shiftbench/DomainSequence-v0",
        suite="cifar10",
        stream="clean",
        data=cifar10_test_set,
        samples=10_000,
        schedule={"kind": "sequence", "domains": ["cifar10-all"]},
    )
    agent, right, seen = sb.make_agent("bn", env.unwrapped.source_model()), 0, 0
    obs, done = env.reset(seed=0)[0], False
    while not done:
        obs, _, _, done, info = env.step(agent.act(obs))
        right += np.sum(info["answer"]["prediction"] == info["answer"]["labels"])
        seen += len(info["answer"]["labels"])
    assert (right, seen) == (9173, 10_000)


def test_the_six_class_model_needs_no_training_images_and_is_accurate(cifar10_test_set):
    benchmark = sb.load_benchmark("cifar10", cifar10_test_set)
    part = benchmark.dataset.part("cifar10", "tuning")
    part = part.select(np.flatnonzero(part.labels < 6)[::4])
    logits = benchmark.source_model("six-classes")(sb.as_input(part.images, "cpu"))
    assert logits.shape[1] == 6
    assert np.mean(logits.argmax(1).numpy() == part.labels) > 0.8


def test_cifar10_plans_its_eleven_streams_apart_from_its_tuning_images(tmp_path):
    images = np.random.RandomState(0).randint(256, size=(10_000, 32, 32, 3), dtype=np.uint8)
    (tmp_path / "cifar10").mkdir()
    np.savez(tmp_path / "cifar10/test.npz", images=images, labels=np.arange(10_000) % 10)
    benchmark = sb.load_benchmark("cifar10", tmp_path)
    least = dict.fromkeys(["gradual", "mixed", "dirichlet", "imbalanced", "small-batch"], 3000)
    least |= dict.fromkeys(["open-set", "partial", "everything", "clean"], 3000)
    least |= {"continual": 15_000, "recurring": 15_000}
    assert least.keys() <= benchmark.suite.streams.keys()
    shown = {"scored": set(), "tuning": set()}
    for name in benchmark.suite.streams | benchmark.suite.tuning:
        plan = benchmark.plan(name, 0)
        assert len(plan) >= least.get(name, 0)
        (base,) = plan.bases
        pixels = benchmark.dataset.part(base, plan.split).images[plan.rows["image"]]
        shown[plan.split] |= {image[0, 0].tobytes() for image in pixels}
    assert (len(shown["scored"]), len(shown["tuning"])) == (8000, 2000)
    assert not shown["scored"] & shown["tuning"]
    assert benchmark.source_model("six-classes").linear.out_features == 6
