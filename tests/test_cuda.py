import numpy as np
import pytest
import torch

import shiftbench as sb
from shiftbench.agents.registry import agent_names
from shiftbench.envs import StreamEnv
from shiftbench.harness import snapshots

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", agent_names())
@pytest.mark.filterwarnings("error::UserWarning")
def test_every_agent_conforms_on_the_gpu(name, brief):
    conformance = sb.check_agent(brief(name), device="cuda")
    assert conformance, str(conformance)


@pytest.mark.parametrize("name", ["bn", "ptbn", "tent"])
def test_cuda_graphs_give_the_eager_answers(name, network, digits):
    eager, graphed = (sb.make_agent(name, network, device="cuda", compile=c) for c in (False, True))
    for images in np.split(digits[:160], 5):
        expected = eager.act({"images": images})
        assert torch.allclose(graphed.act({"images": images}), expected, atol=0.01)


def test_frames_stay_on_the_gpu_and_match_the_cpu(starter):
    cpu, gpu = (StreamEnv("gradual", starter, device=device) for device in ("cpu", "cuda"))
    assert gpu.reset(seed=0)[0]["images"].is_cuda
    gap = (gpu.frames.take(0, 4000).cpu().int() - cpu.frames.take(0, 4000).int()).abs()
    assert (gap > 0).float().mean() < 1e-3
    assert (gap > 1).float().mean() < 1e-4


def test_scores_repeat_on_the_gpu_and_agree_with_the_cpu(small_suite, starter, brief, tmp_path):
    shipped = starter.suite.agents
    agents = [name if name in shipped else brief(name) for name in agent_names()]

    def scores(device, workers):
        out = tmp_path / f"{device}{workers}"
        results = sb.run(small_suite, agents, out=out, device=device, workers=workers, tf32=False)
        assert not results.failures
        return results.scores["score"].to_numpy()

    on_gpu = scores("cuda", 2)
    assert np.array_equal(on_gpu, scores("cuda", 0), equal_nan=True)
    assert np.nanmax(np.abs(on_gpu - scores("cpu", 2))) < 0.02


@pytest.mark.parametrize("name", ["lstm-affine:chunks=20", "metaafn:chunks=20", "esbn:epochs=2"])
def test_checkpoints_train_on_the_gpu_and_load_on_the_cpu(starter, digits, name):
    model, obs = starter.source_model("ten-digits"), {"images": digits[:64]}
    on_gpu = sb.make_agent(name, model, device="cuda", source=starter.source_data("ten-digits"))
    assert torch.allclose(on_gpu.act(obs).cpu(), sb.make_agent(name, model).act(obs), atol=0.02)


@pytest.mark.parametrize("architecture", ["timm:efficientnet_b0", "timm:test_vit", "conv4"])
def test_other_architectures_train_and_adapt_on_the_gpu(tmp_path, architecture):
    dataset = starter_arrays(tmp_path, side=160 if "vit" in architecture else 32)
    suite = tmp_path / "suite.toml"
    suite.write_text(f"""
        dataset = {{ name = "arrays", path = "{dataset.name}", source = "digits" }}
        settings = {{ lstm-affine.chunks = 2, bn-augmented.chunks = 2, lead.epochs = 1 }}
        [models.source]
        architecture = "{architecture}"
        pretrained = false
        domain = "digits"
        training.epochs = 1
        [streams.noise]
        samples = 384
        reuse_images = true
        schedule = {{ kind = "gradual", domains = ["shot_noise"] }}
    """)
    agents = ["adabn", "tent", "lstm-affine", "lead"]
    results = sb.run(suite, agents, out=tmp_path / "out", device="cuda", workers=0)
    status = results.scores.set_index("agent")["status"][agents].tolist()
    needs_batch_norm = "not applicable" if "vit" in architecture else "ok"
    assert status == [needs_batch_norm, "ok", needs_batch_norm, "ok"]


def test_a_job_out_of_gpu_memory_fails_alone(small_suite, tmp_path):
    class Greedy(sb.Agent):
        def act(self, obs):
            return torch.empty(2**44, dtype=torch.uint8, device=self.device)

    results = sb.run(small_suite, [Greedy, "tent"], streams="drift", out=tmp_path, device="cuda")
    (failure,) = results.failures
    assert failure.label == "Greedy"
    assert "fewer --workers" in failure.record.error


@pytest.mark.parametrize(
    "choice", [{"precision": "bfloat16"}, {"tf32": True}, {"tf32": False}, {"deterministic": False}]
)
def test_other_numerics_are_recorded_and_score_alike(small_suite, tmp_path, choice):
    options = {"streams": "drift", "out": tmp_path, "device": "cuda", "workers": 0}
    exact, other = (sb.run(small_suite, "tent", **options | own) for own in ({}, choice))
    record = other.traces[0].record
    assert choice.items() <= record.numerics.model_dump().items()
    assert record.seconds > 0
    assert record.peak_memory > 0
    assert abs(exact.scores["accuracy"][0] - other.scores["accuracy"][0]) < 0.03


def test_a_job_resumes_on_the_gpu(small_suite, tmp_path, monkeypatch):
    def save_and_stop(self, state):
        if self.name.startswith("roid"):
            save(self, state)
            raise KeyboardInterrupt

    def run(out):
        options = {"streams": "drift", "device": "cuda", "workers": 0}
        return sb.run(small_suite, "roid", out=tmp_path / out, **options).traces[0].samples

    save = snapshots.Snapshots.save
    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(snapshots.Snapshots, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            run("broken")
    assert any((tmp_path / "broken/cache/unfinished").iterdir())
    assert np.array_equal(run("broken")["confidence"], run("whole")["confidence"])


def starter_arrays(folder, side):
    part = sb.load_benchmark().dataset.part("mnist", "tuning")
    images = part.images.repeat(side // 32, axis=2).repeat(side // 32, axis=3)
    np.savez(folder / "digits.npz", images=images, labels=part.labels)
    return folder / "digits.npz"
