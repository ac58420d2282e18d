"""The tables of the LSTM-Affine paper (Electronics 14(21):4251, 2025), and ours beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from shiftbench.papers import figures
from shiftbench.papers.cost import Cost
from shiftbench.papers.drifting import Drifting
from shiftbench.papers.few_shot import Episodes
from shiftbench.papers.grounds import Digits, Photos
from shiftbench.papers.items import Cell, Item, entry_name, task_name, with_mean
from shiftbench.papers.tiers import Part, Task, Tier, Values
from shiftbench.papers.transfer import Transfer

TITLE = "LSTM-Affine"
CITATION = (
    '"Replacing Batch Normalization with Memory-Based Affine Transformation for Test-Time '
    'Adaptation" (Electronics 14(21):4251, 2025)'
)
NORMS = {"BN": "bn", "MetaBN": "metabn", "MetaAFN": "metaafn", "LSTM-Affine": "lstm-affine"}
FEW_SHOT = ("omniglot", "mini-imagenet", "tiered-imagenet")
DIGIT_TASKS = (("usps", "mnist"), ("svhn", "mnist"), ("mnist", "usps"))
OFFICE_TASKS = (
    *(("amazon", "dslr"), ("amazon", "webcam"), ("webcam", "dslr")),
    *(("webcam", "amazon"), ("dslr", "amazon"), ("dslr", "webcam")),
)
GENERATOR_RATES = ("generator_lr", "backbone_lr")
DRIFTING_STREAMS = ("gradual", "domains", "imbalanced")

# Each row ends with its mean. The paper prints 79.4 for Table 1's BN, but its row gives 78.2.
TABLE_1 = {
    "BN": (94.8, 67.5, 72.4, 78.2),
    "MetaBN": (95.2, 70.2, 75.5, 80.3),
    "MetaAFN": (96.7, 72.3, 77.0, 82.0),
    "LSTM-Affine": (99.0, 74.5, 79.4, 84.3),
}
TABLE_2 = {
    "Source only": (88.0, 70.2, 79.7, 79.3),
    "BN": (97.71, 99.05, 98.17, 98.31),
    "MetaBN": (97.66, 98.82, 98.17, 98.22),
    "MetaAFN": (97.61, 99.09, 98.17, 98.29),
    "LSTM-Affine": (98.04, 99.10, 98.66, 98.60),
}
TABLE_3 = {
    "Source only": (80.8, 76.9, 98.7, 63.6, 60.3, 95.3, 79.3),
    "BN": (90.29, 92.24, 99.90, 72.82, 73.39, 97.78, 87.74),
    "MetaBN": (92.21, 92.20, 99.80, 71.14, 73.77, 98.03, 87.86),
    "MetaAFN": (93.52, 90.25, 99.60, 76.75, 75.21, 98.10, 88.91),
    "LSTM-Affine": (94.05, 92.26, 99.90, 77.94, 76.14, 98.37, 89.78),
}
TABLE_4 = {
    "full": (84.3, 98.6, 89.8, 90.9),
    "no memory": (83.1, 98.2, 89.3, 90.2),
    "no hidden state": (83.5, 98.3, 89.4, 90.4),
    "MetaAFN": (82.0, 98.3, 88.9, 89.7),
}
RECONSTRUCTION = "MetaAFN is a reconstruction, and MetaBN is TaskNorm's."


def items(tier: Tier) -> list[Item]:
    paper = _Paper(tier)
    return [
        paper.few_shot_table(),
        paper.shot_table("2", "digits", DIGIT_TASKS, TABLE_2),
        paper.shot_table("3", "office31", OFFICE_TASKS, TABLE_3),
        paper.ablations(),
        paper.test_time_switches(),
        paper.leakage(),
        paper.hidden_sizes(),
        paper.reset_policies(),
        paper.cost(),
        paper.affines(),
        *_Paper(tier.untuned()).tuning(),
    ]


def _published(cells: dict[str, Cell], values: Sequence[float] | None) -> dict[str, Cell]:
    if values is None:
        return with_mean(cells)
    marked = {
        name: replace(cells[name], published=v) for name, v in zip(cells, values, strict=False)
    }
    return with_mean(marked, values[-1])


@dataclass(frozen=True)
class _Paper:
    tier: Tier

    def episodes(self, dataset: Any, norm: str, given: Values | None = None, **more: Any) -> Cell:
        if not (part := self.tier.few_shot.get(dataset)):
            return Cell()
        experiment = Episodes(
            agent="protonet",
            settings=part.training
            | {"norm": norm}
            | part.tuning.chosen.get(norm, {})
            | (given or {}),
            dataset=dataset,
            episodes=part.diagnostic_episodes if more else part.episodes,
            validated=part.validated,
            **more,
        )
        return Cell([experiment], self.tier.seeds, "accuracy")

    def transfer(self, dataset: Any, task: Task, norm: str, **given: Any) -> Transfer:
        part, generated = self.tier.shot[dataset], norm in ("metaafn", "lstm-affine")
        shared = {
            "source": task[0],
            "target": task[1],
            "most_images": part.most_images.get("source"),
        }
        settings = part.adaptation | part.tuning.chosen.get(norm, {}) | given
        if not generated:
            settings = {k: v for k, v in settings.items() if k not in GENERATOR_RATES}
        if dataset == "digits":
            ground: Digits | Photos = Digits.model_validate(shared | part.source_training)
            settings |= {"bare_convolutions": True} if generated else {}
        else:
            closed = {"dataset": dataset, "split": "closed", "backbone": part.backbone}
            ground = Photos.model_validate(
                shared | closed | {"source_training": part.source_training}
            )
        return Transfer(
            agent="shot" if norm == "bn" else f"shot+{norm}",
            settings=settings,
            ground=ground,
            generator_epochs=part.generator_epochs if generated else None,
            most_images=dict(part.most_images.items()),
        )

    def task(self, dataset: Any, task: Task, norm: str, **given: Any) -> Cell:
        part = self.tier.shot.get(dataset)
        if not part or task not in part.tasks:
            return Cell()
        seeds = min(self.tier.seeds, part.table_seeds or self.tier.seeds)
        return Cell([self.transfer(dataset, task, norm, **given)], seeds)

    def parts(self) -> list[tuple[str, Part]]:
        return [*self.tier.few_shot.items(), *self.tier.shot.items()]

    def differences(self, *datasets: str) -> list[str]:
        parts = self.parts()
        return [part.differences for name, part in parts if name in datasets and part.differences]

    def few_shot_table(self) -> Item:
        rows = {
            name: _published({d: self.episodes(d, norm) for d in FEW_SHOT}, TABLE_1.get(name))
            for name, norm in (NORMS | {"Transductive BN": "tbn"}).items()
        }
        frozen = {"query_state": "frozen"}
        rows["LSTM-Affine, frozen query state"] = with_mean(
            {dataset: self.episodes(dataset, "lstm-affine", frozen) for dataset in FEW_SHOT}
        )
        notes = [
            "LSTM-Affine is transductive unless its query state is frozen.",
            "A Conv-4 ProtoNet with BN is usually quoted at 99.7, 68.2 and 72.7.",
            RECONSTRUCTION,
        ]
        return Item("1", "5-way 5-shot accuracy", rows, notes + self.differences(*FEW_SHOT))

    def shot_table(
        self, number: str, dataset: Any, tasks: Sequence[Task], published: dict[str, Any]
    ) -> Item:
        def row(norm: str, measure: str = "score", **given: Any) -> dict[str, Cell]:
            paper = _Paper(self.tier.untuned()) if given else self
            cells = {task_name(task): paper.task(dataset, task, norm, **given) for task in tasks}
            return {name: replace(cell, measure=measure) for name, cell in cells.items()}

        others = part.other_baselines if (part := self.tier.shot.get(dataset)) else {}
        rows = {
            "Source only": row("bn", "before"),
            "LSTM-Affine without SHOT": row("lstm-affine", "before"),
            **{name: row("bn", **given) for name, given in others.items()},
            **{name: row(norm) for name, norm in NORMS.items()},
        }
        rows = {name: _published(cells, published.get(name)) for name, cells in rows.items()}
        notes = ["The published source-only row is from SHOT's own code.", RECONSTRUCTION]
        title = f"Accuracy on {dataset}, under SHOT"
        return Item(number, title, rows, notes + self.differences(dataset))

    def ablations(self) -> Item:
        def row(norm: str, **given: Any) -> dict[str, Cell]:
            few_shot = [self.episodes(dataset, norm, given) for dataset in self.tier.few_shot]
            cells = {"few-shot": Cell(few_shot, self.tier.seeds)}
            for dataset in ("digits", "office31"):
                part = self.tier.shot.get(dataset)
                tasks = (part.ablation_tasks or part.tasks) if part else ()
                runs = [self.transfer(dataset, task, norm, **given) for task in tasks]
                cells[dataset] = Cell(runs, self.tier.seeds)
            return cells

        rows = {
            "full": row("lstm-affine"),
            "no memory": row("lstm-affine", memory="no-memory"),
            "no hidden state": row("lstm-affine", memory="no-hidden"),
            "MetaAFN": row("metaafn"),
            "BN": row("bn"),
        }
        rows = {name: _published(cells, TABLE_4.get(name)) for name, cells in rows.items()}
        notes = ["Each ablation is trained afresh.", RECONSTRUCTION]
        notes.append(f"Few-shot is the mean over {', '.join(self.tier.few_shot)}.")
        for dataset, part in self.tier.shot.items():
            tasks = ", ".join(map(task_name, part.ablation_tasks or part.tasks))
            notes.append(f"For {dataset} it is the mean over {tasks}.")
        notes += self.differences(*FEW_SHOT, "digits", "office31")
        return Item("4", "Ablations", rows, notes)

    def variants(self, name: str, title: str, variants: dict[str, Values]) -> Item:
        rows = {
            label: {d: self.episodes(d, "lstm-affine", given) for d in self.tier.few_shot}
            for label, given in variants.items()
        }
        return Item(name, title, rows, self.differences(*FEW_SHOT))

    def test_time_switches(self) -> Item:
        switches = {mode: {"test_memory": mode} for mode in ("no-hidden", "no-memory")}
        return self.variants("switches", "Ablations made after training", {"full": {}, **switches})

    def hidden_sizes(self) -> Item:
        sizes: dict[str, Values] = {"64": {"hidden": 64}, "128": {}, "256": {"hidden": 256}}
        return self.variants("hidden", "Few-shot accuracy against the LSTM's size", sizes)

    def leakage(self) -> Item:
        rows = {
            name: {
                f"{dataset}, {trial}": self.episodes(dataset, norm, trial=trial)
                for dataset in self.tier.few_shot
                for trial in ("shuffled", "class-sorted", "noise")
            }
            for name, norm in (NORMS | {"Transductive BN": "tbn"}).items()
        }
        notes = ["The same episodes shuffled, sorted by class, and with noise for queries."]
        notes += ["Chance is 20.", *self.differences(*FEW_SHOT)]
        return Item("leakage", "Can labels be read from the order?", rows, notes)

    def drifting(self, stream: str, agent: str, **settings: Any) -> Cell:
        experiment = Drifting(agent=agent, settings=settings, stream=stream)
        return Cell([experiment], self.tier.seeds, "accuracy")

    def reset_policies(self) -> Item:
        agents: dict[str, tuple[str, Values]] = {
            "never (episode)": ("lstm-affine", {}),
            "at each shift (oracle)": ("lstm-affine-reset", {}),
            "every batch": ("lstm-affine", {"reset_policy": "batch"}),
            "every sample": ("lstm-affine", {"reset_policy": "sample"}),
            "MetaAFN": ("metaafn", {}),
            "BN, trained on the same drift": ("bn-augmented", {}),
        }
        rows = {
            name: with_mean({s: self.drifting(s, agent, **given) for s in DRIFTING_STREAMS})
            for name, (agent, given) in agents.items()
        }
        note = "Streams and checkpoints of `starter`; the seed changes the stream alone."
        return Item("resets", "Accuracy under drift, by when the state is zeroed", rows, [note])

    def cost(self) -> Item:
        rows = {}
        for network, (side, batch) in self.tier.timed.items():
            costs = {
                name: Cost(
                    agent=NORMS[name],
                    settings={"bare_convolutions": True},
                    network=network,
                    side=side,
                    batch=batch,
                )
                for name in ("MetaAFN", "LSTM-Affine")
            }
            rows[f"{network}, {side} px, batch {batch}"] = {
                f"{name} {measure}": Cell([cost], self.tier.seeds, measure, scale=1)
                for name, cost in costs.items()
                for measure in ("time", "parameters")
            }
        note = "Each forward pass is timed next to one of the same network with BatchNorm."
        return Item("cost", "Inference cost, as a multiple of BN's", rows, [note])

    def affines(self) -> Item:
        cell = replace(self.drifting("gradual", "lstm-affine", probe_affines=True), seeds=1)
        note = "The checkpoint and `gradual` stream of `starter`. Means over channels and a batch."
        rows = {"LSTM-Affine": {"gradual": cell}}
        title = "γ and β over a drifting stream"
        return Item("affines", title, rows, [note], figures.affines, tabulated=False)

    def tuning(self) -> list[Item]:
        found = []
        for dataset, part in self.parts():
            rows: dict[str, dict[str, Cell]] = {}
            for norm in part.tuning.chosen:
                for entry in part.tuning.grid:
                    if task := part.tuning.task:
                        cell = Cell([self.transfer(dataset, task, norm, **entry)])
                    else:
                        cell = self.episodes(dataset, norm, entry, tuning=True)
                    rows.setdefault(norm, {})[entry_name(entry)] = replace(cell, seeds=1)
            where = "→".join(part.tuning.task or ["the validation classes"])
            note = f"On {where}. {part.tuning.rule} Ablations inherit the choice."
            if rows:
                found.append(Item(f"tuning-{dataset}", f"Tuning for {dataset}", rows, [note]))
        return found
