"""Running a model's frozen layers once for each record, however often the rest is run."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from fedaudit.data.coded_rows import CodedRows
from fedaudit.federation.layout import Layout
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Array, Bools

MOST_BYTES = 2**29
"""The most bytes of the frozen layers' outputs that one process keeps."""
_BLOCK_VALUES = 2**17
_RANDOM = ("dropout", "rand", "bernoulli", "normal", "stochastic", "drop_path", "multinomial")


@dataclass(frozen=True, eq=False)
class FrozenOutputs:
    """A batch after the frozen layers, which `Network.forward` takes in place of the inputs."""

    values: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Split:
    """A module in two parts, which share its layers: all that is fixed, and the rest."""

    front: nn.Module
    rest: dict[bool, nn.Module]
    """By whether the module is in training mode, which tracing writes into a graph."""


def split(module: nn.Module, layout: Layout) -> Split | None:
    """Cut a module after its frozen layers. Return None if it has none, or cannot be traced."""
    if all(name in layout.by_name for name, _ in module.named_parameters()):
        return None
    try:
        parts = {mode: _parts(module.train(mode), layout) for mode in (True, False)}
    except Exception:  # Tracing fails in many ways, such as on a branch that reads a tensor.
        return None
    fronts = [front for front, _ in parts.values()]
    if fronts[0].code != fronts[1].code or not list(fronts[0].parameters()):
        return None
    return Split(fronts[0], {mode: rest for mode, (_, rest) in parts.items()})


def _parts(module: nn.Module, layout: Layout) -> tuple[fx.GraphModule, fx.GraphModule]:
    graph, fixed = fx.Tracer().trace(module), set[fx.Node]()
    # What is random or moves in training mode counts in both, so that both are cut alike.
    for node in graph.nodes:
        if fixed.issuperset(node.all_input_nodes) and _is_fixed(node, module, layout):
            fixed.add(node)
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    needed = [n for n in graph.nodes if n in fixed and not fixed.issuperset(n.users)]
    carried = [node for node in needed if _is_batch(node, inputs)]
    front, rest = fx.Graph(), fx.Graph()
    copies: dict[fx.Node, Any] = {}
    for node in (node for node in graph.nodes if node in fixed):
        copies[node] = front.node_copy(node, copies.__getitem__)
    front.output(tuple(copies[node] for node in carried))
    copies = {node: rest.placeholder(node.name) for node in carried}

    def copied(node: fx.Node) -> Any:
        if node not in copies:
            copies[node] = rest.node_copy(node, copied)
        return copies[node]

    for node in (node for node in graph.nodes if node not in fixed):
        copied(node)
    return fx.GraphModule(module, front), fx.GraphModule(module, rest)


def _is_fixed(node: fx.Node, module: nn.Module, layout: Layout) -> bool:
    if node.op in ("call_module", "get_attr"):
        if any(f"{name}.".startswith(f"{node.target}.") for name in layout.by_name):
            return False
        layers = (
            module.get_submodule(str(node.target)).modules() if node.op == "call_module" else ()
        )
        return not any(map(_depends_on_mode, layers))
    name = getattr(node.target, "__name__", str(node.target))
    return node.op != "output" and not any(word in name for word in _RANDOM)


def _depends_on_mode(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return layer.running_mean is None
    rate = (
        getattr(layer, "p", None)
        if "Dropout" in type(layer).__name__
        else getattr(layer, "dropout", 0)
    )
    return isinstance(layer, nn.RReLU) or (isinstance(rate, float) and rate > 0)


def _is_batch(node: fx.Node, inputs: list[fx.Node]) -> bool:
    waiting, seen = [node], set[fx.Node]()
    while waiting:
        if (each := waiting.pop()) in inputs:
            return True
        waiting += set(each.all_input_nodes) - seen
        seen.update(each.all_input_nodes)
    return False


@dataclass(eq=False)
class _Kept:
    source: Array
    """Held so that its identity stays its own."""
    values: list[Tensor]
    is_filled: Bools


_kept: OrderedDict[Hashable, _Kept] = OrderedDict()


class FrozenCache:
    """The frozen layers' outputs, run in fixed blocks so that they do not depend on who asks."""

    def __init__(
        self, key: Hashable, run: Callable[[Records], FrozenOutputs], example: FrozenOutputs
    ) -> None:
        self._key, self._run, self._example = key, run, example

    def outputs(self, records: Records) -> FrozenOutputs | None:
        """Return the records' frozen outputs, or None if a whole data set's would not fit."""
        source = records.source
        if len(source) * sum(value[0].nbytes for value in self._example.values) > MOST_BYTES:
            return None
        size, kept = max(4, _BLOCK_VALUES // source[0].size), self._kept_for(source)
        for block in np.unique(records.rows // size).tolist():
            if not kept.is_filled[block]:
                rows = np.arange(block * size, min((block + 1) * size, len(source)))
                whole = Records(source, rows, rows, extra_sources=records.extra_sources)
                for values, own in zip(kept.values, self._run(whole).values, strict=True):
                    values[rows[0] : rows[-1] + 1] = own
                kept.is_filled[block] = True
        return FrozenOutputs(tuple(values[torch.tensor(records.rows)] for values in kept.values))

    def _kept_for(self, source: Array) -> _Kept:
        stored = source.values if isinstance(source, CodedRows) else source
        key = self._key, stored.__array_interface__["data"][0], source.shape
        if key not in _kept:
            values = [v.new_empty((len(source), *v.shape[1:])) for v in self._example.values]
            _kept[key] = _Kept(source, values, np.zeros(len(source), np.bool_))
        _kept.move_to_end(key)
        while sum(v.nbytes for each in _kept.values() for v in each.values) > MOST_BYTES:
            _kept.popitem(last=False)
        return _kept[key]
