"""The kernel of an operator that has a lowering. It runs the call, records it or traces it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from hitorch._compat.torch_dispatch import OpOverload, schema_of
from hitorch._errors import UnsupportedOperator
from hitorch._nests import map_leaves
from hitorch._ops.precision import float32_precisions
from hitorch._ops.registry import Lowering
from hitorch._plan.inference import check_in_place_result, infer_results
from hitorch._plan.plan import Plan, draws_randomly
from hitorch._plan.schemas import bind_arguments, writes_to_self
from hitorch._plan.signature import Located, Operands, Role, common_device, plain_number
from hitorch._runtime.aten import AtenKernel, Declined, host_function
from hitorch._runtime.bounds import cannot_fail
from hitorch._runtime.caches import LruCache
from hitorch._runtime.engine import ENGINE
from hitorch._runtime.fallback import run_on_cpu, unsupported
from hitorch._runtime.heat import HOT
from hitorch._runtime.shadows import output_of, shadow_of
from hitorch._runtime.sharded import result_placements, run_sharded
from hitorch._runtime.steps import Step
from hitorch._tensor.deferred import finish_all
from hitorch._tensor.host import Process
from hitorch._tensor.layout import Layout
from hitorch._tensor.overlap import refuse_partial_overlap, refuse_self_overlap
from hitorch._tensor.random import next_word
from hitorch._tensor.tensors import buffer_of, new_tensor, tensor_over
from hitorch._tensor.tracing import ACTIVE, Trace

STEPS: LruCache[Step] = LruCache(capacity=4096)

_NOT_RUN = object()


class Operator:
    """`called` is the operator that torch dispatched: `op`, or the in-place form of `op`."""

    def __init__(self, called: OpOverload, op: OpOverload, lowering: Lowering) -> None:
        self.called, self.op, self.lowering = called, op, lowering
        self._in_place = writes_to_self(called) and not lowering.writes
        self._roles = [
            Role.of(
                called,
                argument,
                lowering,
                is_written=argument.name in lowering.writes or (self._in_place and position == 0),
            )
            for position, argument in enumerate(schema_of(op).arguments)
        ]
        self._role_named = {role.name: role for role in self._roles}
        self._is_pointwise = torch.Tag.pointwise in op.tags
        self._returns_nothing = not schema_of(called).returns
        fn = host_function(called, draws_randomly(op, lowering)) if lowering.is_like_cpu else None
        self._aten = None if fn is None else AtenKernel(called, op, fn, self._roles, self._in_place)
        self._is_update = called.name().startswith(("aten::_foreach_", "aten::_fused_"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.trace is None:
            if ENGINE.is_updating is not self._is_update:
                ENGINE.turn(self._is_update)
            if ENGINE.at_once and self._aten is not None:
                try:
                    return self._aten.run(args, kwargs)
                except Declined:
                    pass
        return self.run_lowering(args, kwargs)

    def run_lowering(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, only_in_xla: bool = False
    ) -> Any:
        if Process.lost_jax:
            return run_on_cpu(self.called, args, kwargs)
        try:
            step, operands = self.prepare(args, kwargs)
            trace = ACTIVE.trace
            if trace is None and not operands.is_sharded:
                return self._defer(step, operands, args, kwargs, only_in_xla)
            plan = step.plan
            if plan.draws:
                operands.host_values.append(next_word(_generator(args, kwargs)))
            shadow = None
            if trace is None:
                shadow = shadow_of(step, operands) if ENGINE.shadows else None
                is_safe = ENGINE.shadows and cannot_fail(self.op, args, kwargs)
                arrays, placements = run_sharded(step, operands, is_safe)
            else:
                arrays = _trace(trace, plan, operands)
                placements = (
                    result_placements(plan, operands.tensors) if operands.is_sharded else []
                )
        except UnsupportedOperator as error:
            return unsupported(self.called, args, kwargs, str(error))
        if shadow is not None and step.updated:
            output_of(step, operands, []).known = shadow
        if self._in_place or self._returns_nothing:
            return None if self._returns_nothing else args[0]
        placed = zip(arrays, placements or [None] * len(arrays), strict=False)

        def wrap(layout: Layout | None) -> torch.Tensor | None:
            array, placement = next(placed)
            return None if layout is None else new_tensor(layout, array, placement)

        results = map_leaves(wrap, plan.layouts)
        if shadow is not None:
            buffer_of(results).known = shadow
        return results

    def _defer(
        self,
        step: Step,
        operands: Operands,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        only_in_xla: bool,
    ) -> Any:
        has_aten = self._aten is not None and not only_in_xla
        may_use_aten = has_aten and ENGINE.uses_aten and not ENGINE.at_once
        if may_use_aten and not step.is_hot:
            step.is_hot = self._aten.use(args, step.nbytes) in HOT  # type: ignore[union-attr]
            if not step.is_hot:
                finish_all("the program left its compiled path")
                results = self._try_aten(args, kwargs)
                # Only now: an operator that raises never gets hot, and may be part of the path.
                ENGINE.at_once = True
                if results is not _NOT_RUN:
                    return results
        if not step.is_traced:
            try:
                step.trace(operands)
            except UnsupportedOperator:
                if may_use_aten and (results := self._try_aten(args, kwargs)) is not _NOT_RUN:
                    return results
                raise
        must_check = bool(step.failures) and not cannot_fail(self.op, args, kwargs)
        if must_check and may_use_aten and not step.plan.draws:
            for located in operands.tensors:
                located.buffer.finish(f"{self.called} checks its arguments")
            if (results := self._try_aten(args, kwargs)) is not _NOT_RUN:
                return results
        if step.plan.draws:
            operands.host_values.append(next_word(_generator(args, kwargs)))
        if must_check:
            step.check(operands)
        buffers = ENGINE.record(step, operands)
        if self._in_place or self._returns_nothing:
            return None if self._returns_nothing else args[0]
        if type(step.plan.layouts) is Layout:
            return tensor_over(buffers[0])
        tensors = map(tensor_over, buffers)
        return map_leaves(lambda layout: layout and next(tensors), step.plan.layouts)

    def _try_aten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        assert self._aten is not None
        try:
            return self._aten.run(args, kwargs)
        except Declined:
            return _NOT_RUN

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Step, Operands]:
        """Check the arguments, and find the step for them."""
        operands = Operands()
        describe = operands.describe
        parts = [self, torch.get_default_dtype(), *map(describe, args, self._roles)]
        for name, value in kwargs.items():
            parts.append((name, describe(value, self._role_named[name])))
        if not self._is_pointwise:
            parts.append(float32_precisions())
        if self.lowering.writes:
            parts.append(_aliasing(operands.tensors))

        step = STEPS.find(key := tuple(parts))
        magnitudes = tuple(operands.magnitudes)
        if step is None or magnitudes not in step.valid_magnitudes:
            step = self._plan(step, key, operands, args, kwargs)
            step.valid_magnitudes.add(magnitudes)
        if self._in_place:
            target = operands.tensors[0]
            for source in operands.tensors[1:]:
                if source.buffer is target.buffer:
                    refuse_partial_overlap(self.called, target.tensor, source.tensor)
        return step, operands

    def _plan(
        self,
        step: Step | None,
        key: tuple[Any, ...],
        operands: Operands,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Step:
        """Check the arguments, and make a step unless there is one for other scalars."""
        described = list(zip(self._roles, key[2 : 2 + len(args)], strict=False))
        for name, description in key[2 + len(args) : 2 + len(args) + len(kwargs)]:
            described.append((self._role_named[name], description))
        arguments = {
            name: map_leaves(_example(self._role_named[name]), value)
            for name, value in bind_arguments(self.op, args, kwargs).items()
        }
        device = common_device(self.op, operands.tensors, arguments.get("device"))
        results = infer_results(self.op, self.lowering, arguments, self.called)
        if self._in_place:
            check_in_place_result(self.called, args[0], results.shape, results.dtype)
            refuse_self_overlap(self.called, args[0])
        if step is not None:
            return step
        plan = Plan(
            self.op,
            self.lowering,
            arguments,
            described,
            operands.tensors,
            results,
            self._in_place,
            device,
        )
        on_host = None if self._aten is None else self._aten.fn
        return STEPS.add(key, Step(plan, self.called, on_host))


def _aliasing(tensors: Sequence[Located]) -> Hashable:
    """Which of the tensors share a storage."""
    buffers = [each[1] for each in tensors]
    if len(set(buffers)) == len(buffers):
        return None
    numbers = {buffer: n for n, buffer in enumerate(buffers)}
    return tuple(map(numbers.get, buffers))


def _generator(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Generator | None:
    found = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
    return next(found, None)


def _example(role: Role) -> Any:
    """A symbolic float is checked at its present value. Only a constant is fixed at it."""
    if role.is_operand and not role.shapes_result:
        return lambda value: value.node.value if isinstance(value, torch.SymFloat) else value
    return plain_number


def _trace(trace: Trace, plan: Plan, operands: Operands) -> list[Any]:
    tensors = operands.tensors
    outputs = plan.compute(
        *(trace.read(tensors[n].buffer) for n in plan.fed),
        *operands.extras(plan.offset),
        # A recomputation may share the gather of a weight with the backward pass.
        is_sharded=operands.is_sharded and not trace.is_recomputing(),
    )
    for n in reversed(plan.written):
        if (array := outputs.pop()) is not None:
            trace.write(tensors[n].buffer, array)
    return outputs
