"""Replaying a method as a CUDA graph, once that has been shown to equal calling it."""

import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from shiftbench.fast.conditions import PLAIN_TYPES, has_global_hooks, runs_eagerly
from shiftbench.fast.cuda_graphs import CudaRecorder, Recorder
from shiftbench.fast.recording import Call, Recording, append_gradients, copy_tensors, get_tensors
from shiftbench.fast.state_guard import StateGuard, UnguardableStateError
from shiftbench.progress import notify

RECORDERS: dict[str, type[Recorder]] = {"cuda": CudaRecorder}
"""By device type."""
STEP_WARM_UP_CALLS = 2
PASS_WARM_UP_CALLS = 8
"""Eager calls before an agent's method or a model is recorded. A recording costs about 8 calls."""
VERIFIED_CALLS = 2
AMORTIZED_REPLAYS = 32
MAX_RECORDINGS_PER_SIGNATURE = 2
LAUNCH_BOUND_BYTES = 2**23
"""An operation that writes more than this outlasts its launch, so a graph gains little."""


class _Status(threading.local):
    is_preparing = False
    preparation_count = 0


_status = _Status()


def get_preparation_count() -> int:
    """Return how many calls on this thread have also recorded or verified a graph."""
    return _status.preparation_count


def is_possibly_true(condition: Tensor) -> bool:
    """Return `condition.any()` on a CPU, and True on a GPU, where reading it would stall the step.

    Use it to skip work whose effect `condition` masks anyway.
    """
    return condition.device.type in RECORDERS or bool(condition.any())


def captured[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate an agent's method so that, on a GPU, its calls are replayed as a CUDA graph.

    The method takes tensors or one observation, and returns a tensor or a tuple of tensors. It
    must update state in place, and must neither read tensors on the host nor draw random numbers.
    If it does, or a replay differs from an eager call, it runs eagerly and a notice says why.
    """

    @wraps(method)
    def run_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not self.accelerated or self.device.type not in RECORDERS:
            return method(self, *args, **kwargs)
        if len(args) == 1 and isinstance(args[0], Mapping):
            names = tuple(args[0])
            inputs = [_to_device(value, self.device) for value in args[0].values()]
            return run_captured(
                self,
                (method, names),
                lambda tensors: method(self, dict(zip(names, tensors, strict=True))),
                inputs,
            )
        return run_captured(self, method, lambda tensors: method(self, *tensors), args)

    return cast(Method, run_method)


def run_captured(owner: Any, name: Any, call: Call, inputs: Sequence[Any]) -> Any:
    """Return `call(inputs)`, by a replay if possible. `call` keeps all its state on `owner`."""
    if not (runs_eagerly() and _can_record(inputs)):
        return call(inputs)
    signatures = _caches.get(owner) or _caches.setdefault(owner, defaultdict(_Signature))
    signature = signatures[name, *_get_numerics(), *[(x.shape, x.dtype, x.device) for x in inputs]]
    for recording in signature.recordings:
        if recording.guard.is_current():
            return signature.run_recording(owner, recording, call, inputs)
    signature.eager_call_count += 1
    is_pass = isinstance(owner, nn.Module) or len(signatures) > PASS_WARM_UP_CALLS
    warm_up_calls = PASS_WARM_UP_CALLS if is_pass else STEP_WARM_UP_CALLS
    is_due = signature.eager_call_count > warm_up_calls * 4**signature.attempt_count
    if signature.has_diverged or not is_due:
        return call(inputs)
    signature.eager_call_count, signature.attempt_count = 0, signature.attempt_count + 1
    with _prepare_graph():
        return signature.run_and_record(owner, call, inputs)


def get_recordings(owner: Any) -> list[Recording]:
    signatures = _caches.get(owner, {})
    return [recording for s in signatures.values() for recording in s.recordings]


def release_graphs(owner: Any) -> None:
    """Free the graphs of `owner`. Its counts of failed attempts remain."""
    for signature in _caches.get(owner, {}).values():
        signature.recordings.clear()
        signature.eager_call_count = 0


@dataclass
class _Signature:
    """The calls of one method with one set of input shapes. Each recording has its own state."""

    recordings: list[Recording] = field(default_factory=list)
    eager_call_count: int = 0
    attempt_count: int = 0
    """Attempts that replays have not repaid. Each makes the next wait four times as long."""
    has_diverged: bool = False
    """Whether a replay has differed from an eager call. Nothing is recorded after that."""

    def run_recording(
        self, owner: Any, recording: Recording, call: Call, inputs: Sequence[Tensor]
    ) -> Any:
        if recording.is_busy:
            return call(inputs)
        if recording.replay_count >= VERIFIED_CALLS:
            if recording.replay_count == AMORTIZED_REPLAYS:
                self.attempt_count = 0
            return recording.replay(call, inputs)
        with _prepare_graph():
            result, is_equal = recording.compare_with_eager(call, inputs)
        if not is_equal:
            self.recordings, self.has_diverged = [], True
            _report_obstacle(owner, "its replay differs from an eager call")
        return result

    def run_and_record(self, owner: Any, call: Call, inputs: Sequence[Tensor]) -> Any:
        """Audit one eager call and, if nothing in it is an obstacle, record and verify a graph."""
        from shiftbench.fast.audit import OperationAudit  # it needs private PyTorch modules

        device, audit = inputs[0].device, OperationAudit(inputs[0].device)
        try:
            guard = StateGuard(owner, device, _get_ignored_attributes(owner))
        except UnguardableStateError as error:
            _report_obstacle(owner, str(error))
            return call(inputs)
        random_state, originals = _read_random_state(device), [x.clone() for x in inputs]
        with audit:
            result = call(inputs)
        obstacle = audit.obstacle or _find_result_obstacle(result)
        if _read_random_state(device) != random_state:
            obstacle = "it draws random numbers"
        elif not guard.is_current():
            obstacle = obstacle or "it rebinds or changes Python state, not a tensor in place"
        elif not all(map(torch.equal, inputs, originals)):
            obstacle = obstacle or "it writes to its input"
        if obstacle:
            _report_obstacle(owner, obstacle)
            return result
        recorder, parameters = RECORDERS[device.type](device), _find_parameters(result)
        if audit.allocated_bytes > recorder.get_free_bytes():
            return result
        if parameters and not (
            audit.allocated_bytes <= LAUNCH_BOUND_BYTES * audit.operation_count
            # Verification runs extra backward passes, and a fallback repeats the forward pass.
            and not guard.has_user_code
            and all(map(torch.equal, audit.state, audit.initial_state))
        ):
            return result
        # cuDNN selects kernels per thread, and cannot benchmark them during a capture.
        append_gradients(result, parameters)
        del result
        recording = None
        try:
            recording = Recording(recorder, call, inputs, guard, audit.state, parameters)
        except Exception as error:
            _report_obstacle(owner, f"recording failed ({str(error).partition(chr(10))[0]})")
        copy_tensors(audit.state, audit.initial_state)
        if recording is None:
            return call(inputs)
        self.recordings = [recording, *self.recordings][:MAX_RECORDINGS_PER_SIGNATURE]
        return self.run_recording(owner, recording, call, inputs)


_caches: WeakKeyDictionary[Any, dict[Any, _Signature]] = WeakKeyDictionary()


@contextmanager
def _prepare_graph() -> Iterator[None]:
    """Run nested captured calls as written, and backward passes on this thread."""
    was_preparing, _status.is_preparing = _status.is_preparing, True
    _status.preparation_count += 1
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _status.is_preparing = was_preparing


def _to_device(value: Any, device: torch.device) -> Any:
    value = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
    return value.to(device) if isinstance(value, Tensor) else value


def _can_record(inputs: Sequence[Any]) -> bool:
    return (
        bool(inputs)
        and all(
            type(x) in PLAIN_TYPES and x.device.type in RECORDERS and not x.requires_grad
            for x in inputs
        )
        and not (_status.is_preparing or has_global_hooks() or torch.is_inference_mode_enabled())
        and not (inputs[0].is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _get_numerics() -> tuple[Any, ...]:
    """Return the global settings that select kernels."""
    cudnn = torch.backends.cudnn
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        cudnn.enabled,
        cudnn.deterministic,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.fp32_precision,
    )


def _get_ignored_attributes(owner: Any) -> tuple[str, ...]:
    return () if isinstance(owner, nn.Module) else ("_deployed", *owner.uncaptured_state)


def _read_random_state(device: torch.device) -> list[Any]:
    generators = [torch.get_rng_state()]
    if device.type == "cuda":
        generators.append(torch.cuda.get_rng_state(device))
    numpy_state = [np.asarray(part).tobytes() for part in np.random.get_state()]
    return [random.getstate(), numpy_state, [state.numpy().tobytes() for state in generators]]


def _find_result_obstacle(result: Any) -> str | None:
    outputs = result if type(result) is tuple else [result]
    is_supported = bool(outputs) and all(type(output) is Tensor for output in outputs)
    return None if is_supported else "it does not return a tensor or a tuple of tensors"


def _find_parameters(result: Any) -> list[Tensor]:
    """Return the leaves to which a backward pass from `result` would send gradients."""
    nodes = [output.grad_fn for output in get_tensors(result) if output.grad_fn]
    visited = set(nodes)
    for node in nodes:  # it grows
        earlier = dict.fromkeys(n for n, _ in node.next_functions if n and n not in visited)
        visited.update(earlier)
        nodes += earlier
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _report_obstacle(owner: Any, obstacle: str) -> None:
    if not isinstance(owner, nn.Module):  # a model is only tried in case its agent is not captured
        _notify_once(f"{type(owner).__name__} runs without a CUDA graph, because {obstacle}.")


_notify_once = cache(notify)
