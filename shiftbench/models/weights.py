"""Reading a weights file as a tree of named tensors, without running any code in it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from shiftbench.errors import InputError, unknown_name
from shiftbench.models.torch_format import PickledObject, TorchFile, read_torch_file

type TensorTree = Mapping[str, Tensor | TensorTree]


def one_line(error: BaseException) -> str:
    return f"{' '.join(str(error).split()) or type(error).__name__:.300}"


def read_weights(path: Path) -> TensorTree:
    """Return the tensors of a safetensors or PyTorch file, nested as they were saved.

    Raises:
        InputError: If the file is missing, unreadable or damaged, or holds no state dict.
    """
    if not path.is_file():
        raise unknown_name("weights file", str(path), map(str, path.parent.glob("*.*")))
    object_names: list[str] = []
    try:
        if _is_safetensors(path):
            tree: TensorTree = load_file(path)
        else:
            file = read_torch_file(path)
            tree = _collect_tensors(file, file.content, set(), object_names)
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    # A damaged pickle can fail with almost any exception.
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or is neither safetensors nor a PyTorch state dict: "
            f"{one_line(error)}"
        ) from None
    if not tree and object_names:
        raise InputError(
            f"{path} holds pickled code ({object_names[0]}), which is never run, and no state "
            "dict. Save model.state_dict(), or use safetensors."
        )
    if not tree:
        raise InputError(f"{path} must hold named tensors, but has none.")
    return tree


def _is_safetensors(path: Path) -> bool:
    """Check for the JSON header that follows the format's 8-byte header length."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _collect_tensors(
    file: TorchFile, node: Any, visited: set[int], object_names: list[str]
) -> TensorTree:
    """Return the tensors under `node`, and append other objects' classes to `object_names`."""
    if id(node) in visited:
        return {}
    visited.add(id(node))
    if isinstance(node, PickledObject):
        object_names.append(node.qualified_name)
    tree: dict[str, Tensor | TensorTree] = {}
    for key, value in _get_children(node).items():
        if (tensor := file.build_tensor(value)) is not None:
            tree[str(key)] = tensor
        elif subtree := _collect_tensors(file, value, visited, object_names):
            tree[str(key)] = subtree
    return tree


def _get_children(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, dict):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if not isinstance(node, PickledObject):
        return {}
    attributes = node.state if isinstance(node.state, dict) else {}
    # The tensors of a pickled nn.Module belong to its own class, which is never loaded.
    return {} if "_modules" in attributes else attributes | node.items
