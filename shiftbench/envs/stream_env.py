"""The Gymnasium environment that serves every stream."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from torch import Tensor, nn

from shiftbench.compute import Device, resolve_device
from shiftbench.data import ImageSet
from shiftbench.envs.actions import DEFAULT_THRESHOLD, decide, read_scores
from shiftbench.envs.frames import Frames
from shiftbench.envs.sheet import contact_sheet
from shiftbench.errors import InputError, unknown_name
from shiftbench.files import StrPath
from shiftbench.suites import Benchmark, load_benchmark


class StreamEnv(gym.Env[dict[str, Any], Any]):
    """One stream of a suite. A Gymnasium episode is the whole stream, and a step is one batch.

    `info` describes the observation that comes with it. After a step, `info["answer"]` describes
    the batch that was just scored. The last step repeats the last observation.

    Args:
        stream: A scored or tuning stream of the suite.
        suite: A shipped suite's name or a `.toml` file.
        data: The data folder.
        device: If given, observations are tensors on this device, not NumPy arrays.
        threshold: On open streams, the normalised entropy above which K scores mean *unknown*.
        frame_store: A folder in which environments share their rendered frames.
        **changes: Settings of the stream to replace, such as `batch_size` or `samples`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self,
        stream: str,
        suite: StrPath | Benchmark = "starter",
        data: StrPath | None = None,
        device: Device | None = None,
        threshold: float = DEFAULT_THRESHOLD,
        render_mode: str | None = None,
        frame_store: Path | None = None,
        **changes: Any,
    ) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise unknown_name("render mode", str(render_mode), self.metadata["render_modes"])
        if not 0 <= threshold <= 1:
            raise InputError(f"threshold is a normalised entropy from 0 to 1, not {threshold}.")
        benchmark = suite if isinstance(suite, Benchmark) else load_benchmark(suite, data)
        if changes:
            changed = benchmark.suite.with_stream_settings(stream, changes)
            benchmark = Benchmark(changed, benchmark.file, benchmark.root)
        self.benchmark, self.stream_name, self.render_mode = benchmark, stream, render_mode
        self.stream = benchmark.suite.stream(stream)
        self.device = None if device is None else resolve_device(device)
        self.threshold = threshold if self.stream.label_set.unknown else None
        self._frame_store = frame_store
        self._batch: int | None = None
        self._seed: int | None = None
        self._prepare(0)
        self._domain_names = np.array([domain.name for domain in self.plan.domains], dtype=object)
        self.observation_space = self._observation_space()
        columns = self.plan.choices + (self.threshold is not None)
        self.action_space = spaces.Box(0, 1, (self.stream.samples_per_batch, columns))

    def source_model(self) -> nn.Module:
        """A fresh copy of the model to deploy, in eval mode, on this environment's device."""
        device = self.device or torch.device("cpu")
        name = self.benchmark.suite.model_of(self.stream_name)
        return self.benchmark.source_model(name, train_on=device).to(device)

    def source_data(self) -> ImageSet:
        """The (image, label) pairs that the source model was trained on."""
        return self.benchmark.source_data(self.benchmark.suite.model_of(self.stream_name))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            raise InputError(f"reset takes no options, but got {sorted(options)}.")
        self._prepare(int(self.np_random.integers(2**63)) if seed is None else seed)
        self._batch = 0
        return self._observe(0)

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        if self._batch is None:
            raise ResetNeeded("The stream has ended or not begun. Call reset() before step().")
        labels = self._queries["target"].astype(np.int64)
        slots = self.stream.samples_per_batch
        # A sample of the action space has a full batch of rows, even for a short last batch.
        padded = len(labels) < slots and getattr(action, "shape", ())[:1] == (slots,)
        scores = read_scores(
            action[: len(labels)] if padded else action, len(labels), self.plan.choices
        )
        answer = decide(scores, self.plan.choices, self.threshold)
        truncated = self._batch + 2 == len(self.plan.batch_bounds)
        obs, info = self._observe(self._batch if truncated else self._batch + 1)
        self._batch = None if truncated else self._batch + 1
        info["answer"] = {"labels": labels, **answer._asdict()}
        return obs, float(np.mean(answer.prediction == labels)), False, truncated, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if not hasattr(self, "_shown"):
            raise ResetNeeded("Call reset() before render().")
        slots = self.stream.samples_per_batch
        if shape := self.stream.few_shot:
            slots += shape.ways * (shape.max_shots or shape.shots)
        return contact_sheet(self.frames.take(*self._shown), slots)

    def _prepare(self, seed: int) -> None:
        if seed != self._seed:
            device = self.device or torch.device("cpu")
            self.plan = self.benchmark.plan(self.stream_name, seed, device)
            self._resets = frozenset(self.plan.resets)
            self.frames = Frames(self.plan, self.benchmark.dataset, device, self._frame_store)
            self._seed = seed

    def _observation_space(self) -> spaces.Dict:
        def images() -> spaces.Sequence:
            image = spaces.Box(0, 255, self.frames.image_shape, np.uint8)
            return spaces.Sequence(image, stack=True)

        parts: dict[str, spaces.Space[Any]] = {"images": images()}
        if self.stream.few_shot:
            labels = spaces.Sequence(spaces.Discrete(self.plan.choices), stack=True)
            parts |= {"support_images": images(), "support_labels": labels}
        return spaces.Dict(parts)

    def observation(self, batch: int, stop_batch: int | None = None) -> dict[str, Any]:
        """What the agent sees of a batch, or of all those before `stop_batch` together."""
        bounds = self.plan.batch_bounds
        start, stop = bounds.item(batch), bounds.item(stop_batch or batch + 1)
        if not self.stream.few_shot:
            return {"images": self.deliver(self.frames.take(start, stop))}
        rows = self.plan.rows[start:stop]
        labels = torch.from_numpy(rows["target"][rows["support"]].astype(np.int64))
        support = self.frames.take(start, start + len(labels))
        return {
            "images": self.deliver(self.frames.take(start + len(labels), stop)),
            "support_images": self.deliver(support),
            "support_labels": self.deliver(labels),
        }

    def resets_agent(self, batch: int) -> bool:
        return bool(self.stream.few_shot) or self.plan.batch_bounds.item(batch) in self._resets

    def _observe(self, batch: int) -> tuple[dict[str, Any], dict[str, Any]]:
        _, stop = self._shown = tuple(self.plan.batch_bounds[batch : batch + 2].tolist())
        obs = self.observation(batch)
        queries = self._queries = self.plan.rows[stop - len(obs["images"]) : stop]
        info = {
            "labels": queries["target"].astype(np.int64),
            "domain": self._domain_names[queries["domain"]],
            "severity": queries["severity"].copy(),
            "episode_index": queries["episode"].copy(),
            "reset_agent": self.resets_agent(batch),
        }
        return obs, info

    def deliver(self, tensor: Tensor) -> Tensor | np.ndarray:
        """In the form that observations have."""
        return tensor.numpy() if self.device is None else tensor.to(self.device, non_blocking=True)
