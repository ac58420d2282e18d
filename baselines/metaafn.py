"""MetaAFN, reconstructed from its description in the LSTM-Affine paper.

Neither its own paper nor its code could be obtained. It is LSTM-Affine's layer, placement and
training, with one ReLU layer in place of the LSTM.
"""

from torch import Tensor, nn

import shiftbench as sb

from .drift_training import GeneratorTraining
from .generated_affine import GeneratedAffine


class InstanceAffine(GeneratedAffine):
    def __init__(self, bn: sb.BatchNorm, hidden: int) -> None:
        super().__init__(bn, hidden)
        self.encoder = nn.Linear(bn.num_features, hidden)

    def encode(self, descriptors: Tensor) -> Tensor:
        return self.encoder(descriptors).relu()


class Training(GeneratorTraining):
    def make_site(self, bn: sb.BatchNorm) -> GeneratedAffine:
        return InstanceAffine(bn, self.hidden)


@sb.register("metaafn")
class MetaAFN(sb.Frozen):
    """γ and β generated from each image alone, with no state (a reconstruction)."""

    Recipe = Training
    adapts = False
    controls = ("bn-augmented",)
