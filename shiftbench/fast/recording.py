"""One recorded call: its static tensors, its replay, and its comparison with eager execution."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from shiftbench.fast.conditions import is_batched
from shiftbench.fast.cuda_graphs import Recorder
from shiftbench.fast.state_guard import StateGuard

Call = Callable[[Sequence[Tensor]], Any]
"""Maps input tensors to a tensor or a tuple of tensors."""

OUTPUT_TOLERANCE = 1e-3
UPDATE_TOLERANCE = 1e-2
"""Of a tensor's norm, and of the norm of its update. Nondeterministic kernels need them."""


def get_tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def append_gradients(result: Any, parameters: list[Tensor]) -> list[Tensor]:
    """Return the tensors of `result`, and the flat gradient of half their squared norm, if any."""
    tensors = get_tensors(result)
    if outputs := [tensor for tensor in tensors if tensor.requires_grad]:
        directions = [output.detach() for output in outputs]
        gradients = torch.autograd.grad(outputs, parameters, directions, retain_graph=True)
        tensors.append(torch.cat([gradient.flatten() for gradient in gradients]))
    return [tensor.detach() for tensor in tensors]


class Recording:
    """A graph of `call`. If `parameters` is not empty, a second graph computes their gradients.

    Args:
        state: The existing memory that `call` reads or writes.
    """

    def __init__(
        self,
        recorder: Recorder,
        call: Call,
        inputs: Sequence[Tensor],
        guard: StateGuard,
        state: list[Tensor],
        parameters: list[Tensor],
    ) -> None:
        self.guard, self._state, self._parameters = guard, state, parameters
        self._inputs = [tensor.clone() for tensor in inputs]
        self._pending_backward: StorageWeakRef | None = None
        self.replay_count = 0
        with _prepare_for_capture(guard, parameters) as aliases:
            self._replay_forward, result = recorder.record(lambda: call(self._inputs))
        outputs, self._returns_tuple = get_tensors(result), not isinstance(result, Tensor)
        self._outputs = [output.detach() for output in outputs]
        self._is_differentiable = [output.requires_grad for output in outputs]
        if parameters:
            self._record_backward(recorder, [o for o in outputs if o.requires_grad], aliases)

    def _record_backward(
        self, recorder: Recorder, outputs: list[Tensor], aliases: list[Tensor]
    ) -> None:
        def compute_flat_gradient() -> Tensor:
            # The retained graph keeps the activations intact, so this may replay more than once.
            gradients = torch.autograd.grad(
                outputs, aliases, self._output_gradients, retain_graph=True
            )
            return torch.cat([gradient.flatten() for gradient in gradients])

        self._output_gradients = [torch.zeros_like(output) for output in outputs]
        self._sizes = [parameter.numel() for parameter in aliases]
        self._replay_backward, self._flat_gradient = recorder.record(compute_flat_gradient)

    @property
    def is_busy(self) -> bool:
        """Whether a backward pass may still need the activations of the latest replay."""
        return self._pending_backward is not None and not self._pending_backward.expired()

    def replay(self, call: Call, inputs: Sequence[Tensor]) -> Any:
        """Return what `call(inputs)` would, in new tensors."""
        if self._parameters:
            outputs = _DifferentiableReplay.apply(self, call, inputs, *self._parameters)
        else:
            outputs = self._compute_outputs(inputs)
        return outputs if self._returns_tuple else outputs[0]

    def compare_with_eager(self, call: Call, inputs: Sequence[Tensor]) -> tuple[Any, bool]:
        """Return the eager result, and whether a replay from the same state agrees with it.

        The state is left as the eager call leaves it.
        """
        initial_state = [tensor.clone() for tensor in self._state]
        replayed = append_gradients(self.replay(call, inputs), self._parameters)
        replayed_state = [tensor.clone() for tensor in self._state]
        copy_tensors(self._state, initial_state)
        expected = append_gradients(result := call(inputs), self._parameters)
        states = zip(replayed_state, self._state, initial_state, strict=True)
        return result, (
            all(map(_is_close, replayed, expected))
            and all(_is_close(*tensors) for tensors in states)
            and self.guard.is_current()
        )

    def _compute_outputs(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        copy_tensors(self._inputs, inputs)
        self._replay_forward()
        self.replay_count += 1
        return tuple(output.clone() for output in self._outputs)

    def _compute_gradients(self, output_gradients: list[Tensor]) -> list[Tensor]:
        copy_tensors(self._output_gradients, output_gradients)
        self._replay_backward()
        parts = self._flat_gradient.clone().split(self._sizes)
        return [
            part if parameter.ndim == 1 else part.view_as(parameter)
            for part, parameter in zip(parts, self._parameters, strict=True)
        ]


class _DifferentiableReplay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recording: Recording, call: Call, inputs: Sequence[Tensor], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, copies = recording._compute_outputs(inputs), [x.clone() for x in inputs]
        # Autograd frees these copies when no backward pass can need them any more.
        recording._pending_backward = StorageWeakRef(copies[0].untyped_storage())
        ctx.save_for_backward(*copies, *parameters)
        flags = zip(outputs, recording._is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, flag in flags if not flag))
        ctx.recording, ctx.call, ctx.replay_count = recording, call, recording.replay_count
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        recording: Recording = ctx.recording
        inputs, parameters = ctx.saved_tensors[: len(recording._inputs)], recording._parameters
        flags = zip(gradients, recording._is_differentiable, strict=True)
        given, create_graph = [g for g, flag in flags if flag], torch.is_grad_enabled()
        is_overwritten = ctx.replay_count != recording.replay_count
        if not (create_graph or is_overwritten or is_batched(given[0])):
            return None, None, None, *recording._compute_gradients(given)
        if not recording.guard.is_current():
            raise RuntimeError(
                "The model changed between its forward and backward passes, so the forward pass "
                "cannot be repeated. Set accelerated = False on the agent."
            )
        with torch.enable_grad():
            outputs = [output for output in get_tensors(ctx.call(inputs)) if output.requires_grad]
        exact = torch.autograd.grad(outputs, parameters, given, create_graph=create_graph)
        return None, None, None, *exact


@contextmanager
def _prepare_for_capture(guard: StateGuard, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Put aliases in the place of `parameters`, and mark fused optimizers as capturable.

    A pending backward pass ties a parameter to the stream of its forward pass, which a capture
    may not wait for. A fused optimizer keeps its counters on the device whatever its flag says.
    """
    aliases = {id(parameter): nn.Parameter(parameter.detach()) for parameter in parameters}
    changes: list[tuple[dict[str, Any], str, Any]] = []
    for instance in guard.instances:
        if isinstance(instance, nn.Module):
            slots = instance._parameters
            changes += [(slots, n, aliases[id(p)]) for n, p in slots.items() if id(p) in aliases]
        elif isinstance(instance, torch.optim.Optimizer):
            groups = (g for g in instance.param_groups if g.get("fused") and "capturable" in g)
            changes += [(group, "capturable", True) for group in groups]
    originals = [(mapping, key, mapping[key]) for mapping, key, _ in changes]
    gradients = [(t, t.grad) for t in guard.tensors if t.requires_grad and t.is_leaf]
    try:
        for mapping, key, value in changes:
            mapping[key] = value
        yield list(aliases.values())
    finally:
        for mapping, key, value in originals:
            mapping[key] = value
        for tensor, gradient in gradients:  # a failed capture may stop before `zero_grad`
            tensor.grad = gradient


def _is_close(found: Tensor, expected: Tensor, initial: Tensor | None = None) -> bool:
    if torch.equal(found, expected):
        return True
    if not expected.is_floating_point():
        return False
    found, expected = (tensor.double().nan_to_num(0, 0, 0) for tensor in (found, expected))
    if initial is None:
        limit = OUTPUT_TOLERANCE * expected.norm()
    else:
        update = expected - initial.double().nan_to_num(0, 0, 0)
        limit = UPDATE_TOLERANCE * update.norm() + 1e-6 * expected.norm()
    return bool((found - expected).norm() <= limit)
