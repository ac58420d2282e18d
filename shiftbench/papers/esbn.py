"""The tables and figures of the ESBN paper (IJCAI 2025), and ours beside them."""

from dataclasses import dataclass, replace
from typing import Any

from shiftbench.papers import figures
from shiftbench.papers.grounds import HELD_OUT, Photos
from shiftbench.papers.items import Cell, Item, entry_name, task_name, with_mean
from shiftbench.papers.label_splits import SPLITS, SplitName
from shiftbench.papers.tiers import Task, Tier, Values
from shiftbench.papers.transfer import Transfer

TITLE = "ESBN"
CITATION = (
    'Li, Su et al., "ESBN: Estimation Shift of Batch Normalization for Source-free Universal '
    'Domain Adaptation" (IJCAI 2025)'
)
DATASETS = ("office-home", "office31", "visda")
METHODS = {"LEAD": "lead-offline", "ESBN": "esbn-offline"}
UNIVERSAL: tuple[SplitName, ...] = ("open", "open-partial", "partial")
GROUPS = (4, 8, 16, 32, 64)

# In the order of DATASETS. Only the figures in ESBN's prose were available, so no task has one.
PUBLISHED: dict[tuple[str, str], tuple[float, float, float]] = {
    ("LEAD", "open-partial"): (75.0, 87.8, 76.6),
    ("LEAD", "open"): (67.2, 90.3, 74.2),
    ("LEAD", "partial"): (73.8, 95.5, 75.3),
    ("ESBN", "open"): (66.6, 91.3, 73.6),
    ("ESBN", "partial"): (72.7, 95.5, 76.2),
}
RECONSTRUCTION = "ESBN is a reconstruction from its paper's prose."
ABOUT_PUBLISHED = (
    "LEAD's published figures are from its own paper, which keeps the epoch that is best by "
    "target labels. We keep the last."
)


def items(tier: Tier) -> list[Item]:
    paper = _Paper(tier)
    placements = {name: {"placement": name} for name in ("EO", "OE", "OO", "all", "none")}
    types: dict[str, Values] = {
        "GroupNorm": {},
        "LayerNorm": {"norm": "ln"},
        "InstanceNorm": {"norm": "in"},
        "GroupNorm, no feature norm": {"feature_norm": "off"},
    }
    return [
        paper.tasks("1", "office-home", "open-partial"),
        *(paper.tasks(f"2-{dataset}", dataset, "open-partial") for dataset in DATASETS[1:]),
        paper.tasks("3", "office-home", "open"),
        paper.tasks("4", "office-home", "partial"),
        *(
            paper.tasks(f"5-{dataset}-{split}", dataset, split)
            for dataset in DATASETS[1:]
            for split in ("open", "partial")
        ),
        _class_splits(),
        paper.ablation("7", "Open-set H-score by placement", {"EE": {}, **placements}),
        paper.ablation("8", "Open-set H-score by type of batch-free norm", types),
        paper.groups(),
        paper.unknown_classes(),
        paper.confusion(),
        paper.estimation_shift(),
        paper.online(),
        paper.recovery(),
        *_Paper(tier.untuned()).tuning(),
    ]


def _class_splits() -> Item:
    text = {
        dataset: {
            name: f"{split.shared} / {split.known - split.shared} / {len(split.unknown)}"
            for name, split in SPLITS[dataset].items()
        }
        for dataset in DATASETS
    }
    return Item("6", "Classes: shared / source only / target only", text=text)


def _published(method: str, split: str, dataset: str) -> float | None:
    values = PUBLISHED.get((method, split))
    return values[DATASETS.index(dataset)] if values else None


@dataclass(frozen=True)
class _Paper:
    tier: Tier

    def transfer(
        self, dataset: Any, task: Task, split: SplitName, agent: str, **given: Any
    ) -> Transfer:
        part = self.tier.lead[dataset]
        return Transfer(
            agent=agent,
            settings=part.source_training
            | part.adaptation
            | part.tuning.chosen.get(f"{agent}/{split}", {})
            | given,
            ground=Photos(
                dataset=dataset, source=task[0], target=task[1], backbone=part.backbone, split=split
            ),
            most_images=dict(part.most_images.items()),
        )

    def ablated(self, dataset: Any, agent: str, split: SplitName = "open", **given: Any) -> Cell:
        part = self.tier.lead.get(dataset)
        tasks = (part.ablation_tasks or part.tasks) if part else ()
        return Cell(
            [self.transfer(dataset, t, split, agent, **given) for t in tasks], self.tier.seeds
        )

    def notes(self, *more: str, ablated: bool = True) -> list[str]:
        notes = [*more, RECONSTRUCTION]
        for dataset, part in self.tier.lead.items():
            if ablated and part.ablation_tasks:
                notes.append(f"{dataset}: {', '.join(map(task_name, part.ablation_tasks))} only.")
            notes.append(part.differences)
        return list(filter(None, notes))

    def tasks(self, name: str, dataset: Any, split: SplitName) -> Item:
        part = self.tier.lead.get(dataset)
        seeds = min(self.tier.seeds, part.table_seeds or self.tier.seeds) if part else 0
        rows = {}
        for method, agent in METHODS.items():
            cells = {
                task_name(task): Cell([self.transfer(dataset, task, split, agent)], seeds)
                for task in (part.tasks if part else ())
            }
            before = {task: replace(cell, measure="before") for task, cell in cells.items()}
            rows[f"{method}'s source model"] = with_mean(before)
            rows[method] = with_mean(cells, _published(method, split, dataset))
        measure = "accuracy" if split == "partial" else "H-score"
        notes = [ABOUT_PUBLISHED, RECONSTRUCTION, part.differences if part else ""]
        return Item(name, f"{split.capitalize()} {measure} on {dataset}", rows, notes)

    def ablation(self, name: str, title: str, variants: dict[str, Values]) -> Item:
        def row(method: str, given: Values) -> dict[str, Cell]:
            return {
                dataset: replace(
                    self.ablated(dataset, METHODS[method], **given),
                    published=None if given else _published(method, "open", dataset),
                )
                for dataset in DATASETS
            }

        rows = {label: row("ESBN", given) for label, given in variants.items()}
        return Item(name, title, rows | {"LEAD": row("LEAD", {})}, self.notes(ABOUT_PUBLISHED))

    def swept(self) -> list[Any]:
        return [dataset for dataset in DATASETS[:2] if dataset in self.tier.lead]

    def groups(self) -> Item:
        rows = {
            dataset: {
                str(count): self.ablated(
                    dataset, "esbn-offline", "open", **({} if count == 32 else {"groups": count})
                )
                for count in GROUPS
            }
            for dataset in self.swept()
        }
        draw = figures.curves("Groups", logarithmic=True)
        return Item("groups", "Open-set H-score against groups", rows, self.notes(), draw)

    def unknown_classes(self) -> Item:
        rows = {}
        for dataset in self.swept():
            every = len(SPLITS[dataset]["open"].unknown)
            for method, agent in METHODS.items():
                whole = self.ablated(dataset, agent)
                rows[f"{method}, {dataset}"] = {
                    **{
                        str(count): _changed(whole, ground={"unknown_classes": count})
                        for count in self.tier.lead[dataset].unknown_classes
                    },
                    str(every): whole,
                }
        title, draw = "Open-set H-score against unknown classes", figures.curves("Unknown classes")
        return Item("unknowns", title, rows, self.notes(), draw)

    def confusion(self) -> Item:
        rows = {}
        if part := self.tier.lead.get("office31"):
            seeds = min(self.tier.seeds, part.table_seeds or self.tier.seeds)
            for method, agent in METHODS.items():
                rows[method] = {
                    split: Cell(
                        [self.transfer("office31", t, split, agent) for t in part.tasks], seeds
                    )
                    for split in UNIVERSAL[:2]
                }
        notes = self.notes("Counts are pooled over the tasks of Office-31.", ablated=False)
        return Item("confusion", "Confusion matrices", rows, notes, figures.confusion, False)

    def estimation_shift(self) -> Item:
        rows, notes = {}, ["Each open-set source model before adaptation, measured on the target."]
        if part := self.tier.lead.get("office31"):
            backbone = part.whole_backbone or part.backbone
            for method, agent in METHODS.items():
                cell = _changed(
                    self.ablated("office31", agent),
                    ground={"backbone": backbone},
                    agent=f"{agent}-frozen",
                    settings=part.source_training,
                    measures_shift=True,
                )
                rows[method] = {"source model": cell}
            notes.append(
                f"Every block of {backbone.architecture} is trained, at {backbone.crop} px."
            )
        title = "Estimation shift against depth"
        return Item("shift", title, rows, [*notes, RECONSTRUCTION], figures.estimation_shift, False)

    def online(self) -> Item:
        rows: dict[str, dict[str, Cell]] = {}
        for dataset, part in self.tier.lead.items():
            settings = part.source_training | {"ce_weight": part.adaptation["ce_weight"]}
            settings |= {"lr": part.adaptation["lr"]}
            for method, agent in METHODS.items():
                offline = self.ablated(dataset, agent)
                for form, cell in {
                    "source model": replace(offline, measure="before"),
                    "online": _changed(offline, agent=method.lower(), settings=settings),
                    "offline": offline,
                }.items():
                    rows.setdefault(f"{method}, {form}", {})[dataset] = cell
        note = "The online forms are ours: one pass over the shuffled target."
        return Item("online", "Open-set H-score, online and offline", rows, self.notes(note))

    def recovery(self) -> Item:
        rows: dict[str, dict[str, Cell]] = {}
        for dataset, part in self.tier.lead.items():
            task = part.tasks[0][0], HELD_OUT
            for method, agent in METHODS.items():
                cell = Cell([self.transfer(dataset, task, "partial", agent)], self.tier.seeds)
                rows.setdefault(method, {})[f"{dataset}, {task[0]}"] = _changed(
                    cell, agent=f"{agent}-frozen", settings=part.source_training
                )
        title = "Does the swapped network recover its source accuracy?"
        notes = self.notes(
            "On the shared classes of a held-out fifth of the source.", ablated=False
        )
        return Item("recovery", title, rows, notes)

    def tuning(self) -> list[Item]:
        found = []
        for dataset, part in self.tier.lead.items():
            if task := part.tuning.task:
                rows = {
                    f"{agent}/{split}": {
                        entry_name(entry): Cell(
                            [self.transfer(dataset, task, split, agent, **entry)], 1
                        )
                        for entry in part.tuning.grid
                    }
                    for split in UNIVERSAL
                    for agent in METHODS.values()
                }
                note = f"On {'→'.join(task)}. {part.tuning.rule}"
                found.append(Item(f"tuning-{dataset}", f"Tuning for {dataset}", rows, [note]))
        return found


def _changed(cell: Cell, ground: Values | None = None, **changes: Any) -> Cell:
    """The cell with these fields of its experiments, and of their grounds, replaced."""
    parts = [
        part.model_copy(update=changes | {"ground": part.ground.model_copy(update=ground)})
        for part in cell.parts
        if isinstance(part, Transfer)
    ]
    return replace(cell, parts=parts)
