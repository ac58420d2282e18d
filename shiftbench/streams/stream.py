"""A stream: domain schedule × label process × label set × batching."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from shiftbench.errors import InputError
from shiftbench.settings import Settings
from shiftbench.streams.labels import LabelProcess, LabelSet
from shiftbench.streams.pacing import Speed
from shiftbench.streams.protocols import with_presets
from shiftbench.streams.schedules import Schedule

MAX_SAMPLES = 20_000_000
MAX_EPISODES = 1_000_000
MAX_BATCH_SIZE = 65_536


class FewShot(Settings):
    """N-way K-shot batching: a batch is one episode's queries, with its labelled support."""

    ways: int = Field(default=5, ge=2)
    shots: int = Field(default=5, ge=1)
    max_shots: int | None = None
    """If given, each class of an episode draws its own number, from `shots` to this."""
    queries: int = Field(default=15, ge=1)
    """Per class, on average: the label process sets their proportions."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.max_shots is not None and self.max_shots < self.shots:
            raise InputError(f"max_shots = {self.max_shots} is below shots = {self.shots}.")
        if self.ways * (self.queries + (self.max_shots or self.shots)) > MAX_BATCH_SIZE:
            raise InputError(f"An episode may hold at most {MAX_BATCH_SIZE:,} images.")
        return self


class CleanProbe(Settings):
    """Measures forgetting: the agent answers clean images now and then, without adapting."""

    samples: int = Field(default=500, ge=1)
    times: int = Field(default=5, ge=2, le=1000)
    """Evenly spaced, from before the first batch to after the last."""
    domain: str | None = None
    """By default, the one that the model was trained on."""


class Stream(Settings):
    protocol: tuple[str, ...] = ()
    """Presets that supply the settings that are not given."""
    description: str = ""
    model: str | None = None
    """One of the suite's source models; by default the first."""
    samples: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)
    """The number that are scored. Only a recorded stream may leave it out, to replay all."""
    schedule: Schedule
    labels: LabelProcess = LabelProcess()
    label_set: LabelSet = LabelSet()
    episode_length: int | None = Field(default=None, ge=1)
    """Samples between draws of class proportions and random domains; by default all of them."""
    batch_size: int = Field(default=64, ge=1, le=MAX_BATCH_SIZE)
    cut_batches: bool = False
    """End a batch where a visit ends, as published protocols do. A short batch shows the shift."""
    reset_at_shifts: bool = False
    """Reset the agent at each shift, which makes every run an oracle's."""
    speed: Speed | None = None
    few_shot: FewShot | None = None
    images: Literal["dealt", "drawn", "published"] = "dealt"
    """From a shuffled deck, with replacement, or in the order of published experiments."""
    reuse_images: bool = False
    """Allow one visit to a domain to be longer than the domain."""
    threshold_stream: str | None = None
    """For an open stream, the tuning stream on which rejection thresholds are fitted."""
    clean_probe: CleanProbe | None = None

    @model_validator(mode="before")
    @classmethod
    def _apply_protocols(cls, values: Any) -> Any:
        named = isinstance(values, Mapping) and "protocol" in values
        return with_presets(values) if named else values

    @property
    def samples_per_episode(self) -> int:
        if self.few_shot:
            return self.few_shot.ways * self.few_shot.queries
        return self.episode_length or self.samples or MAX_SAMPLES

    @property
    def samples_per_batch(self) -> int:
        return self.samples_per_episode if self.few_shot else self.batch_size

    @model_validator(mode="after")
    def _refuse_conflicting_protocols(self) -> Self:
        schedule, labels, label_set = self.schedule, self.labels, self.label_set
        kind, mix, order = f"a {schedule.kind} schedule", labels.mix, labels.order
        fades = schedule.kind == "sequence" and schedule.fade > 0
        conflicts = {
            ("few_shot", self.few_shot is not None): {
                "cut_batches": self.cut_batches,
                "reset_at_shifts": self.reset_at_shifts,
                "speed": self.speed is not None,
                "clean_probe": self.clean_probe is not None,
                kind: schedule.kind == "drift",
                f"images = {self.images!r}": self.images != "dealt",
                f"mix = {mix!r}": mix == "rotating",
                f"order = {order!r}": order not in ("shuffled", "bursts"),
            },
            ("images = 'published'", self.images == "published"): {
                kind: schedule.kind not in ("sequence", "gradual", "mixed"),
                "fade": fades,
                f"mix = {mix!r}": mix != "natural",
                f"order = {order!r}": order == "markov",
                "episode_length": self.episode_length is not None,
                "unknown_share": label_set.unknown_share is not None,
                "unknown_from": label_set.unknown_from > 0,
            },
            ("images = 'drawn'", self.images == "drawn"): {kind: schedule.kind == "recorded"},
            ("cut_batches", self.cut_batches): {"fade": fades},
            ("reset_at_shifts", self.reset_at_shifts): {
                f"{kind} that blends its domains": schedule.blended,
                "cut_batches = false": not self.cut_batches,
            },
        }
        for (choice, chosen), others in conflicts.items():
            for other in (other for other, present in others.items() if chosen and present):
                raise InputError(f"{choice} conflicts with {other}.")
        if mix == "rotating" and self.episode_length is None:
            raise InputError("mix = 'rotating' needs an episode_length: each class's turn.")
        return self

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.threshold_stream and not self.label_set.unknown:
            raise InputError("threshold_stream has no effect without label_set.unknown.")
        if self.schedule.kind == "recorded":
            for setting in self.model_fields_set & {"labels", "few_shot", "episode_length"}:
                raise InputError(f"A recorded schedule conflicts with {setting}.")
            if self.label_set.unknown_share or self.label_set.unknown_from:
                raise InputError("A recorded schedule conflicts with timing or share of unknowns.")
            return self
        if self.samples is None:
            raise InputError("samples: this setting is required.")
        if self.few_shot:
            for setting in ("batch_size", "episode_length"):
                if setting in self.model_fields_set:
                    raise InputError(f"few_shot conflicts with {setting}: it is ways × queries.")
            if self.label_set.unknown:
                raise InputError("few_shot conflicts with label_set.unknown.")
            if self.samples % self.samples_per_episode:
                raise InputError(
                    f"samples = {self.samples} is not a whole number of episodes "
                    f"of {self.samples_per_episode} queries."
                )
        elif self.schedule.kind == "random" and self.episode_length is None:
            raise InputError("A random schedule needs an episode_length.")
        if self.labels.order == "bursts" and self.samples_per_episode < 2:
            raise InputError("order = 'bursts' conflicts with episodes of one sample.")
        if self.samples > MAX_EPISODES * self.samples_per_episode:
            raise InputError(f"A stream may hold at most {MAX_EPISODES:,} episodes.")
        return self
