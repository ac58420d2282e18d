"""Adapting from one domain to another: SHOT's and LEAD's experiments."""

import math

import numpy as np
import torch

from shiftbench.agents.agent import Agent
from shiftbench.data import ImageSet
from shiftbench.envs.actions import DEFAULT_THRESHOLD, decide, read_scores
from shiftbench.fingerprint import fingerprint
from shiftbench.metrics.measures import h_score
from shiftbench.models.estimation_shift import estimation_shift
from shiftbench.papers.experiment import Experiment, Lab, Measures
from shiftbench.papers.grounds import Digits, Images, Photos, capped

BATCH = 64
UNADAPTED_THRESHOLD = 0.5


class Transfer(Experiment):
    """Its score is the H-score if the target has unknown classes, and else the accuracy."""

    ground: Digits | Photos
    generator_epochs: int | None = None
    most_images: dict[str, int] = {}  # noqa: RUF012
    """Caps on what the `source`, `generator` and `target` epochs show."""
    measures_shift: bool = False

    @property
    def training(self) -> str:
        ground = self.ground.model_dump(mode="json", exclude={"target", "unknown_classes"})
        recipe = self.spec().recipe
        own = self.generator_epochs is None and recipe and recipe.model_dump_json()
        return fingerprint(ground, own)

    def data(self, lab: Lab) -> str:
        return self.ground.data(lab)

    def run(self, lab: Lab, seed: int) -> Measures:
        images = self.ground.images(lab)
        spec = self.spec(training_seed=seed, **self._budgets(images))
        agent = lab.deploy(spec, self.ground.model(lab, images, seed), images.source, seed)
        rng = np.random.RandomState(seed)
        scored = images.scored.select(rng.permutation(len(images.scored)))
        measures: Measures = {}
        if self.measures_shift:
            measures["shift"] = estimation_shift(agent.model, scored.images)
        if spec.mode == "offline":
            measures["before"] = _score(agent, scored, images.classes, UNADAPTED_THRESHOLD)["score"]
            agent.reset()
            unlabelled = scored
            if images.unlabelled is not images.scored:
                unlabelled = images.unlabelled.select(rng.permutation(len(images.unlabelled)))
            agent.fit(torch.from_numpy(unlabelled.images))
        return measures | _score(agent, scored, images.classes, DEFAULT_THRESHOLD)

    def _budgets(self, images: Images) -> dict[str, int]:
        values, caps, source = self.spec().values, self.most_images, len(images.source)
        budgets = {}
        if "epochs" in values:
            budgets["epochs"] = capped(values["epochs"], source, caps.get("source"))
        if "target_epochs" in values:
            epochs = capped(values["target_epochs"], len(images.unlabelled), caps.get("target"))
            budgets["target_epochs"] = epochs
        if self.generator_epochs:
            shown = min(self.generator_epochs * source, caps.get("generator", math.inf))
            budgets["chunks"] = math.ceil(shown / BATCH)
        return budgets


def _score(agent: Agent, scored: ImageSet, classes: int, threshold: float) -> Measures:
    batches = (scored.images[start : start + BATCH] for start in range(0, len(scored), BATCH))
    actions = torch.cat([agent.act({"images": batch}) for batch in batches])
    if not actions.isfinite().all():
        return {"score": 0.0, "diverged": True}
    answers, labels = read_scores(actions, len(scored), classes), scored.labels
    if not (labels == classes).any():
        return {"score": float(np.mean(answers.argmax(1) == labels))}
    predictions = decide(answers, classes, threshold).prediction
    confusion = np.zeros((classes + 1, classes + 1), int)
    np.add.at(confusion, (labels, predictions), 1)
    return {"score": h_score(labels, predictions, classes), "confusion": confusion.tolist()}
