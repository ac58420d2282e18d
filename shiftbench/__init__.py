"""Gymnasium benchmarks for image models that adapt while their input drifts."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shiftbench.environment_ids import register_environments

if TYPE_CHECKING:
    from shiftbench.agents.agent import Agent, Frozen, NormAgent, Observation, Recipe
    from shiftbench.agents.check import check_agent
    from shiftbench.agents.factory import make_agent
    from shiftbench.agents.norms import BatchNorm, affine_of, per_channel, replace_batch_norms
    from shiftbench.agents.prototypes import prototype_logits
    from shiftbench.agents.registry import register
    from shiftbench.api import run
    from shiftbench.boards import publish
    from shiftbench.compute import seeded
    from shiftbench.corruptions import corrupt
    from shiftbench.data import Dataset, ImageSet
    from shiftbench.errors import ActionError, InputError, NotApplicable
    from shiftbench.fast.accelerate import accelerate
    from shiftbench.fast.batch_norm import batch_normalize
    from shiftbench.fast.capture import captured, is_possibly_true
    from shiftbench.fast.per_image import per_image_moments, scale_and_shift
    from shiftbench.fast.tail import NO_TAIL, Tail
    from shiftbench.harness.training import train
    from shiftbench.models.anatomy import (
        as_input,
        classifier_name,
        classifier_of,
        device_of,
        features_and_logits,
    )
    from shiftbench.models.augmentation import Augmentation
    from shiftbench.models.copying import copy_model
    from shiftbench.models.estimation_shift import estimation_shift, input_moments
    from shiftbench.models.training import Training, rate_decay, source_optimizer, train_classifier
    from shiftbench.papers.reproduction import reproduce
    from shiftbench.preview import Preview
    from shiftbench.progress import track
    from shiftbench.report.results import Results, load_results
    from shiftbench.resume import resumable
    from shiftbench.scaffold import init_agent, init_suite
    from shiftbench.settings import Search, Settings
    from shiftbench.suites import load_benchmark
    from shiftbench.tuning import Tuned, tune
    from shiftbench.verdict import Verification
    from shiftbench.verification import verify

__version__ = "0.1.0"

# Imported on first use: PyTorch takes seconds to load, and `shiftbench --help` should not.
_EXPORTS = {
    "agents.agent": ["Agent", "Frozen", "NormAgent", "Observation", "Recipe"],
    "agents.check": ["check_agent"],
    "agents.factory": ["make_agent"],
    "agents.norms": ["BatchNorm", "affine_of", "per_channel", "replace_batch_norms"],
    "agents.prototypes": ["prototype_logits"],
    "agents.registry": ["register"],
    "api": ["run"],
    "boards": ["publish"],
    "compute": ["seeded"],
    "corruptions": ["corrupt"],
    "data": ["Dataset", "ImageSet"],
    "errors": ["ActionError", "InputError", "NotApplicable"],
    "fast.accelerate": ["accelerate"],
    "fast.batch_norm": ["batch_normalize"],
    "fast.capture": ["captured", "is_possibly_true"],
    "fast.per_image": ["per_image_moments", "scale_and_shift"],
    "fast.tail": ["NO_TAIL", "Tail"],
    "harness.training": ["train"],
    "models.anatomy": [
        "as_input",
        "classifier_name",
        "classifier_of",
        "device_of",
        "features_and_logits",
    ],
    "models.augmentation": ["Augmentation"],
    "models.copying": ["copy_model"],
    "models.estimation_shift": ["estimation_shift", "input_moments"],
    "models.training": ["Training", "rate_decay", "source_optimizer", "train_classifier"],
    "papers.reproduction": ["reproduce"],
    "preview": ["Preview"],
    "progress": ["track"],
    "report.results": ["Results", "load_results"],
    "resume": ["resumable"],
    "scaffold": ["init_agent", "init_suite"],
    "settings": ["Search", "Settings"],
    "suites": ["load_benchmark"],
    "tuning": ["Tuned", "tune"],
    "verdict": ["Verification"],
    "verification": ["verify"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'shiftbench' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"shiftbench.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_OF})


# In a checkout, `baselines` and `leaderboards` lie beside this package, not inside it.
_HERE = Path(__file__).parent
if not (_HERE / "baselines").is_dir():
    __path__.append(str(_HERE.parent))

register_environments()
