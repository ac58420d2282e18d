"""Finding a model's state dict in a tree of tensors, under any wrapper key or prefix."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shiftbench.errors import InputError
from shiftbench.models.weights import TensorTree

WRAPPER_NAME = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
"""What DataParallel, torch.compile and similar wrappers insert into a key, at any depth."""
PREFERRED_KEYS = ("state_dict", "model_state_dict", "model")
"""Top-level keys that hold the model itself, beside a moving average or a teacher."""
OPTIONAL_KEY = re.compile(r"mu|sigma|normalize\.(mean|std)|(.*\.)?num_batches_tracked")
"""Input normalization is part of the architecture, and older files lack the counter."""
TRAINING_STATE_KEY = re.compile(
    r"(\w+_)?(loss|criterion|metrics?|acc|accuracy|prec|epoch|step|averaged)\d*(_\w+)?(\..*)?"
)
"""Tensors that training loops store among the weights. Any other extra tensor is an error."""


@dataclass(frozen=True)
class _Match:
    """The tensors of one state dict that are under one prefix, by the model's keys."""

    path: tuple[str, ...]
    prefix: str
    tensors: dict[str, Tensor]
    faults: dict[str, list[str]]
    other_keys: list[str]
    """The state dict's keys outside `prefix`."""

    @property
    def name(self) -> str:
        return ".".join([*self.path, f"{self.prefix}*"])

    @property
    def fault_count(self) -> int:
        return sum(map(len, self.faults.values()))


def load_weights(
    model: nn.Module, tree: TensorTree, origin: str, skip: Collection[str] = ()
) -> None:
    """Load the one state dict in `tree` that fits `model`, except the model's keys in `skip`.

    Raises:
        InputError: If none fits, or if several with different values do. It names `origin`.
    """
    state = model.state_dict()
    matcher = _Matcher(state, skip)
    matches = [
        matcher.match_prefix(path, tensors, prefix)
        for path, tensors in _find_state_dicts(tree, (), matcher.child_names)
        for prefix in matcher.find_prefixes(tensors)
    ]
    match = _select_match(matches, origin)
    faults = match.faults | {
        "unexpected": match.faults["unexpected"] + match.other_keys,
        "that hold NaN": [key for key, tensor in match.tensors.items() if tensor.isnan().any()],
    }
    if any(faults.values()):
        raise InputError(f"{origin} does not fit the architecture. {_format_faults(faults)}")
    state.update(match.tensors)
    model.load_state_dict(state)


class _Matcher:
    def __init__(self, state: Mapping[str, Tensor], skip: Collection[str]) -> None:
        self._state, self._skip = state, skip
        required = [key for key in state if not OPTIONAL_KEY.fullmatch(key)]
        self._required = [key for key in required if key not in skip]
        self.child_names = {_normalize_key(key).partition(".")[0] for key in required}
        # The model may itself be a wrapper around the network that was saved.
        names = [_normalize_key(key) for key in required] or [""]
        shared = [p for p in _list_prefixes(names[0]) if all(n.startswith(p) for n in names)]
        self._model_keys = {
            _normalize_key(key).removeprefix(prefix): key
            for prefix in reversed(shared)
            for key in state
        }

    def find_prefixes(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Return the prefixes under which the most keys are the model's, shortest first."""
        counts = Counter(
            prefix
            for key in tensors
            for prefix in _list_prefixes(key)
            if self._find_model_key(key.removeprefix(prefix)) in self._required
        )
        max_count = max(counts.values(), default=0)
        minimum = min(max_count, len(self._required))
        return sorted((p for p in counts if counts[p] >= minimum), key=len) or [""]

    def match_prefix(
        self, path: tuple[str, ...], tensors: Mapping[str, Tensor], prefix: str
    ) -> _Match:
        matched: dict[str, Tensor] = {}
        unexpected: list[str] = []
        other_keys: list[str] = []
        for key, tensor in tensors.items():
            name, is_under_prefix = key.removeprefix(prefix), key.startswith(prefix)
            model_key = self._find_model_key(name) if is_under_prefix else None
            if model_key is not None and model_key not in matched:
                matched[model_key] = tensor
            elif not (TRAINING_STATE_KEY.fullmatch(name) or name.endswith("num_batches_tracked")):
                (unexpected if is_under_prefix else other_keys).append(key)
        matched = {key: tensor for key, tensor in matched.items() if key not in self._skip}
        faults = {
            "missing": [key for key in self._required if key not in matched],
            "unexpected": unexpected,
            "of the wrong shape": [
                f"{key} is {list(tensor.shape)}, not {list(self._state[key].shape)}"
                for key, tensor in matched.items()
                if tensor.shape != self._state[key].shape
            ],
        }
        return _Match(path, prefix, matched, faults, other_keys)

    def _find_model_key(self, key: str) -> str | None:
        # An exact key takes precedence, in case the model has both `fc` and `model.fc`.
        return key if key in self._state else self._model_keys.get(_normalize_key(key))


def _find_state_dicts(
    tree: TensorTree, path: tuple[str, ...], child_names: Collection[str]
) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor]]]:
    """Yield each mapping of tensors, and the union of those saved one per child module."""
    subtrees = {key: value for key, value in tree.items() if not isinstance(value, Tensor)}
    yield path, _get_tensors(tree)
    if children := [key for key in subtrees if key in child_names]:
        yield path, {f"{c}.{k}": t for c in children for k, t in _get_tensors(subtrees[c]).items()}
    for key, subtree in subtrees.items():
        yield from _find_state_dicts(subtree, (*path, key), child_names)


def _get_tensors(tree: TensorTree) -> dict[str, Tensor]:
    return {key: value for key, value in tree.items() if isinstance(value, Tensor)}


def _select_match(matches: list[_Match], origin: str) -> _Match:
    """Return the match that fits, or else the closest one."""
    # A moving average or a teacher must not stand in for a model that does not fit.
    for key in PREFERRED_KEYS:
        if preferred := [match for match in matches if match.path == (key,) and match.tensors]:
            if not all(match.faults["missing"] for match in preferred):
                matches = preferred
            break
    first, *others = sorted(matches, key=lambda m: (m.fault_count, len(m.other_keys)))
    for other in others:
        if not other.fault_count and not _have_equal_tensors(first, other):
            raise InputError(
                f"{origin} is ambiguous: both {first.name} and {other.name} fit the architecture, "
                "with different values. Save the one to evaluate in a file of its own."
            )
    return first


def _have_equal_tensors(first: _Match, second: _Match) -> bool:
    keys = first.tensors.keys() & second.tensors.keys()
    return all(torch.equal(first.tensors[key], second.tensors[key]) for key in keys)


def _normalize_key(key: str) -> str:
    """Remove wrappers' names, and give both forms of `weight_norm` the same keys."""
    key = re.sub(r"^(model\.)+", "", WRAPPER_NAME.sub("", key))
    return re.sub(r"parametrizations\.(\w+)\.original([01])$", _format_weight_norm_key, key)


def _format_weight_norm_key(match: re.Match[str]) -> str:
    return f"{match[1]}_{'gv'[int(match[2])]}"


def _list_prefixes(key: str) -> list[str]:
    """Return "", "a." and "a.b." for "a.b.c"."""
    return ["", *(key[: dot.end()] for dot in re.finditer(r"\.", key))]


def _format_faults(faults: Mapping[str, list[str]]) -> str:
    sentences = []
    for fault, keys in faults.items():
        if keys:
            more = f" and {len(keys) - 2} more" if len(keys) > 2 else ""
            sentences.append(f"Tensors {fault}: {'; '.join(keys[:2])}{more}.")
    return " ".join(sentences)
