"""Which agents and streams a command runs, and how many seeds and workers."""

from collections.abc import Collection, Iterable, Sequence

from shiftbench.agents.spec import AgentName, AgentSpec, parse_agents, suite_agents
from shiftbench.agents.tuned import suite_presets
from shiftbench.errors import InputError
from shiftbench.progress import notify
from shiftbench.suites import Suite
from shiftbench.suites.suite import MAX_SEEDS

MAX_TIMEOUT = 2_000_000
"""In seconds. poll(2) takes milliseconds as a 32-bit integer."""


def check_counts(seeds: int | None, workers: int | None) -> None:
    if seeds is not None and not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"seeds is how many to run, from 1 to {MAX_SEEDS}, not {seeds}.")
    if workers is not None and workers < 0:
        raise InputError(f"workers must be 0 or more, not {workers}.")


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not 0 < timeout <= MAX_TIMEOUT:
        raise InputError(f"timeout must be > 0 and <= {MAX_TIMEOUT:,} seconds, got {timeout}.")


def select_streams(suite: Suite, streams: Sequence[str] | None) -> list[str]:
    """The named streams, or else the suite's scored ones. They must be able to share a table."""
    names = list(dict.fromkeys(streams or suite.streams))
    oracles = [name for name in names if suite.stream(name).reset_at_shifts]
    if len({suite.split_of(name) for name in names}) > 1:
        raise InputError("Tuning streams and scored streams never share a run.")
    if len(oracles) in (0, len(names)):
        return names
    apart = (
        f"The stream {oracles[0]!r} resets agents at shifts, so it is ranked apart as an oracle."
    )
    if streams:
        raise InputError(f"{apart} Run it without the other streams.")
    notify(f"{apart} To run it, give {' '.join(f'--stream {name}' for name in oracles)}.")
    return [name for name in names if name not in oracles]


def select_agents(suite: Suite, agents: Sequence[AgentName] | None) -> list[AgentSpec]:
    """The named agents, or else the suite's, each once and with the suite's settings."""
    specs: dict[str, AgentSpec] = {}
    for name in agents or suite.agents:
        for spec in suite_agents(suite, name):
            if specs.get(spec.label, spec).values != spec.values:
                raise InputError(f"Two agents would share the row {spec.label!r}. Run them apart.")
            specs[spec.label] = spec
    for name in suite.settings:
        parse_agents(name, suite.settings)
    if not specs:
        raise InputError(f"The suite {suite.name!r} lists no agents. Name some with --agent.")
    return list(specs.values())


def companions(
    suite: Suite, specs: Iterable[AgentSpec], present: Collection[str]
) -> list[AgentSpec]:
    """The frozen forms and controls of `specs` whose labels are not yet `present`."""
    found: dict[str, AgentSpec] = {}
    waiting, presets = list(specs), suite_presets(suite)
    while waiting:
        spec = waiting.pop()
        for companion in filter(None, [spec.frozen_form(), *spec.controls(presets)]):
            if companion.label not in found and companion.label not in present:
                found[companion.label] = companion
                waiting.append(companion)
    return list(found.values())
