"""From a stream and a seed to a plan."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from shiftbench.corruptions import check_corruption
from shiftbench.data import Dataset, Split
from shiftbench.errors import InputError
from shiftbench.streams.domains import Domain
from shiftbench.streams.draws import Deck, draws_for, groups
from shiftbench.streams.few_shot import EpisodeSampler
from shiftbench.streams.labels import LabelSampler
from shiftbench.streams.plan import ROW, Plan
from shiftbench.streams.published import PublishedOrder
from shiftbench.streams.schedule_domains import schedule_domains
from shiftbench.streams.schedules import Drift, Layout
from shiftbench.streams.stream import Stream

Difficulty = Callable[[Domain, Drift], np.ndarray]
"""The source model's accuracy on a pair of corruptions, over the schedule's grid of severities."""


def make_plan(
    stream: Stream,
    dataset: Dataset,
    seed: int,
    *,
    split: Split = "scored",
    model_classes: tuple[str, ...] | None = None,
    default_base: str | None = None,
    difficulty: Difficulty | None = None,
) -> Plan:
    """Plan `stream` for a model that knows `model_classes` (by default, all of the dataset's).

    Corruptions that name no domain apply to `default_base` (by default, the dataset's first).
    """
    if not 0 <= seed < 2**64:
        raise InputError(f"A seed is an integer from 0 to 2**64 - 1, not {seed}.")
    domains = stream_domains(stream, dataset, default_base)
    return _Planner(stream, dataset, domains, split, model_classes, seed, difficulty).plan()


def stream_domains(stream: Stream, dataset: Dataset, default_base: str | None) -> list[Domain]:
    return schedule_domains(stream.schedule, dataset.domains, default_base or dataset.domains[0])


class _Planner:
    def __init__(
        self,
        stream: Stream,
        dataset: Dataset,
        domains: list[Domain],
        split: Split,
        model_classes: tuple[str, ...] | None,
        seed: int,
        difficulty: Difficulty | None,
    ) -> None:
        self.stream, self.dataset, self.domains = stream, dataset, domains
        self.split, self.seed, self.difficulty = split, seed, difficulty
        self.bases = list(dict.fromkeys(domain.base for domain in domains))
        self.base_of_domain = np.array([self.bases.index(domain.base) for domain in domains])
        self.pools = [dataset.part(base, split).labels for base in self.bases]
        self.modelled = dataset.class_indices(model_classes)
        self.known = dataset.class_indices(stream.label_set.known or model_classes)
        self.unknown = dataset.class_indices(stream.label_set.unknown)

    def plan(self) -> Plan:
        stream = self.stream
        self._check_images()
        if not stream.few_shot:
            self._check_classes()
        rows, layout = self._replay() if stream.schedule.kind == "recorded" else self._lay_out()
        if stream.few_shot:
            rng = draws_for(self.seed, "labels")
            sampler = EpisodeSampler(
                stream.few_shot, stream.labels, self.known, self.pools, self.base_of_domain, rng
            )
            episodes = [sampler.fill(e) for e in rows.reshape(-1, stream.samples_per_episode)]
            rows, choices = np.concatenate(episodes), stream.few_shot.ways
            bounds = np.cumsum([0, *map(len, episodes)])
        else:
            if stream.schedule.kind != "recorded":
                self._check_visits(layout)
                self._fill(rows, layout)
            choices = len(self.modelled)
            target_of_label = np.full(len(self.dataset.classes), choices)
            target_of_label[self.modelled] = np.arange(choices)
            rows["target"] = target_of_label[rows["label"]]
            bounds = self._batch_bounds(layout)
        rows["key"] = draws_for(self.seed, "noise").randint(2**62, size=len(rows), dtype=np.int64)
        rows.flags.writeable = False
        shifts = self._shifts(layout)
        return Plan(
            rows,
            tuple(self.domains),
            self.split,
            choices,
            bounds.astype("<i8"),
            shifts,
            layout.lap_starts,
            resets=tuple(start for start, _ in shifts[1:]) if stream.reset_at_shifts else (),
            speed=stream.speed,
            second_severity=layout.second_severity,
        )

    def _lay_out(self) -> tuple[np.ndarray, Layout]:
        """Rows that hold only the schedule."""
        schedule, samples = self.stream.schedule, self.stream.samples
        assert samples is not None
        assert schedule.kind != "recorded"
        episode_length, rng = self.stream.samples_per_episode, draws_for(self.seed, "schedule")
        if schedule.kind != "drift":
            layout = schedule.lay_out(samples, episode_length, rng)
        elif difficulty := self.difficulty:
            layout = schedule.follow(samples, lambda i: difficulty(self.domains[i], schedule), rng)
        else:
            raise InputError("A drift schedule needs a source model. Plan it through a suite.")
        rows = np.zeros(samples, dtype=ROW)
        rows["domain"] = layout.domain
        severities = np.array([domain.severity for domain in self.domains])
        rows["severity"] = layout.strength * severities[layout.domain]
        rows["episode"] = np.arange(samples) // episode_length
        return rows, layout

    def _replay(self) -> tuple[np.ndarray, Layout]:
        """The recorded images of the stream's classes, in order."""
        domain, image = self.dataset.recorded(self.split)
        rows = np.zeros(len(image), dtype=ROW)
        rows["domain"], rows["image"] = domain, image
        for index, positions in groups(domain):
            rows["label"][positions] = self.pools[index][image[positions]]
        rows = rows[np.isin(rows["label"], np.concatenate([self.known, self.unknown]))]
        if (wanted := self.stream.samples or 1) > len(rows):
            raise InputError(f"It asks for {wanted:,} samples, but {len(rows):,} were recorded.")
        rows = rows[: self.stream.samples]
        return rows, Layout.of(rows["domain"])

    def _batch_bounds(self, layout: Layout) -> np.ndarray:
        samples = len(layout.domain)
        cuts = layout.visit_starts if self.stream.cut_batches else [0]
        starts = (np.arange(*span, self.stream.batch_size) for span in pairwise([*cuts, samples]))
        return np.concatenate([*starts, [samples]])

    def _shifts(self, layout: Layout) -> tuple[tuple[int, str], ...]:
        if self.stream.schedule.blended:
            return ((0, "mixed"),)
        names = np.array([domain.name for domain in self.domains])[layout.visit_domains]
        changed = np.append(True, names[1:] != names[:-1])
        starts = layout.visit_starts[changed].tolist()
        return tuple(zip(starts, names[changed].tolist(), strict=True))

    def _fill(self, rows: np.ndarray, layout: Layout) -> None:
        """Give labels and images to rows that hold only the schedule."""
        if self.stream.images != "published":
            self._draw_labels(rows, layout)
            self._draw_images(rows)
            return
        classes = np.concatenate([self.known, self.unknown])
        order = PublishedOrder(self.stream.labels, classes, self.seed)
        for visit in np.split(rows, layout.visit_starts[1:]):
            blended = self.stream.schedule.blended
            domains = np.arange(len(self.domains)) if blended else visit["domain"][:1].copy()
            pools = [self.pools[base] for base in self.base_of_domain[domains]]
            pool, visit["image"], visit["label"] = order.visit(pools, len(visit))
            if blended:
                visit["domain"] = pool
                visit["severity"] = np.array([domain.severity for domain in self.domains])[pool]

    def _draw_labels(self, rows: np.ndarray, layout: Layout) -> None:
        stream, class_count = self.stream, len(self.dataset.classes)
        rng = draws_for(self.seed, "labels")
        sampler = LabelSampler(stream.labels, self.pools, class_count, rng)
        base = self.base_of_domain[rows["domain"]]
        arrival = stream.label_set.arrival(len(rows))
        cuts = {0, arrival, len(rows)}
        if stream.labels.order != "markov":  # a chain runs on, or it would keep to its first class
            cuts.update(range(0, len(rows), stream.samples_per_episode))
        if stream.labels.restarts_at_visits:
            cuts.update(layout.visit_starts.tolist())
        for start, stop in pairwise(sorted(cuts)):
            if start % stream.samples_per_episode == 0:
                sampler.new_episode()
            unknown = self.unknown if start >= arrival else self.unknown[:0]
            rows["label"][start:stop] = sampler.draw(
                base[start:stop], self.known, unknown, stream.label_set.unknown_share
            )

    def _draw_images(self, rows: np.ndarray) -> None:
        """Dealt from one deck per domain and class, an image returns as late as it can."""
        rng = draws_for(self.seed, "images")
        for base, in_base in groups(self.base_of_domain[rows["domain"]]):
            images = dict(groups(self.pools[base]))
            for label, positions in groups(rows["label"][in_base]):
                rows["image"][in_base[positions]] = (
                    rng.choice(images[label], len(positions))
                    if self.stream.images == "drawn"
                    else Deck(images[label], rng).deal(len(positions))
                )

    def _check_images(self) -> None:
        shapes = {b: self.dataset.part(b, self.split).images.shape[1:] for b in self.bases}
        if len(set(shapes.values())) > 1:
            raise InputError(f"The stream's domains differ in image shape: {shapes}.")
        for domain in self.domains:
            if domain.corruption:
                check_corruption(domain.corruption, shapes[domain.base][0])

    def _check_classes(self) -> None:
        names = self.dataset.classes
        for label in np.setdiff1d(self.known, self.modelled):
            raise InputError(f"label_set.known has {names[label]!r}, which the model lacks.")
        for label in np.intersect1d(self.unknown, self.modelled):
            raise InputError(f"label_set.unknown has {names[label]!r}, which the model knows.")
        if self.stream.schedule.kind == "recorded":
            return
        for base, pool in zip(self.bases, self.pools, strict=True):
            for kind, classes in (("known", self.known), ("unknown", self.unknown)):
                if len(classes) and not np.isin(classes, pool).any():
                    raise InputError(f"The domain {base!r} has no image of the {kind} classes.")

    def _check_visits(self, layout: Layout) -> None:
        if self.stream.reuse_images or self.stream.images == "drawn":
            return
        classes = np.concatenate([self.known, self.unknown])
        sizes = np.array([np.isin(pool, classes).sum() for pool in self.pools])
        if self.stream.schedule.blended:
            bases, lengths = (
                self.base_of_domain,
                np.bincount(layout.domain, minlength=len(self.domains)),
            )
        else:
            bases = self.base_of_domain[layout.visit_domains]
            lengths = np.diff(layout.visit_starts, append=len(layout.domain))
        for visit in np.flatnonzero(lengths > sizes[bases]):
            laps = " add laps," if hasattr(self.stream.schedule, "laps") else ""
            raise InputError(
                f"A visit to {self.bases[bases[visit]]!r} takes {lengths[visit]:,} samples, but it "
                f"has {sizes[bases[visit]]:,} {self.split} images of the stream's classes. "
                f"Lower `samples`,{laps} or set reuse_images = true."
            )
