"""Speed-aware streams, which do not wait for a slow agent (Alfarra et al., 2024)."""

import math
from typing import Any, Literal

from pydantic import Field, field_validator

from shiftbench.errors import InputError
from shiftbench.settings import Settings


class Speed(Settings):
    rate: float = Field(default=1, ge=0, le=1)
    """The stream's speed, as a share of the source model's."""
    cost: Literal["measured"] | float | dict[str, float] = "measured"
    """The time of a step, in forward passes: measured, or declared for all agents or by name."""
    missed: Literal["predict", "random"] = "predict"
    """How the batches that pass meanwhile are answered."""

    @field_validator("cost", mode="before")
    @classmethod
    def _check_cost(cls, cost: Any) -> Any:
        declared = cost.values() if isinstance(cost, dict) else [cost]
        if cost != "measured" and not all(
            type(value) in (int, float) and 0 < value < math.inf for value in declared
        ):
            raise InputError(
                f'Give "measured", a positive number, or a table of them by agent, not {cost!r}.'
            )
        return cost

    def batches_missed(self, cost: float) -> int:
        # Rounded, so that 0.14 × 50 is 7 and not a little more.
        return max(0, math.ceil(round(self.rate * cost, 9)) - 1)
