"""Li et al., "Revisiting Batch Normalization for Practical Domain Adaptation" (2016)."""

from torch import Tensor

import shiftbench as sb


@sb.register("adabn-offline")
class OfflineAdaBN(sb.Frozen):
    """The statistics of the whole target set: AdaBN as published."""

    def setup(self) -> None:
        modules = self.model.modules()
        self.layers = [m for m in modules if isinstance(m, sb.BatchNorm) and m.track_running_stats]
        if not self.layers:
            raise sb.NotApplicable("This agent needs BatchNorm layers that store statistics.")

    def fit(self, images: Tensor) -> None:
        if len(images) < 2:
            return
        # Each layer is measured with the earlier ones already on target statistics.
        for layer in sb.input_moments(self.model, self.layers, images[:1]):
            moments = sb.input_moments(self.model, [layer], images)
            layer.running_mean, layer.running_var = moments[layer]
