"""Schlachter and Yang, "COMET: Contrastive Mean Teacher for Online Source-Free Universal Domain
Adaptation" (IJCNN 2024)."""

from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

import shiftbench as sb

from .learner import Learner, compute_features_and_logits, move_towards
from .objectives import entropy, largest_entropy, mean_where
from .strong_augmentation import augment

PROJECTION = 128
TEMPERATURE = 0.1
SOURCE_BATCH = 128


def uncertainty(logits: Tensor) -> Tensor:
    return entropy(logits) / largest_entropy(logits)


def with_unknown(logits: Tensor, threshold: float) -> Tensor:
    """Adds a column that rises with the uncertainty, and wins exactly above `threshold`."""
    odds = uncertainty(logits) / threshold
    # Up to the threshold, the likeliest class has a probability of at least K^-threshold.
    odds = odds.where(odds > 1, odds * logits.shape[1] ** -threshold)
    return F.normalize(torch.cat([logits.softmax(1), odds[:, None]], 1), p=1)


def contrastive_loss(anchors: Tensor, labels: Tensor, negatives: Tensor) -> Tensor:
    """Draws the anchors of each label together, and pushes all from the negatives."""
    anchors, negatives = F.normalize(anchors), F.normalize(negatives)
    similarity = anchors @ anchors.T / TEMPERATURE
    others = ~torch.eye(len(anchors), dtype=torch.bool, device=anchors.device)
    repulsion = (anchors @ negatives.T / TEMPERATURE).exp().sum()
    terms = ((similarity.exp() * others).sum(1, keepdim=True) + repulsion).log() - similarity
    partners = others & (labels[:, None] == labels)
    return ((terms * partners).sum(1) / partners.sum(1)).mean()


class ClassMeans:
    def __init__(self, classifier: nn.Linear) -> None:
        self.sums = torch.zeros_like(classifier.weight)
        self.counts = torch.zeros_like(self.sums[:, :1])

    def add(self, features: Tensor, labels: Tensor) -> None:
        members = F.one_hot(labels, len(self.sums)).T.to(features.dtype)
        self.sums += members @ features.detach()
        self.counts += members.sum(1, keepdim=True)

    def of(self, labels: Tensor) -> Tensor:
        return self.sums[labels] / (self.counts[labels] + 1e-5)


@sb.register("comet")
class COMET(Learner):
    """A contrastive mean teacher that rejects unknown classes by itself. Source-free (COMET-F)."""

    predicts_per_image = True

    class Settings(sb.Settings):
        lr: Annotated[float, sb.Search(1e-5, 1e-2, log=True)] = Field(default=1e-3, ge=0)
        """For the classifier and the projector; the backbone gets a tenth."""
        entropy_weight: float = Field(default=0.01, ge=0)
        """λ."""
        known_below: float = Field(default=0.25, ge=0, le=1)
        unknown_above: float = Field(default=0.75, ge=0, le=1)
        """The teacher's entropies, as shares of ln K, that give a pseudo-label."""
        reject_above: float = Field(default=0.5, gt=0, le=1)
        rejects: bool = True
        """If false, it answers with K columns, like the other agents."""
        teacher_momentum: float = Field(default=0.999, ge=0, le=1)

        @model_validator(mode="after")
        def _check_order(self) -> Self:
            if self.known_below >= self.unknown_above:
                raise sb.InputError("known_below must be less than unknown_above.")
            return self

    def setup(self) -> None:
        classifier, lr = sb.classifier_of(self.model), self.settings.lr
        self.teacher = sb.copy_model(self.model).requires_grad_(False)
        self.projector = nn.Sequential(
            nn.Linear(classifier.in_features, PROJECTION),
            nn.ReLU(),
            nn.Linear(PROJECTION, PROJECTION),
        ).to(self.device)
        head = [*classifier.parameters(), *self.projector.parameters()]
        in_head = set(head)
        backbone = [p for p in self.model.requires_grad_(True).parameters() if p not in in_head]
        groups = [{"params": head, "lr": lr}, {"params": backbone, "lr": lr / 10}]
        self.optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True, foreach=True)
        self.running_means = ClassMeans(classifier)

    def prototypes(self, features: Tensor, labels: Tensor) -> Tensor:
        self.running_means.add(features, labels)
        return self.running_means.of(labels)

    @torch.no_grad()
    def predict(self, obs: sb.Observation) -> Tensor:
        logits = self.logits(obs)
        return logits.softmax(1) if "support_images" in obs else self._answer(logits)

    def _answer(self, logits: Tensor) -> Tensor:
        if self.settings.rejects:
            return with_unknown(logits, self.settings.reject_above)
        return logits.softmax(1)

    def learn(self, obs: sb.Observation) -> Tensor:
        images, settings = self.images(obs), self.settings
        features, logits = compute_features_and_logits(self, images)
        views, guesses = augment(images, self.generator), self.teacher(images)
        doubt = uncertainty(guesses)
        known, unknown = doubt <= settings.known_below, doubt >= settings.unknown_above
        if known.any():
            contrast = self._contrast(features, views, guesses.argmax(1), known, unknown)
            own_doubt = uncertainty(logits)
            separation = mean_where(known, own_doubt) - mean_where(unknown, own_doubt)
            self.descend(contrast + settings.entropy_weight * separation)
        move_towards(self.teacher.parameters(), self.model.parameters(), settings.teacher_momentum)
        return self._answer(logits.detach())

    def _contrast(
        self, features: Tensor, views: Tensor, labels: Tensor, known: Tensor, unknown: Tensor
    ) -> Tensor:
        labels = labels[known]
        count = len(labels)
        rows = torch.cat([known.nonzero(), unknown.nonzero()])[:, 0]
        plain, viewed = features[rows], sb.features_and_logits(self.model, views[rows])[0]
        anchors = torch.cat([self.prototypes(plain[:count], labels), plain[:count], viewed[:count]])
        negatives = torch.cat([plain[count:], viewed[count:]])
        return contrastive_loss(
            self.projector(anchors), labels.repeat(3), self.projector(negatives)
        )


@sb.register("comet-p")
class COMETWithPrototypes(COMET):
    """COMET whose prototypes are the class means of the source images' features."""

    predicts_per_image = True

    @torch.no_grad()
    def prepare(self, source: sb.ImageSet) -> None:
        classifier = sb.classifier_of(self.model)
        if source.labels.min() < 0 or source.labels.max() >= classifier.out_features:
            raise sb.InputError(
                f"Source labels must index the model's {classifier.out_features} logits."
            )
        self.source_means = ClassMeans(classifier)
        for start in range(0, len(source), SOURCE_BATCH):
            rows = slice(start, start + SOURCE_BATCH)
            images = sb.as_input(source.images[rows], self.device)
            labels = torch.tensor(source.labels[rows], dtype=torch.int64, device=self.device)
            self.source_means.add(sb.features_and_logits(self.model, images)[0], labels)

    def prototypes(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.source_means.of(labels)
