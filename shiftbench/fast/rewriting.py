"""Turning a traced graph into a function that serves every model of the same structure."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import proxy

import torch
from torch import fx, nn
from torch.nn import functional as F

from shiftbench.fast.chunking import is_per_image, run_in_chunks
from shiftbench.fast.layout import in_usual_layout, keeping_layout, subsample, with_usual_gradient
from shiftbench.fast.layout_analysis import get_declared_layout, takes_any_layout
from shiftbench.fast.packed import ConvUnit, PackedLinear, can_pack
from shiftbench.fast.tracing import is_watched

Part = Callable[..., Any]
PartMaker = Callable[[nn.Module], Part]

SUMS = (operator.add, operator.iadd, torch.add)
CHANGE_NOTHING = (operator.getitem, F.pad, getattr)


@dataclass(frozen=True)
class Program:
    run: Callable[[Any, Sequence[Part]], Any]
    makers: Sequence[PartMaker]
    is_channels_last: bool
    """Whether maps keep that layout throughout, and not only between convolutions."""
    is_per_image: bool

    def bound_to(self, model: nn.Module) -> Callable[[Any], Any]:
        parts = [make(model) for make in self.makers]

        def forward(images: Any) -> Any:
            return self.run(images, parts)

        def forward_in_chunks(images: Any) -> Any:
            return run_in_chunks(forward, images) if images.is_cpu else forward(images)

        return forward_in_chunks if self.is_per_image else forward


def rewrite(graph: fx.Graph, model: nn.Module) -> Program:
    return _Rewriter(graph, model).program()


class _Rewriter:
    def __init__(self, graph: fx.Graph, model: nn.Module) -> None:
        self._graph, self._model = graph, model
        self._makers: list[PartMaker] = []
        with graph.inserting_after(next(iter(graph.nodes))):
            self._parts = graph.placeholder("parts")

    def program(self) -> Program:
        per_image = is_per_image(self._graph, self._model)
        for node in self._calls():
            if self._does_nothing(node):
                node.replace_all_uses_with(node.all_input_nodes[0])
                self._graph.erase_node(node)
        any_layout = all(takes_any_layout(self._module(node)) for node in self._calls())
        units = [self._fuse(node) for node in self._calls() if self._is_convolution(node)]
        if any_layout:
            self._go_channels_last(units)
        else:
            self._confine_channels_last(units)
        for node in self._calls():
            packs = self._kind(node) is nn.Linear and not node.kwargs
            make = partial(_linear if packs else _submodule, str(node.target))
            self._replace([node], make, node.args, node.kwargs)
        for node in self._graph.find_nodes(op="get_attr"):
            self._replace([node], partial(_reader, node.target), ())
        return Program(fx.GraphModule({}, self._graph).forward, self._makers, any_layout, per_image)

    def _confine_channels_last(self, units: list[fx.Node]) -> None:
        """Nothing but a unit gets a map or a gradient in that layout."""
        for unit in units:
            for given in unit.args[1:]:
                if isinstance(given, fx.Node) and given not in units:
                    with self._graph.inserting_before(unit):
                        guarded = self._graph.call_function(with_usual_gradient, (given,))
                    unit.replace_input_with(given, guarded)
        for unit in units:
            if not all(user in units for user in unit.users):
                self._pass_through(unit, in_usual_layout)

    def _go_channels_last(self, units: list[fx.Node]) -> None:
        for unit in units:
            if not all(user in units for user in unit.users):
                self._pass_through(unit, keeping_layout)
        for node in self._graph.find_nodes(op="call_function", target=operator.getitem):
            if stride := _stride_of(node.args[1]):
                node.target, node.args = subsample, (node.args[0], stride)
        for node in self._graph.find_nodes(op="call_method", target="view"):
            node.target = "reshape"
        output = self._graph.output_node()
        with self._graph.inserting_before(output):
            output.args = fx.map_arg(
                output.args, lambda node: self._graph.call_function(in_usual_layout, (node,))
            )

    def _fuse(self, conv: fx.Node) -> fx.Node:
        chain, layers, inputs = [conv], [str(conv.target)], list(conv.args)
        if (norm := self._next(chain[-1])) and self._is_norm(norm):
            chain.append(norm)
            layers.append(str(norm.target))
        if total := self._sum_after(chain[-1]):
            inputs += [term for term in total.args if term is not chain[-1]]
            chain.append(total)
        relu = self._next(chain[-1])
        if relu and self._is_relu(relu):
            chain.append(relu)
        return self._replace(chain, partial(_unit, layers, relu in chain), tuple(inputs))

    def _next(self, node: fx.Node) -> fx.Node | None:
        """Its only user, if nothing with an effect runs between them."""
        following = node.next
        while following not in node.users and following.target in CHANGE_NOTHING:
            following = following.next
        return following if list(node.users) == [following] else None

    def _sum_after(self, node: fx.Node) -> fx.Node | None:
        total = self._next(node)
        if not total or total.target not in SUMS or total.kwargs or len(total.all_input_nodes) < 2:
            return None
        first = total.all_input_nodes[0]
        # `first += ...` may go unmade only if `first` is a new tensor that nothing else reads.
        is_private = len(first.users) == 1 and (first.meta.get("unit") or first is node)
        return total if total.target is not operator.iadd or is_private else None

    def _replace(
        self, chain: list[fx.Node], make: PartMaker, args: tuple[Any, ...], kwargs: Any = None
    ) -> fx.Node:
        graph = self._graph
        with graph.inserting_before(chain[-1]):
            part = graph.call_function(operator.getitem, (self._parts, len(self._makers)))
            call = graph.call_method("__call__", (part, *args), kwargs)
        call.meta["unit"] = self._is_convolution(chain[0])
        self._makers.append(make)
        chain[-1].replace_all_uses_with(call)
        for node in reversed(chain):
            graph.erase_node(node)
        return call

    def _pass_through(self, node: fx.Node, function: Part) -> None:
        with self._graph.inserting_after(node):
            result = self._graph.call_function(function, (node,))
        node.replace_all_uses_with(result, lambda user: user is not result)

    def _calls(self) -> list[fx.Node]:
        return list(self._graph.find_nodes(op="call_module"))

    def _module(self, node: fx.Node) -> Any:
        return self._model.get_submodule(str(node.target))

    def _kind(self, node: fx.Node) -> type | None:
        """The class of the module that it calls on one value, unless that was tampered with."""
        if node.op != "call_module" or len(node.args) != 1 or node.kwargs:
            return None
        module = self._module(node)
        # Meta-learning puts plain tensors in the place of parameters.
        rebound = type(module) in (nn.Conv2d, nn.BatchNorm2d) and any(
            isinstance(value, torch.Tensor) for value in vars(module).values()
        )
        return None if rebound or is_watched(module) else type(module)

    def _does_nothing(self, node: fx.Node) -> bool:
        kind = self._kind(node)
        idle = kind is nn.Identity or (kind is nn.Dropout and not self._module(node).training)
        return idle and isinstance(node.args[0], fx.Node)

    def _is_convolution(self, node: fx.Node) -> bool:
        return self._kind(node) is nn.Conv2d and can_pack(self._module(node))

    def _is_norm(self, node: fx.Node) -> bool:
        kind = self._kind(node)
        promises = kind is not None and get_declared_layout(self._module(node))
        return kind in (nn.BatchNorm2d, nn.GroupNorm) or bool(promises)

    def _is_relu(self, node: fx.Node) -> bool:
        return self._kind(node) is nn.ReLU or node.target in (F.relu, torch.relu)


def _stride_of(index: Any) -> int | None:
    """The n of `[:, :, ::n, ::n]`, with which a shortcut without weights halves its map."""
    match index:
        case (_, _, slice(step=int(stride)), _):
            whole, strided = slice(None), slice(None, None, stride)
            return stride if index == (whole, whole, strided, strided) else None
    return None


def _unit(names: Sequence[str], relu: bool, model: nn.Module) -> Part:
    return ConvUnit(*map(model.get_submodule, names), relu=relu)


def _linear(name: str, model: nn.Module) -> Part:
    return PackedLinear(model.get_submodule(name))


def _submodule(name: str, model: nn.Module) -> Part:
    return model.get_submodule(name)


def _reader(name: str, model: nn.Module) -> Part:
    owner, _, attribute = name.rpartition(".")
    # A proxy for the model itself, which its program must not keep alive.
    return partial(getattr, model.get_submodule(owner) if owner else proxy(model), attribute)
