"""Deploying an agent on a model."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shiftbench.agents.agent import Agent, Recipe, overrides
from shiftbench.agents.loading import open_spec
from shiftbench.agents.spec import AgentName, AgentSpec, parse_agents
from shiftbench.code_state import CodeState
from shiftbench.compute import Device, resolve_device
from shiftbench.data import ImageSet, as_image_set
from shiftbench.errors import InputError
from shiftbench.fast.accelerate import accelerate
from shiftbench.files import data_root
from shiftbench.models.anatomy import device_of, model_fingerprint
from shiftbench.models.checkpoints import Checkpoint
from shiftbench.source_code import class_fingerprint


def make_agent(
    name: AgentName,
    model: nn.Module,
    *,
    device: Device | None = None,
    seed: int = 0,
    source: Any = None,
    **settings: Any,
) -> Agent:
    """An agent that adapts its own copy of `model`, ready for `act`.

    Args:
        name: A registered name, `name:key=value,...`, a `.py` file with one agent, or a class.
        model: Any module that maps float [0,1] NCHW images to logits. It is left unchanged.
        device: By default, where the model is.
        source: A dataset of (image, label) pairs, for agents that need source data. An agent's
            own checkpoint is trained on it at first use, and cached.
        settings: The agent's own, and `window`, `reset_every` or `compile`, which all take.
    """
    specs = parse_agents(name, None, **settings)
    if len(specs) > 1:
        raise InputError(f"{name} registers {[spec.name for spec in specs]}. Name one of them.")
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    spec = specs[0]
    target = device_of(model) if device is None else resolve_device(device)
    needs_source = spec.prepares or spec.recipe is not None
    images = as_image_set(source) if needs_source and source is not None else None
    with open_spec(spec) as loaded:
        weights = None
        if loaded.recipe:
            checkpoint = get_spec_checkpoint(loaded, model, images)
            weights = checkpoint.find_or_train(data_root() / "checkpoints", target)
        if overrides(loaded.agent, "__init__"):
            model = deepcopy(model)  # only the inherited constructor is known to leave it alone
        return deploy(loaded, model, target, seed, images, weights)


def get_spec_checkpoint(spec: AgentSpec, model: nn.Module, source: ImageSet | None) -> Checkpoint:
    """`own_checkpoint`, tied for a user's recipe to the version of its code and values."""
    assert spec.recipe is not None
    checkpoint = own_checkpoint(spec.recipe, model, source)
    if not spec.has_user_recipe:
        return checkpoint

    def read_deployed_state() -> str:
        """Fingerprint the values that the agent can reach other than through `train`."""
        roots, excluded = [spec.agent, spec.recipe], [type(checkpoint.settings).train]  # type: ignore[attr-defined]
        return CodeState(roots, spec.packages, excluded=excluded).fingerprint

    def train(built: nn.Module, images: ImageSet) -> None:
        before = read_deployed_state()
        checkpoint.train(built, images)
        if read_deployed_state() != before:
            raise InputError(
                f"Recipe.train of {spec.name} changed a global variable, a class attribute or the "
                "recipe. A checkpoint holds only the model: store the value on `model`."
            )

    code, state = spec.recipe_version
    return replace(checkpoint, train=train, code=code, state=state)


def own_checkpoint(recipe: Recipe, model: nn.Module, source: ImageSet | None) -> Checkpoint:
    """The checkpoint that `recipe` makes from this source model."""
    checkpoint = _build_checkpoint(recipe, model, source)
    return replace(checkpoint, code=class_fingerprint(type(recipe)))


def _build_checkpoint(recipe: Recipe, model: nn.Module, source: ImageSet | None) -> Checkpoint:
    """Return it without `code`, which loading a known file does not need."""
    kind = type(recipe)
    is_user_recipe = not kind.__module__.startswith("shiftbench.")
    return Checkpoint(
        name=f"{kind.__module__}.{kind.__qualname__}".removeprefix("shiftbench.").lower(),
        settings=recipe,
        seed=recipe.training_seed,
        build=lambda: recipe.build(deepcopy(model).cpu()),
        train=lambda built, images: recipe.train(_sped_up(built, recipe), images),
        source=source,
        parent=model_fingerprint(model),
        users_code=is_user_recipe,
        is_exact=is_user_recipe,
    )


def _sped_up(model: nn.Module, recipe: Recipe) -> nn.Module:
    return accelerate(model) if recipe.accelerated and device_of(model).type == "cpu" else model


def deploy(
    spec: AgentSpec,
    model: nn.Module,
    device: torch.device,
    seed: int,
    source: ImageSet | None,
    weights: Path | None,
) -> Agent:
    """Construct and reset the agent. `weights` is the file of its own checkpoint, if it has one."""
    if spec.prepares and source is None:
        raise InputError(
            f"{spec.name} needs source images. Pass source=, a dataset of (image, label) pairs."
        )
    if spec.recipe and weights:
        model = _build_checkpoint(spec.recipe, model, source).load(weights)
        if spec.frozen:
            spec.recipe.freeze(model)
    source = source if spec.prepares else None
    agent = spec.agent(model, device=device, seed=seed, settings=spec.settings, source=source)
    if type(agent).reset is not Agent.reset:
        agent.reset()
    return spec.wrapping.around(agent)
