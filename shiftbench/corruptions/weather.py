"""Snow, frost and fog."""

from torch import Tensor

from shiftbench.corruptions.batch import Batch, fade_in
from shiftbench.corruptions.filters import streak, zoom_each
from shiftbench.corruptions.pixels import luma, truncate
from shiftbench.corruptions.textures import frost_texture, plasma


def snow(batch: Batch) -> Tensor:
    return fade_in(batch, _snowfall)


def _snowfall(batch: Batch) -> Tensor:
    field = batch.draws.normal("field", 1, *batch.size)
    field = field.mul_(batch.factor("spread")).add_(batch.factor("mean"))
    field = zoom_each(field, batch.parameter("zoom"))
    flakes = truncate(field * (field >= batch.factor("threshold")) * 255)
    degrees = 90 * batch.draws.host_uniform("angle") - 135
    flakes = streak(flakes, batch.parameter("radius"), batch.parameter("sigma"), degrees)
    whitening = (1.5 * luma(batch.pixels) + 127.5 - batch.pixels).clamp_(min=0)
    scene = whitening.mul_(1 - batch.factor("scene")).add_(batch.pixels)
    return scene.add_(flakes + flakes.flip(2, 3))


def frost(batch: Batch) -> Tensor:
    texture = frost_texture(batch).mul_(batch.factor("texture"))
    return texture.add_(batch.pixels * batch.factor("scene"))


def fog(batch: Batch) -> Tensor:
    thickness = 255 * batch.factor("thickness")
    peak = batch.pixels.amax(dim=(1, 2, 3), keepdim=True)
    fogged = batch.pixels + plasma(batch, batch.parameter("decay")) * thickness
    # The floor matters only for a black image, which stays black.
    return fogged.mul_(peak / (peak + thickness).clamp_(min=1))
