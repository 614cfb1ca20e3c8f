"""Work out on the host what a step made of MindSpore's operations will do."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import mindspore
import numpy as np
from mindspore import Tensor

from polyopt import Rule
from polyopt.adapter import (
    HOST,
    MASTER,
    Array,
    Count,
    FirstStepFlag,
    ParamGroup,
    ParamState,
    Power,
    Scalar,
    Spec,
    is_shared,
    print_clipping,
    working_dtype,
)
from polyopt.frameworks.mindspore.layers import key_of
from polyopt.frameworks.mindspore.operators import Operator, Setup, operator_for
from polyopt_mindspore.backend import BACKEND, device
from polyopt_mindspore.binding import Binding, Number
from polyopt_mindspore.calls import Calls, Member
from polyopt_mindspore.parts import shards_parameters
from polyopt_mindspore.rates import Setting
from polyopt_mindspore.script import OPERATIONS, Script, listed


class Gradient(NamedTuple):
    """What a plan knows of a gradient. The shape of a sparse one is that of its parameter."""

    shape: tuple[int, ...]
    dtype: str
    sparse: bool = False


Gradients = tuple[Gradient | None, ...]


def _check_gradient(slot: ParamState, grad: Gradient | None) -> Gradient:
    if grad is None:
        raise ValueError(
            f"Parameter {slot.name!r} has no gradient, and a graph cannot skip it. Pass zeros, "
            "or set its requires_grad to False before compiling."
        )
    known = min(grad.shape, default=0) >= 0  # A graph may leave lengths open.
    if known and not grad.sparse and grad.shape != slot.param.shape:
        raise ValueError(
            f"The gradient of parameter {slot.name!r} must have shape {slot.param.shape}, but has "
            f"{grad.shape}. Check that it belongs there."
        )
    return grad


class Plan:
    """The script of a step for such gradients, and the tensors that it writes."""

    def __init__(self, binding: Binding, gradients: Gradients) -> None:
        groups = binding.groups
        if len(gradients) != len(groups.slots):
            raise ValueError(
                f"Expected a tuple of {len(groups.slots)} gradients, one for each of "
                f"optimizer.parameters, but got {len(gradients)}."
            )
        self.gradients, self.frozen, self.script = gradients, groups.frozen(), Script()
        self.tensors = [slot.param for slot in groups.slots]
        self._binding, self._native = binding, not groups.skips
        self._places = {slot: index for index, slot in enumerate(groups.slots)}
        self._settings: dict[Setting, str] = {}
        self._steps: dict[int, str] = {}
        self.engines: set[str] = set()
        self._flagged: set[ParamState] = set()  # whose flag an operator writes
        script, batches = self.script, groups.batches()
        self.has_eval_mode = any(type(each.rule).to_eval is not Rule.to_eval for each in batches)
        script.number(binding.stepper.evaluating, "bool")  # It comes first.

        # Schedules see the count from before the step, and all else sees the new one.
        changing = [
            {name: self._setting(each) for name, each in groups.changing(part, batch).items()}
            for part, batch in zip(groups.parts, batches, strict=True)
        ]
        script.do(
            f"assign_add({script.hold(binding.global_step)}, {self._one(binding.global_step)})"
        )
        rules = {slot: each.rule for each in batches for slot in each.parameters}
        active = [slot for slot in rules if slot not in self.frozen]
        latest = max(active, key=lambda slot: slot.step, default=None)
        powers, self._count = {}, binding.global_step
        for each in binding.numbers:
            if is_shared(each.field.entry) and latest is not None:
                value = self._advance(each, rules[each.slot], latest)
                if self._native and isinstance(each.field.entry, Power):
                    powers[each.field.entry.key] = value
                elif self._native and isinstance(each.field.entry, Count):
                    self._count = each.parameter  # The class computes with this one.
        self.max_grad_norm = binding.stepper.max_grad_norm
        factor = None if self.max_grad_norm is None else self._factor(batches, self.max_grad_norm)
        for batch, settings in zip(batches, changing, strict=True):
            alike = defaultdict(list)
            for slot in batch.parameters:
                if slot not in self.frozen and slot.param.size:
                    alike[slot.step, tuple(slot.scalars.items())].append(slot)
            for slots in alike.values():
                step = functools.partial(self._step, slots[0])
                calls = Calls(
                    script, batch, settings, step, BACKEND.spec(self._count).dtype, factor
                )
                self._update(calls, slots, powers)
        for each in binding.numbers:
            slot = each.slot
            if (
                not is_shared(each.field.entry)
                and slot not in self.frozen
                and slot not in self._flagged
            ):
                self._advance(each, rules[slot], slot)
        # A compiled graph keeps to the memory that it first saw, even after `set_data`.
        state = [each for slot in active for each in (*slot.arrays.values(), slot.master)]
        self.tensors += [each for each in state if each is not None]
        self._addresses = BACKEND.addresses([binding.global_step, *self.tensors])

    def structure(self) -> object:
        """Return what two plans must share for one compiled graph to serve both."""
        return self.script.structure(), self._addresses

    def _one(self, like: Array) -> str:
        return self.script.hold(_constant(1, BACKEND.spec(like)))

    def _setting(self, setting: Setting) -> str:
        if setting not in self._settings:
            script, source = self.script, setting.source
            if type(source) is float:
                value = script.number(source, "float32")
            elif isinstance(source, Tensor) and not source.ndim:
                value = script.hold(source)
            else:
                held, position = script.hold(source), script.hold(self._binding.global_step)
                is_list = isinstance(source, Tensor)
                value = f"gather({held}, {position}, 0)" if is_list else f"{held}({position})"
                value = script.let(f"reshape(astype({value}, float32), ())")
            self._settings[setting] = value
        return self._settings[setting]

    def _factor(self, batches: Sequence[ParamGroup], max_norm: float) -> tuple[str, str]:
        """Measure the gradients. Return the factor that clips them, and its type."""
        script, kinds = self.script, filter(None, self.gradients)
        dtype = "float64" if any(each.dtype == "float64" for each in kinds) else "float32"
        by_scale: dict[float, list[int | str]] = defaultdict(list)
        for batch in batches:
            for slot in (s for s in batch.parameters if s not in self.frozen and s.param.size):
                at = self._places[slot]
                grad, wide = (
                    _check_gradient(slot, self.gradients[at]),
                    f"astype(grads[{at}], {dtype})",
                )
                if grad.sparse:
                    wide = f"summed_once(astype(grads[{at}].values, {dtype}), grads[{at}].indices)"
                plain = grad.dtype == dtype and not grad.sparse
                by_scale[batch.preprocessing.loss_scale].append(at if plain else wide)
        graph = print_clipping(list(by_scale) or [1.0], dtype)
        squares = [f"add_all(each(squared_norm, {script.gradients(x)}))" for x in by_scale.values()]
        values = listed([script.number(max_norm, dtype), *(squares or [script.number(0.0, dtype)])])
        numbers = listed(script.number(each, dtype) for each in graph.numbers)
        found = script.let(f"{script.hold(graph.function(OPERATIONS))}({values}, {numbers})")
        script.do(
            f"assign({script.hold(self._binding.norm_parameter())}, astype({found}[0], float32))"
        )
        return script.let(f"{found}[1]"), dtype

    def _step(self, slot: ParamState) -> str:
        """Return the number of the step that a slot is taking. A drop-in has only one count."""
        script, binding = self.script, self._binding
        count = script.hold(self._count)
        if self._native:
            return count
        if slot.step not in self._steps:
            offset = script.number(slot.step - binding.groups.position, "int32")
            self._steps[slot.step] = script.let(f"add({count}, {offset})")
        return self._steps[slot.step]

    def _advance(self, number: Number, rule: Rule, counted: ParamState) -> str:
        """Write a counter's value after this step. Scalar state is the update's to write."""
        script, entry, (shape, dtype) = (
            self.script,
            number.field.entry,
            BACKEND.spec(number.parameter),
        )
        target = script.hold(number.parameter)
        if isinstance(entry, Power):
            base = script.number(entry.base(rule), "float32")
            if self._native:
                value = script.let(f"multiply({target}, {base})")
                script.do(f"assign({target}, {value})")
                return value
            value = f"pow({base}, astype(reshape({self._step(counted)}, ()), float32))"
        elif isinstance(entry, Count):
            if self._native:
                script.do(f"assign_add({target}, {self._one(number.parameter)})")
                return target
            value = f"reshape({self._step(counted)}, ())"
        elif isinstance(entry, FirstStepFlag) and not entry.value(rule, 1):
            value = script.hold(_constant(0, Spec((), "float32")))
        else:
            return target
        value = script.let(f"astype({value}, {script.hold(getattr(mindspore, dtype))})")
        script.do(f"assign({target}, {f'broadcast_to({value}, {shape})' if shape else value})")
        return target

    def _member(self, slot: ParamState, lazy: bool) -> Member:
        binding, place = self._binding, self._places[slot]
        grad, layout = _check_gradient(slot, self.gradients[place]), binding.layouts[slot]
        fields = {each.entry.key: each for each in layout.fields if not is_shared(each.entry)}
        entries = {
            key: binding.parameters[key_of(each.entry, slot.name)] for key, each in fields.items()
        }
        arrays = {key: slot.arrays[key] for key in layout.state.arrays}
        shapes = {key: each.spec.shape for key, each in fields.items() if each.sources}
        for key, shape in shapes.items():
            if entries[key].shape != shape:
                raise ValueError(
                    f"The state {entries[key].name!r} of parameter {slot.name!r} must have shape "
                    f"{shape}, but has {entries[key].shape}. Restore it. Nothing was updated."
                )
        scalars = {
            each.entry.state: entries[key]
            for key, each in fields.items()
            if isinstance(each.entry, Scalar)
        }
        arrays |= {} if slot.master is None else {MASTER: slot.master}
        member = Member(slot.name, slot.param, arrays, scalars, entries, place, grad.dtype)
        if not grad.sparse:
            return member
        dtype = working_dtype(BACKEND.spec(slot.param).dtype)
        values, rows = f"astype(grads[{place}].values, {dtype})", f"grads[{place}].indices"
        if lazy:
            return member._replace(grad=values, grad_dtype=dtype, rows=rows)
        dense = f"densify({values}, {rows}, {slot.param.shape[0]})"
        return member._replace(grad=dense, grad_dtype=dtype)

    def _operator(
        self, batch: ParamGroup, member: Member, powers: Sequence[str]
    ) -> Operator | None:
        # Operators compute in the type of their tensors, and the rules in float32 or wider.
        dtypes = {each.dtype for each in (member.param, *member.arrays.values())}
        if member.rows is not None or dtypes != {mindspore.float32}:
            return None
        entries, has_axes = {*member.entries, *powers}, bool(member.param.shape)
        setup = Setup(device() == HOST, device() == "Ascend", self._native, has_axes, entries)
        return operator_for(batch.rule, setup)

    def _update(self, calls: Calls, slots: list[ParamState], powers: dict[str, str]) -> None:
        chosen: dict[Operator | None, list[Member]] = defaultdict(list)
        for slot in slots:
            member = self._member(slot, calls.batch.lazy)
            operator = self._operator(calls.batch, member, list(powers))
            chosen[operator].append(member)
            if operator and "stat." in operator.inputs:
                self._flagged.add(slot)
        for operator, members in chosen.items():
            self.engines.add("native" if operator else "foreach")
            if operator is None:
                calls.by_operations(
                    members, joining=not shards_parameters()
                )  # Joining would undo that.
            else:
                calls.by_operator(operator, members, powers)


@functools.cache
def _constant(value: float, spec: Spec) -> Any:
    return Tensor(np.full(spec.shape, value, spec.dtype))
