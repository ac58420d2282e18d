"""The domains that a schedule's indices stand for."""

from collections.abc import Sequence
from dataclasses import replace

from shiftbench.errors import InputError
from shiftbench.streams.domains import (
    MAX_SEVERITY,
    Domain,
    official_domain,
    paired_domain,
    parse_domain,
)
from shiftbench.streams.schedules import Drift, Schedule


def schedule_domains(schedule: Schedule, bases: Sequence[str], default_base: str) -> list[Domain]:
    """`bases` are the dataset's domains."""
    if schedule.kind == "recorded":
        return [Domain(name, name) for name in bases]
    severity = MAX_SEVERITY if schedule.kind == "drift" else schedule.severity
    domains = [parse_domain(text, bases, default_base, severity) for text in schedule.domains]
    for domain in domains:
        if schedule.kind in ("gradual", "drift") and not domain.corruption:
            raise InputError(
                f"A {schedule.kind} schedule ramps corruptions, and {domain.name!r} is not one. "
                "To pass gradually between domains, use a sequence with `fade`."
            )
    if schedule.kind == "drift":
        return _pairs(schedule, domains)
    if not schedule.official:
        return domains
    if schedule.kind == "gradual":
        return [level for domain in domains for level in _official_levels(domain, bases)]
    return [official_domain(domain, bases) for domain in domains]


def _pairs(schedule: Drift, domains: list[Domain]) -> list[Domain]:
    for domain in domains:
        if "@" in domain.name:
            raise InputError(f"A drift schedule chooses severities, and {domain.name!r} gives one.")
    return [paired_domain(domains[first], domains[second]) for first, second in schedule.pairs]


def _official_levels(domain: Domain, bases: Sequence[str]) -> list[Domain]:
    """They share the corruption's name, so that a step of severity is not a shift."""
    severities = (domain.severity * (level + 1) / MAX_SEVERITY for level in range(MAX_SEVERITY))
    levels = (official_domain(replace(domain, severity=value), bases) for value in severities)
    return [replace(level, name=domain.name) for level in levels]
