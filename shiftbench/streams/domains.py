"""A stream's domains: images from one domain of the dataset, perhaps corrupted."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from shiftbench.corruptions import NAMES
from shiftbench.errors import InputError, unknown_name

MAX_SEVERITY = 5


@dataclass(frozen=True)
class Domain:
    name: str
    base: str
    """The dataset's domain that supplies the images."""
    corruption: str | None = None
    severity: float = 0.0
    second_corruption: str | None = None
    """Applied after the first."""


def parse_domain(text: str, bases: Sequence[str], default_base: str, severity: float) -> Domain:
    """Read `uci`, `fog`, `uci+fog` or `fog@3`. A dataset's own domain names come first."""
    if text in bases:
        return Domain(text, text)
    name = text
    if match := re.fullmatch(r"(.*)@(\d+(?:\.\d*)?)", text):
        name, severity = match[1], float(match[2])
    base, _, corruption = name.rpartition("+")
    if base and base not in bases:
        raise unknown_name("domain", base, bases)
    if corruption not in NAMES:
        if corruption in bases:
            raise InputError(f"In {text!r}, {corruption!r} is a domain, not a corruption.")
        raise unknown_name("domain or corruption", corruption, [*bases, *NAMES])
    if severity > MAX_SEVERITY:
        raise InputError(f"The severity in {text!r} is above {MAX_SEVERITY}.")
    return Domain(text, base or default_base, corruption, severity)


def official_domain(domain: Domain, bases: Sequence[str]) -> Domain:
    """The dataset's own images of a corruption, such as `fog-5`, in place of generated ones."""
    if domain.corruption is None:
        return domain
    if "+" in domain.name:
        raise InputError(f"official = true conflicts with {domain.name!r}: name only a corruption.")
    base = f"{domain.corruption}-{domain.severity:g}"
    if base not in bases:
        raise InputError(f"The dataset has no official images of {domain.name!r} named {base!r}.")
    return Domain(base, base, None, domain.severity)


def paired_domain(first: Domain, second: Domain) -> Domain:
    if first.base != second.base or first.corruption == second.corruption:
        raise InputError(
            f"A drift schedule needs different corruptions of one domain, not {first.name!r} "
            f"and {second.name!r}."
        )
    name = f"{first.name}>{second.corruption}"
    return Domain(name, first.base, first.corruption, MAX_SEVERITY, second.corruption)
