"""Watching the operations of one eager call, to decide whether a graph can repeat it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
COPIES = (aten._to_copy, aten.copy_)
CHECKED_ON_HOST = (aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OperationAudit(TorchDispatchMode):
    """Finds what a replay would skip, and the existing memory that the call uses.

    Attributes:
        obstacle: The first reason why a replay would differ from the call, if any.
        host_read_count: The number of operations for which the host waits for the device.
        state: Each storage that existed before the call, as a flat tensor.
        initial_state: A copy of each, from before its first use.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type
        self._known_addresses = {0}
        self.obstacle: str | None = None
        self.host_read_count = self.operation_count = self.allocated_bytes = 0
        self.state: list[Tensor] = []
        self.initial_state: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        arguments = tree_leaves((args, kwargs))
        inputs = _select_tensors(arguments)
        if any(isinstance(argument, torch.Generator) for argument in arguments):
            self._report("it draws random numbers")
        if operation.overloadpacket is not aten.lift_fresh:
            for tensor in filter(self._register, inputs):
                self._save_state(tensor)
        result = operation(*args, **(kwargs or {}))
        outputs = _select_tensors(tree_leaves(result))
        if self._reads_on_host(operation, args, outputs):
            self.host_read_count += 1
            self._report(f"it reads a tensor's value on the host ({operation.overloadpacket})")
        elif any(tensor.numel() > 1 and self._is_on_host(tensor) for tensor in outputs + inputs):
            self._report(f"it computes on the host ({operation.overloadpacket})")
        if not operation.is_view:
            self.operation_count += 1
            if not operation._schema.is_mutable:
                self.allocated_bytes += sum(tensor.nbytes for tensor in outputs)
        self._known_addresses.update(tensor.untyped_storage().data_ptr() for tensor in outputs)
        return result

    def _register(self, tensor: Tensor) -> bool:
        """Note the storage of `tensor`, and return whether it was unknown."""
        count = len(self._known_addresses)
        self._known_addresses.add(tensor.untyped_storage().data_ptr())
        return len(self._known_addresses) > count

    def _save_state(self, tensor: Tensor) -> None:
        if self._is_on_host(tensor):
            self._report("it uses a tensor that is kept on the host")
        # It has its own version counter, so restoring it does not disturb a pending backward pass.
        flat = tensor.new_empty(0).set_(tensor.untyped_storage())
        self.state.append(flat)
        self.initial_state.append(flat.clone())

    def _reads_on_host(self, operation: Any, args: Any, outputs: list[Tensor]) -> bool:
        packet = operation.overloadpacket
        if packet in COPIES:
            source = args[1] if packet is aten.copy_ else args[0]
            is_device_source = isinstance(source, Tensor) and not self._is_on_host(source)
            return is_device_source and self._is_on_host(outputs[0])
        if packet in INDEXING:
            return any(index.dtype is torch.bool for index in _select_tensors(args[1]))
        tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
        return packet in CHECKED_ON_HOST or any(tag in operation.tags for tag in tags)

    def _is_on_host(self, tensor: Tensor) -> bool:
        return tensor.device.type != self._device_type

    def _report(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle


def _select_tensors(values: Any) -> list[Tensor]:
    return [
        value for value in values if isinstance(value, Tensor) and value.layout == torch.strided
    ]
