"""Marking where gradients stop, since making a graph functional drops `detach` and `no_grad`."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from hitorch._compat.torch_dispatch import OpOverload, schema_of
from hitorch._compat.torch_export import set_grad_enabled
from hitorch._device.inference import leaves
from hitorch._device.schemas import bind_arguments, may_be_written
from hitorch._export.composites import define_mark
from hitorch._ops.registry import aten

SET_GRAD = define_mark("set_grad(bool enabled) -> ()")

_DETACHING = (aten.detach.default, aten.detach_.default, aten.detach_copy.default)
# The position of the subgraph among the arguments. Its operands follow it.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


@dataclasses.dataclass(eq=False)
class _Storage:
    has_gradient: bool
    is_detached: bool = False
    is_written: bool = False


class GradMarks:
    """Inserts `SET_GRAD` into a graph, and notes a write whose gradient that cannot express.

    PyTorch lets a gradient pass through a write that autograd does not see, as if it had not
    happened. In a functional graph, such a write is a new value with no history.
    """

    def __init__(self, module: GraphModule, has_gradient: Sequence[bool]) -> None:
        self.hidden_write: str | None = None
        self._enabled = True
        inputs = [_Storage(each) for each in has_gradient]
        self._mark(module, inputs)
        self.written = [each.is_written for each in inputs]

    def _mark(self, module: GraphModule, operands: Sequence[Any]) -> Any:
        placeholders = module.graph.find_nodes(op="placeholder")
        storages = {node: _Storage(True) for node in placeholders}
        storages.update(zip(placeholders, operands, strict=False))
        for node in list(module.graph.nodes):
            if node.op == "call_function":
                storages[node] = self._visit(module, node, storages)
        module.recompile()
        return torch.fx.map_arg(module.graph.output_node().args[0], storages.get)

    def _visit(self, module: GraphModule, node: Node, storages: dict[Node, Any]) -> Any:
        args: Any = torch.fx.map_arg(node.args, storages.get)
        target: Any = node.target
        name = getattr(target, "__name__", "")
        if target is operator.getitem:
            return args[0][args[1]] if isinstance(args[0], list | tuple) else args[0]
        if target is set_grad_enabled:
            node.target, self._enabled = SET_GRAD, args[0]
        elif name in _REGIONS:
            outer, position = self._enabled, _REGIONS[name]
            if name == "wrap_with_set_grad_enabled":
                self._surround(node, args[0])
                self._enabled = args[0]
            results = self._mark(_subgraph(module, node.args[position]), args[position + 1 :])
            self._enabled = outer
            return results
        elif isinstance(target, OpOverload):
            return self._visit_operator(node, target, storages)
        else:
            for each in node.all_input_nodes:
                if each.op == "get_attr" and isinstance(
                    inner := _subgraph(module, each), GraphModule
                ):
                    self._mark(inner, [])
        return _Storage(self._enabled)

    def _visit_operator(self, node: Node, op: OpOverload, storages: dict[Node, Any]) -> _Storage:
        schema, arguments = schema_of(op), bind_arguments(op, node.args, node.kwargs)
        for argument in filter(may_be_written, schema.arguments if op not in _DETACHING else ()):
            for each in leaves(arguments[argument.name]):
                if isinstance(storage := storages.get(each), _Storage):
                    self._note_write(op, each, storage)
        aliased = None
        if schema.returns and schema.returns[0].alias_info is not None:
            name = next(each.name for each in schema.arguments if each.alias_info is not None)
            aliased = storages.get(arguments[name])
        if isinstance(aliased, _Storage) and (op in _DETACHING or not self._enabled):
            aliased.is_detached = True
        if op in _DETACHING:
            node.target = aten.clone.default if aliased is None else aten.alias.default
            self._surround(node, False)
        if isinstance(aliased, _Storage):
            return aliased
        sources = leaves([storages.get(each) for each in node.all_input_nodes])
        return _Storage(self._enabled and any(getattr(s, "has_gradient", False) for s in sources))

    def _note_write(self, op: OpOverload, written: Node, storage: _Storage) -> None:
        storage.is_written = True
        value = written.meta.get("val")
        if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
            if storage.has_gradient and (storage.is_detached or not self._enabled):
                self.hidden_write = self.hidden_write or str(op)
            storage.has_gradient |= self._enabled

    def _surround(self, node: Node, enabled: Any) -> None:
        with node.graph.inserting_before(node):
            node.graph.call_function(SET_GRAD, (enabled,))
        with node.graph.inserting_after(node):
            node.graph.call_function(SET_GRAD, (self._enabled,))


def _subgraph(module: GraphModule, node: Any) -> Any:
    return operator.attrgetter(node.target)(module)
