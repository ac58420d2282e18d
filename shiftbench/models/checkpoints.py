"""Trained weights: found beside a suite, among the shipped ones or in the cache, or trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from filelock import FileLock
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from shiftbench.code_state import CodeState
from shiftbench.compute import repeatable, seeded
from shiftbench.data import ImageSet
from shiftbench.errors import InputError, check_utf8
from shiftbench.files import file_stem, make_folder, replacing, shipped_boards
from shiftbench.fingerprint import fingerprint
from shiftbench.inputs import Inputs, are_unchanged, record_inputs
from shiftbench.models.assignments import TENSOR_PREFIX, Assignment, ModelOutline, apply_assignment
from shiftbench.models.weights import one_line
from shiftbench.progress import notify
from shiftbench.resume import resuming
from shiftbench.settings import Settings

FORMAT = 2
"""Format 2 adds `assignments`. A checkpoint without any is written as format 1."""
HALF_PRECISION_TOLERANCE = 1e-3
"""The largest rounding error accepted in a tensor, relative to its largest magnitude."""
HEADER_KEY = "shiftbench"


class Header(BaseModel):
    """How a checkpoint was made. It is stored in the file."""

    format: int
    name: str
    settings: str
    """As JSON."""
    parent: str | None
    data: str
    code: str | None
    seed: int
    untrained: list[str]
    """Tensors that training left as they were built. They are not stored."""
    assignments: list[Assignment] = []
    state: str | None = None
    """For users' code, a fingerprint of the values that it held before training."""
    inputs: Inputs = {}
    """The files and environment variables that users' code read during training."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that may not exist yet: what identifies it and how to make it."""

    name: str
    settings: Settings
    seed: int
    build: Callable[[], nn.Module]
    train: Callable[[nn.Module, ImageSet], None]
    source: ImageSet | None
    parent: str | None = None
    """The fingerprint of the model that it starts from."""
    code: str | None = None
    users_code: bool = False
    state: str | None = None
    """Of a user's recipe. For a user's architecture, it is taken from the built model."""
    is_exact: bool = False
    """Store all that training leaves on the model, in its own precision."""

    @property
    def runs_user_code(self) -> bool:
        return self.users_code and self.code is not None

    def find(self, cache: Path, folders: Sequence[Path] = ()) -> Path | None:
        for path, header in self.list_versions(cache, folders):
            if self._has_same_inputs(header, is_cached=path.parent == cache):
                return path
        return None

    def list_versions(self, cache: Path, folders: Sequence[Path]) -> Iterator[tuple[Path, Header]]:
        """Yield the files that this code has trained, whatever its state and inputs were."""
        shipped = [board / "checkpoints" for board in shipped_boards().values()]
        for folder in [*folders, *shipped, cache]:
            for path, header in self._stored(folder, skip_damaged=folder == cache):
                # A stored file outlives an upgrade of shiftbench, but not an edit by its owner.
                if header.code == self.code or not (self.users_code or folder == cache):
                    yield path, header

    def find_or_train(
        self, cache: Path, device: torch.device, folders: Sequence[Path] = ()
    ) -> Path:
        if path := self.find(cache, folders):
            return path
        with FileLock(self._path(make_folder(cache)).with_suffix(".lock")):
            return self.find(cache) or self.train_into(cache, device, self.runs_user_code)

    @torch.inference_mode(False)
    def train_into(
        self, folder: Path, device: torch.device, keep_other_versions: bool = False
    ) -> Path:
        """Use `keep_other_versions` in a directory whose files other runs may be reading."""
        source = self._need_source()
        attempt = fingerprint(self._path(folder).name, self.code, self._state, str(device))
        notify(f"Training the checkpoint {self.name} on {len(source):,} source images ({device}).")
        packages = [type(self.settings).__module__.partition(".")[0]] if self.is_exact else []
        with record_inputs(packages) if self.runs_user_code else nullcontext() as recording:
            model = self._built().to(device)
            built = {key: tensor.clone() for key, tensor in _get_tensors(model).items()}
            outline = ModelOutline(model) if self.is_exact else None
            progress = folder / f".unfinished-{attempt}"
            with resuming(progress), repeatable(self.seed, device), torch.enable_grad():
                self.train(model, source)
        assignments, assigned = outline.collect_assignments(model) if outline else ([], {})
        trained, assigned_paths = _get_tensors(model), {item.path for item in assignments}
        tensors = {
            key: (tensor if self.is_exact else _compress(tensor)).cpu().contiguous().clone()
            for key, tensor in trained.items()
            if key not in assigned_paths and not _are_equal(tensor, built.get(key))
        }
        parameters = dict(model.named_parameters())
        for key, tensor in tensors.items():
            may_be_infinite = self.is_exact and key not in parameters
            # A weight whose square overflows makes any variance downstream infinite.
            magnitudes = tensor.float().square() if key in parameters else tensor
            if tensor.isnan().any() or (magnitudes.isinf().any() and not may_be_infinite):
                raise InputError(
                    f"Training {self.name} diverged in {key}. Lower its learning rate."
                )
        header = Header(
            format=FORMAT if assignments else 1,
            name=self.name,
            settings=self.settings.model_dump_json(),
            parent=self.parent,
            data=source.fingerprint,
            code=self.code,
            seed=self.seed,
            untrained=sorted(trained.keys() - tensors.keys()),
            assignments=assignments,
            state=self._state,
            inputs=recording.inputs if recording else {},
        )
        path = self._choose_path(folder, header, keep_other_versions)
        with replacing(path) as scratch:
            metadata = {HEADER_KEY: header.model_dump_json(exclude_defaults=True)}
            save_file(tensors | assigned, scratch, metadata=metadata)
            scratch.chmod(0o644)
        return path

    def load(self, path: Path) -> nn.Module:
        """The trained model, in eval mode."""
        model, header, stored = self._built(), read_header(path), load_file(path)
        untrained = set(header.untrained)
        try:
            for assignment in header.assignments:
                apply_assignment(model, assignment, stored)
            kept = {
                key: value
                for key, value in model.state_dict().items()
                if key in untrained or not isinstance(value, torch.Tensor)
            }
            trained = {key: stored[key] for key in stored if not key.startswith(TENSOR_PREFIX)}
            model.load_state_dict(kept | trained)
        except (RuntimeError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} does not fit its model. Retrain it. {one_line(error)}"
            ) from None
        model.eval()
        return model

    def _choose_path(self, folder: Path, header: Header, keep_other_versions: bool) -> Path:
        """Prefer the name of a file that would otherwise shadow the new one."""
        stored, default = dict(self._stored(folder, skip_damaged=True)), self._path(folder)
        for path, other in stored.items():
            if other.code == self.code and self._has_same_inputs(other, is_cached=False):
                return path
        if not keep_other_versions:
            return next(iter(stored), default)
        version = fingerprint(header.code, header.state, header.inputs)[:10]
        return default.with_stem(f"{default.stem}-{version}")

    @cached_property
    def _state(self) -> str | None:
        if self.is_exact or not self.runs_user_code:
            return self.state
        return CodeState([self._built()], weights=False).fingerprint

    def _has_same_inputs(self, header: Header, is_cached: bool) -> bool:
        if header.state is None:  # shipped code, or a file from before states were recorded
            return not (is_cached and self.state)
        return header.state == self._state and are_unchanged(header.inputs)

    def _stored(self, folder: Path, skip_damaged: bool) -> Iterator[tuple[Path, Header]]:
        for path in sorted(folder.glob(f"{file_stem(self.name)}-*.safetensors")):
            try:
                header = read_header(path)
            except InputError:
                if skip_damaged:
                    continue
                raise
            if self._matches(header):
                yield path, header

    def _built(self) -> nn.Module:
        with seeded(self.seed):
            return self.build()

    def _need_source(self) -> ImageSet:
        if self.source is None:
            raise InputError(
                f"This agent needs the trained checkpoint {self.name}, and there is none for this "
                "model and these settings. Pass source=, a dataset of (image, label) pairs, "
                "to train it."
            )
        return self.source

    def _path(self, folder: Path) -> Path:
        identity = self.settings.model_dump_json(), self.parent, self._need_source().fingerprint
        return folder / f"{file_stem(self.name)}-{fingerprint(identity)[:10]}.safetensors"

    def _matches(self, header: Header) -> bool:
        if (header.name, header.parent) != (self.name, self.parent):
            return False
        if self.source is not None and header.data != self.source.fingerprint:
            return False
        try:
            # Read through today's class, so that a setting added since takes its default.
            stored = self.settings.model_validate_json(header.settings)
        except ValidationError:
            return False
        return stored.model_dump() == self.settings.model_dump()


def _get_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}


def _are_equal(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and torch.equal(tensor, other.to(tensor.device))


def _compress(tensor: torch.Tensor) -> torch.Tensor:
    """Return a matrix in half precision, which halves the file, if its values are in range."""
    if tensor.ndim < 2 or not tensor.is_floating_point():
        return tensor
    error = (tensor.half().to(tensor.dtype) - tensor).abs().max()
    return tensor.half() if error <= HALF_PRECISION_TOLERANCE * tensor.abs().max() else tensor


def read_header(path: Path) -> Header:
    check_utf8(str(path), "path")
    try:
        with safe_open(path, framework="pt") as file:
            header = Header.model_validate_json((file.metadata() or {}).get(HEADER_KEY, ""))
    except (SafetensorError, ValidationError):
        raise InputError(f"{path} is damaged, or is not a shiftbench checkpoint.") from None
    if header.format > FORMAT:
        raise InputError(f"{path} was written by a newer shiftbench. Upgrade to read it.")
    return header
