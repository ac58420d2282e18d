"""Turning a job's outcome into a trace that says how it was made."""

import platform
from datetime import UTC, datetime
from functools import cache
from typing import Any

import numpy as np
import torch

import shiftbench
from shiftbench.agents.spec import AgentSpec
from shiftbench.fingerprint import fingerprint
from shiftbench.harness.jobs import Job, Outcome
from shiftbench.streams import Plan
from shiftbench.suites import Benchmark
from shiftbench.suites.published import published_protocol
from shiftbench.traces import AgentFacts, Conditions, Numerics, Record, StreamFacts, Sweep, Trace


class Recorder:
    """Makes the traces of one stream and seed. Building it plans, and so checks, the stream."""

    def __init__(self, benchmark: Benchmark, stream: str, seed: int, device: torch.device) -> None:
        spec = benchmark.suite.stream(stream)
        self._benchmark, self._plan = benchmark, benchmark.plan(stream, seed, device)
        self._tuning = (
            benchmark.plan(spec.threshold_stream, seed, device) if spec.threshold_stream else None
        )
        self._probe_images = spec.clean_probe and benchmark.probe_images(stream).fingerprint
        self._oracle = spec.reset_at_shifts
        self._stream = describe_stream(benchmark, stream, self._plan)

    def conditions(self, source_model: str) -> Conditions:
        benchmark, tuning = self._benchmark, self._tuning
        return Conditions(
            suite=benchmark.suite.name,
            suite_version=benchmark.suite.version,
            split=self._plan.split,
            plan=self._plan.fingerprint,
            data=benchmark.data_fingerprint(self._plan),
            model_name=benchmark.suite.model_of(self._stream.name),
            source_model=source_model,
            threshold_plan=(
                fingerprint(tuning.fingerprint, benchmark.data_fingerprint(tuning))
                if tuning
                else None
            ),
            oracle=self._oracle,
        )

    def inputs(self) -> str:
        """What affects answers on this stream, beyond its conditions."""
        suite, name = self._benchmark.suite, self._stream.name
        streams = [suite.stream(name)]
        streams += [suite.stream(s.threshold_stream) for s in streams if s.threshold_stream]
        return fingerprint(
            [stream.model_dump(mode="json", exclude={"description"}) for stream in streams],
            suite.models[suite.model_of(name)].model_dump(mode="json"),
            self._probe_images,
        )

    def facts(self, agent: AgentFacts) -> dict[str, Any]:
        """The fields of a record that describe a run, and that no key covers in full."""
        agent = agent.model_copy(update={"mode": "oracle"}) if self._oracle else agent
        return {"stream": self._stream, "agent": agent}

    def trace(
        self,
        job: Job,
        outcome: Outcome,
        agent: AgentFacts,
        conditions: Conditions,
        device: torch.device,
        numerics: Numerics,
    ) -> Trace:
        """It still lacks what `beside_source` adds."""
        answers = outcome.answers
        record = Record(
            conditions=conditions,
            **self.facts(agent),
            seed=job.seed,
            status=outcome.status,
            error=outcome.error,
            checkpoint=fingerprint(job.weights.read_bytes()) if job.weights else None,
            threshold=outcome.threshold,
            seconds=answers.seconds if answers else None,
            source_seconds=None,
            peak_memory=answers.peak_memory if answers else None,
            device=device.type,
            numerics=numerics,
            key=job.key,
            inputs=outcome.inputs,
            versions=library_versions(),
            created=datetime.now(UTC),
        )
        if answers is None:
            return Trace(record)
        samples = plan_columns(self._plan) | {
            "prediction": answers.prediction,
            "confidence": answers.confidence.astype(np.float16),
            "unknown_score": answers.unknown_score.astype(np.float16),
        }
        return Trace(record, samples, answers.probes)


def beside_source(trace: Trace, source: Trace) -> Trace:
    """With the source model's time and predictions on the same plan."""
    record = trace.record.model_copy(update={"source_seconds": source.record.seconds})
    added = {"source_prediction": source.samples["prediction"]} if trace.samples else {}
    return Trace(record, trace.samples | added, trace.probes)


def restated(trace: Trace, **fields: Any) -> Trace:
    """The same answers, recorded now with these fields changed."""
    record = trace.record.model_copy(update=fields | {"created": datetime.now(UTC)})
    return Trace(record, trace.samples, trace.probes)


def describe_stream(benchmark: Benchmark, name: str, plan: Plan) -> StreamFacts:
    suite, stream = benchmark.suite, benchmark.suite.stream(name)
    label_set, sweep = stream.label_set, suite.sweeps.get(name)
    return StreamFacts(
        name=name,
        position=list(suite.streams | suite.tuning).index(name),
        description=stream.description,
        classes=benchmark.dataset.classes,
        domains=tuple(domain.name for domain in plan.domains),
        choices=plan.choices,
        few_shot=stream.few_shot is not None,
        shifts=plan.shifts,
        unknown_from=label_set.arrival(len(plan)) if label_set.unknown else None,
        lap_starts=plan.lap_starts,
        published=published_protocol(benchmark, name, plan),
        sweep=Sweep(base=sweep[0], factor=sweep[1], value=sweep[2]) if sweep else None,
    )


def plan_columns(plan: Plan) -> dict[str, np.ndarray]:
    """What a trace keeps of its plan, in the narrowest types."""
    rows = plan.scored
    counts = {name: _narrowed(rows[name]) for name in ("label", "target", "domain", "episode")}
    severities = {"severity": rows["severity"], "second_severity": plan.second_severity}
    return counts | {name: s.astype(np.float16) for name, s in severities.items() if s is not None}


def describe_agent(spec: AgentSpec) -> AgentFacts:
    frozen = spec.frozen_form()
    return AgentFacts(
        label=spec.label,
        settings=spec.values,
        code=spec.code,
        state=spec.state,
        mode=spec.mode,
        source_data=spec.prepares or spec.recipe is not None,
        own_checkpoint=spec.recipe is not None,
        frozen_form=frozen.label if frozen else spec.label if spec.recipe else None,
        controls=tuple(control.label for control in spec.controls()),
        tuning=spec.tuning,
    )


def _narrowed(counts: np.ndarray) -> np.ndarray:
    return counts.astype(np.min_scalar_type(counts.max()))


@cache
def library_versions() -> dict[str, str]:
    return {
        "shiftbench": shiftbench.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }
