"""Conformance: the faults that make an agent's scores meaningless."""

import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from shiftbench.agents.agent import Agent, Observation, overrides, read_probes
from shiftbench.agents.factory import deploy, get_spec_checkpoint
from shiftbench.agents.loading import open_spec
from shiftbench.agents.spec import AgentName, AgentSpec, suite_agents
from shiftbench.agents.tuned import apply_shipped_tuning
from shiftbench.compute import Device, repeatable, resolve_device
from shiftbench.envs import StreamEnv
from shiftbench.envs.actions import read_scores
from shiftbench.errors import ActionError, InputError, NotApplicable
from shiftbench.files import StrPath
from shiftbench.models.anatomy import model_fingerprint
from shiftbench.suites import load_benchmark
from shiftbench.user_code import contain_side_effects

# Long enough for agents that fill a memory before they adapt, and with a short last batch.
BATCHES = (64,) * 8 + (23,)
SINGLE_IMAGES = (1,) * 70
TOLERANCE = 1e-6

FIXES = {
    "deployment": (
        "Create state in setup(), not in __init__: the inherited reset drops the rest. A "
        "constructor must take (model, **options) and pass both on. Detach what prepare stores."
    ),
    "outputs": "act must return probabilities for each image, and probes plain numbers.",
    "batch size 1": (
        "Handle a single image: avoid squeeze() and unbiased variances, and fall back on source "
        "statistics where a channel has only one value."
    ),
    "few-shot": "Answer from self.logits(obs), or set few_shot = False.",
    "caller's model": (
        "Change only self.model, which is your own copy. Do not keep the constructor's argument."
    ),
    "seeding": (
        "Draw from self.generator, as in torch.rand(n, generator=self.generator), or from a "
        "generator made in setup() from self.seed. Keep no state on the class or the module."
    ),
    "reset": (
        "reset must restore weights, buffers, optimiser, memories, counters and self.generator. "
        "Simplest: create all state in setup() and delete your own reset."
    ),
    "predict": (
        "predict must answer like act and leave weights, statistics, memories and generators "
        "as they were. Simplest: delete your own predict, and a copy of the agent answers."
    ),
}
OTHER_SUITE = "Nothing could be checked on this model. Name a suite that fits with --suite."


@dataclass(frozen=True)
class Finding:
    agent: str
    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str = ""
    fix: str = ""

    def __str__(self) -> str:
        lines = [*self.detail.splitlines(), *([f"Fix: {self.fix}"] if self.fix else [])]
        return "\n    ".join([f"{self.status:7} {self.agent}: {self.check}", *lines])


@dataclass(frozen=True)
class Conformance:
    """True if no check failed. Printing it lists the checks, with a fix for each failure."""

    findings: tuple[Finding, ...]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "failed"]

    def __bool__(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def check_agent(
    agent: AgentName,
    *,
    suite: StrPath = "starter",
    device: Device = "cpu",
    data: StrPath | None = None,
) -> Conformance:
    """Try an agent, or every agent of a file, on a suite's model and unlabelled images."""
    benchmark, target = load_benchmark(suite, data), resolve_device(device)
    specs = suite_agents(apply_shipped_tuning(benchmark), agent)
    streams = benchmark.suite.tuning | benchmark.suite.streams
    if not (usable := [name for name, stream in streams.items() if not stream.few_shot]):
        raise InputError("Checking needs a suite with a stream that is not few-shot.")
    env = StreamEnv(usable[0], benchmark, device=target)
    findings: list[Finding] = []
    for spec in specs:
        trial = _Trial(spec, env, target)
        with contain_side_effects(), open_spec(spec) as trial.spec:
            findings += trial.findings()
    return Conformance(tuple(findings))


class _Fault(Exception):
    pass


class _Trial:
    def __init__(self, spec: AgentSpec, env: StreamEnv, device: torch.device) -> None:
        self.spec, self.env, self.device = spec, env, device
        self.model, self.classes = env.source_model(), env.plan.choices
        # Every second image, so that the run crosses domains; a short stream is repeated.
        available = env.frames.take(0, min(2 * sum(BATCHES), len(env.plan)))
        self.images = available[2 * torch.arange(sum(BATCHES)) % len(available)]

    def findings(self) -> Iterator[Finding]:
        yield (deployment := self._try("deployment", self._deployment))
        yield (outputs := self._try("outputs", self._outputs, deployment))
        yield self._try("batch size 1", self._single_images, outputs)
        if self.spec.agent.few_shot and self.spec.mode != "offline":
            yield self._try("few-shot", self._few_shot, outputs)
        yield self._try("caller's model", self._callers_model, outputs)
        yield (seeding := self._try("seeding", self._seeding, outputs))
        yield self._try("reset", self._reset, seeding)
        yield self._try("predict", self._predict, seeding)

    def _try(self, name: str, check: Callable[[], None], needs: Finding | None = None) -> Finding:
        label = self.spec.label
        if needs and needs.status != "ok":
            return Finding(label, name, "skipped")
        try:
            check()
        except NotApplicable as reason:
            if name == "predict":  # most streams never ask for it
                return Finding(label, name, "skipped", str(reason))
            fix = OTHER_SUITE if name == "deployment" else FIXES[name]
            return Finding(label, name, "failed", f"Not applicable: {reason}", fix)
        except (_Fault, ActionError) as fault:
            return Finding(label, name, "failed", str(fault), FIXES[name])
        except Exception:
            return Finding(label, name, "failed", traceback.format_exc(), FIXES[name])
        return Finding(label, name, "ok")

    def _deployment(self) -> None:
        spec, benchmark = self.spec, self.env.benchmark
        self.source = self.env.source_data() if spec.recipe or spec.prepares else None
        self.weights = None
        if spec.recipe:
            self.weights = get_spec_checkpoint(spec, self.model, self.source).find_or_train(
                benchmark.checkpoint_cache, self.device, benchmark.checkpoint_folders
            )
        self._deploy()

    def _outputs(self) -> None:
        self.first = self._run(self._deploy(), BATCHES)

    def _single_images(self) -> None:
        self._run(self._deploy(), SINGLE_IMAGES)

    def _few_shot(self) -> None:
        obs = {
            "support_images": self._observed(self.images[:6]),
            "support_labels": self._observed(torch.arange(6, device=self.device) % 3),
            "images": self._observed(self.images[6:20]),
        }
        read_scores(self._deploy().act(obs), 14, 3)

    def _callers_model(self) -> None:
        def state(model: nn.Module) -> dict[str, Any]:
            return {
                "layers": [(name, type(module)) for name, module in model.named_modules()],
                "weights or buffers": model_fingerprint(model),
                "train or eval mode": [module.training for module in model.modules()],
                "gradients": [(p.requires_grad, p.grad is None) for p in model.parameters()],
            }

        model = deepcopy(self.model)
        before = state(model)
        self._run(self._deploy(model), BATCHES)
        if changed := [name for name, value in state(model).items() if value != before[name]]:
            raise _Fault(f"The model that was passed in has changed: {', '.join(changed)}.")

    def _seeding(self) -> None:
        if _differ(self.first, self._run(self._deploy(), BATCHES)):
            raise _Fault(
                "Two new agents with the same seed answered differently: the agent uses an "
                "unseeded generator, or shares state between instances."
            )
        if _differ(self.first, self._run(self._deploy(global_seed=1), BATCHES, global_seed=1)):
            raise _Fault("The answers depend on the global random state, not on the agent's seed.")

    def _reset(self) -> None:
        agent = self._deploy()
        # Twice, because a reset can restore a snapshot that the next run then overwrites.
        for sizes in (BATCHES[::-1], BATCHES):
            self._run(agent, sizes)
            agent.reset()
        if gap := _differ(self.first, self._run(agent, BATCHES)):
            raise _Fault(
                f"After reset, the same images got answers that differ by up to {gap:.2g}."
            )

    def _predict(self) -> None:
        if gap := _differ(self.first, self._run(self._deploy(), BATCHES, interrupt=True)):
            raise _Fault(f"Calling predict changed later answers by up to {gap:.2g}.")

    def _interrupt(self, agent: Agent) -> None:
        def state() -> dict[str, Any]:
            generators = [torch.get_rng_state()]
            if self.device.type == "cuda":
                generators.append(torch.cuda.get_rng_state(self.device))
            return {
                "the global random state": (
                    random.getstate(),
                    [np.asarray(part).tolist() for part in np.random.get_state()],
                    [generator.tolist() for generator in generators],
                ),
                "self.generator": agent.generator.get_state().tolist(),
            }

        before, images = state(), self.images[-BATCHES[-1] :]
        read_scores(agent.predict({"images": self._observed(images)}), len(images), self.classes)
        if changed := [name for name, value in state().items() if value != before[name]]:
            raise _Fault(f"Calling predict changed {' and '.join(changed)}.")

    def _deploy(self, model: nn.Module | None = None, global_seed: int = 0) -> Agent:
        model = deepcopy(self.model) if model is None else model
        with repeatable(global_seed, self.device):
            return deploy(self.spec, model, self.device, 0, deepcopy(self.source), self.weights)

    def _observed(self, tensor: torch.Tensor) -> Any:
        return tensor.numpy().copy() if self.device.type == "cpu" else tensor.clone()

    def _run(
        self, agent: Agent, sizes: Sequence[int], global_seed: int = 0, interrupt: bool = False
    ) -> list[np.ndarray]:
        images, answers = self.images[: sum(sizes)], []
        with repeatable(global_seed, self.device):
            if overrides(self.spec.agent, "fit"):
                agent.fit(images.clone())
            for index, batch in enumerate(images.split(list(sizes))):
                if index == len(sizes) // 3:
                    agent.on_shift()
                if interrupt and index % 3 == 1:
                    self._interrupt(agent)
                obs: Observation = {"images": self._observed(batch)}
                answers.append(read_scores(agent.act(obs), len(batch), self.classes))
                read_probes(agent)
        return answers


def _differ(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    """The largest gap between two runs' answers, or 0 if it is within rounding."""
    gaps = [
        np.abs(a - b).max() if a.shape == b.shape else 1 for a, b in zip(first, second, strict=True)
    ]
    return float(max(gaps)) if max(gaps) > TOLERANCE else 0.0
