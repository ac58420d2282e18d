"""Typed, immutable settings whose mistakes are reported in one line."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from shiftbench.errors import InputError, unknown_name


@dataclass(frozen=True)
class Search:
    """Where `tune` looks for a setting: `lr: Annotated[float, Search(1e-5, 1e-2, log=True)]`.

    Give `low` and `high`, both included, or `choices`. It does not limit what a user may set.
    """

    low: float | None = None
    high: float | None = None
    _: KW_ONLY
    log: bool = False
    choices: Sequence[str | float | bool | None] | None = None

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        if self.choices is not None:
            plain = all(isinstance(c, str | int | float | None) for c in self.choices)
            if bounds or self.log or isinstance(self.choices, str) or not plain:
                raise InputError(
                    'Give Search its choices alone, as text or numbers: choices=("adam", "sgd").'
                )
            object.__setattr__(self, "choices", tuple(self.choices))
            if len(set(self.choices)) < 2:
                raise InputError(f"Search needs two choices or more, not {self.choices}.")
        elif len(bounds) < 2 or not all(isinstance(bound, int | float) for bound in bounds):
            raise InputError("Search needs two numbers, as in Search(0, 1), or choices=(...).")
        elif not -math.inf < bounds[0] < bounds[1] < math.inf:
            raise InputError(f"Search needs finite bounds with low below high, not {bounds}.")
        elif self.log and bounds[0] <= 0:
            raise InputError(f"Search with log=True needs bounds above 0, not {bounds}.")


class Settings(BaseModel):
    """Base class for settings: declare annotated fields with defaults, as in a dataclass."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise unknown_name("setting", key, cls.model_fields)
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str) -> Self:
        """Validate `values`, or raise an `InputError` that starts with `where`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            path = ".".join(str(step) for step in first["loc"])
            raise InputError(": ".join(filter(None, [where, path, _explain(first)]))) from None


def _explain(error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    match error["type"]:
        case "value_error":
            return str(context["error"])
        case "missing":
            return "this setting is required."
        case "union_tag_not_found":
            return f"the setting {context['discriminator']} is required."
        case "union_tag_invalid":
            return str(unknown_name("kind", context["tag"], _quoted(context["expected_tags"])))
        case "literal_error" if choices := _quoted(context["expected"]):
            return str(unknown_name("value", str(error["input"]), choices))
        case _:
            return f"{error['msg']}, not {error['input']!r:.60}."


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)
