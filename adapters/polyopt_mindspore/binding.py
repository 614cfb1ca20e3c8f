"""Which of an optimizer's parameters holds what, and writing those that hold numbers.

`save_checkpoint` reads the parameters without telling the optimizer, so counters and scalar state
are written after every step.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from mindspore import Parameter, Tensor

from polyopt.adapter import (
    CODES,
    KEY,
    Count,
    Dialect,
    Field,
    ParamGroup,
    ParamState,
    Power,
    Precision,
    Scalar,
    Spec,
    Stepper,
    Stored,
    is_shared,
    listing,
    number,
    trainable_spec,
    without_lr,
    working_dtype,
    write_metadata,
)
from polyopt.frameworks.mindspore.layers import MASTER_PREFIX, key_of
from polyopt.frameworks.mindspore.optimizers import STEP
from polyopt.frameworks.mindspore.state_dict import AT_REST, OWN_RATE, layout_of
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, dtypes
from polyopt_mindspore.groups import Groups
from polyopt_mindspore.parts import shards_parameters

serial_numbers = itertools.count()  # The parameters of one graph need distinct names.
_NO_NORM = -1.0
_COMPACT = ("bfloat16", *CODES)


class Number(NamedTuple):
    """A parameter that is filled with one number."""

    parameter: Parameter
    field: Field
    slot: ParamState


def new_parameter(spec: Spec, name: str, weight: Parameter | None = None) -> Parameter:
    """Return zeros that take no memory until they are written, as a placeholder never is.

    The compiler divides a weight's state with it only if that state was cloned from the weight.
    """
    if weight is not None and spec.shape == weight.shape and shards_parameters():
        parameter = weight.clone("zeros")
        parameter.name, parameter.requires_grad = name, False
        parameter.init = parameter.init_mode = None
    else:
        parameter = Parameter(Tensor(0.0), name=name, requires_grad=False)
    narrow = spec.dtype == "bfloat16"
    parameter.assign_value(
        BACKEND.empty(spec, None) if narrow else Tensor.from_numpy(np.zeros(*spec))
    )
    parameter.param_info.parameter_shape = spec.shape
    return parameter


class Binding:
    """`parameters` maps each key of the optimizer's checkpoint to its parameter."""

    def __init__(
        self,
        stepper: Stepper,
        groups: Groups,
        dialect: Dialect | None,
        parameters: dict[str, Parameter],
    ) -> None:
        self.stepper, self.groups, self.parameters = stepper, groups, parameters
        self.dialect = dialect
        self.global_step, self.record = parameters.get(STEP.key), parameters.get(KEY)
        self.resting: set[ParamState] = set()
        self.chose_masters = False  # whether it has them only because it cannot round at random
        self.is_in_graph = False  # whether a graph was compiled with its parameters
        self._recorded: object = None
        self._norm: Parameter | None = None
        self._weights = [slot.param for slot in groups.slots]
        self.bind(groups.batches())

    def bind(self, batches: Sequence[ParamGroup]) -> None:
        """Point the slots at the parameters that hold the state of their present rules."""
        layouts = {
            slot: layout_of(batch.rule, self.dialect, trainable_spec(BACKEND, slot))
            for batch in batches
            for slot in batch.parameters
        }
        keyed = {
            key_of(each.entry, slot.name): (each, slot)
            for slot, layout in layouts.items()
            for each in layout.fields
            if each.entry.key not in self.groups.held_keys
        }
        if missing := keyed.keys() - self.parameters.keys():
            raise ValueError(
                f"These options need the state {listing(sorted(missing))}, and a MindSpore "
                "optimizer's parameters are fixed when it is built. Build a new optimizer."
            )
        self.layouts, self._dtypes = layouts, dtypes(self._weights)
        for slot in layouts:
            self.stepper.follow_cast(slot)
        self.is_compact = any(slot.precision.is_compact for slot in layouts)
        is_random = any(slot.precision.is_random for slot in layouts)
        self.rounds = self.is_compact or (is_random and not self.stepper.master_weights)
        self._structure = [without_lr(batch.rule) for batch in batches]
        self.numbers: list[Number] = []
        self.state_keys: list[str] = []  # all that a checkpoint must hold
        for key, (each, slot) in keyed.items():
            parameter = self.parameters[key]
            if each.sources:
                compact = slot.precision.is_compact and BACKEND.spec(parameter).dtype in _COMPACT
                kept = parameter if compact else _following_cast(parameter, each.spec)
                slot.arrays[each.sources[0]] = kept
            elif isinstance(each.entry, Stored):
                continue  # a placeholder
            elif each.entry is not STEP:
                self.numbers.append(Number(parameter, each, slot))
            if parameter.size:  # `save_checkpoint` leaves out empty tensors.
                self.state_keys.append(key)
        self.state_keys += filter(None, map(self._bind_master, layouts))
        self._stand_ins = _rounding_without_masters(self.groups.slots)
        self._fillers: list[Callable[[float], None]] = [
            BACKEND.filler(each.parameter) for each in self.numbers
        ]
        self._written: list[float | None] = [None] * len(self.numbers)
        self._recorded = None
        self.stepper.invalidate_plan()

    def _bind_master(self, slot: ParamState) -> str | None:
        key, spec = MASTER_PREFIX + slot.name, BACKEND.spec(slot.param)
        cell: Any = self.groups.optimizer
        if not self.stepper.master_weights or working_dtype(spec.dtype) == spec.dtype:
            if self.parameters.pop(key, None) is not None:
                del private.own_parameters(cell)[key]
            slot.master = None
            return None
        if key not in self.parameters:
            master = self.parameters[key] = new_parameter(
                Spec(spec.shape, "float32"), key, slot.param
            )
            BACKEND.write(
                master, BACKEND.borrow(slot.param if slot.master is None else slot.master)
            )
            cell.insert_param_to_cell(key, master, check_name_contain_dot=False)
        slot.master = self.parameters[key]
        return key if slot.param.size else None

    def fits(self, batches: Sequence[ParamGroup]) -> bool:
        """Whether the model was not cast, and no option has changed which state a rule keeps."""
        if dtypes(self._weights) != self._dtypes:
            return False
        structure = [without_lr(batch.rule) for batch in batches]
        if structure != self._structure:
            for batch in batches:
                for slot in {slot.param.shape: slot for slot in batch.parameters}.values():
                    if (
                        layout_of(batch.rule, self.dialect, trainable_spec(BACKEND, slot))
                        != self.layouts[slot]
                    ):
                        return False
            self._structure = structure
        return True

    def publish(self, batches: Sequence[ParamGroup]) -> None:
        """Write whatever has changed of the counters, the scalar state and our own entry."""
        rules = {slot: batch.rule for batch in batches for slot in batch.parameters}
        latest = max(slot.step for slot in rules)
        if self.global_step is not None:
            # This comes first because it waits for queued operations, which fillers do not.
            BACKEND.write(self.global_step, self.groups.position)
        for index, (_, each, slot) in enumerate(self.numbers):
            if slot.scalars or not isinstance(each.entry, Scalar):
                step = latest if is_shared(each.entry) else slot.step
                value = number(each, rules[slot], step, dict(slot.scalars))
                if value != self._written[index]:
                    self._fillers[index](value)
                    self._written[index] = value
        if self.record is not None:
            self._publish_record(self.record, batches)

    def shows_no_progress(self) -> bool:
        """Whether there are numbers that each step changes, and all are as they were written."""
        moving = [
            (BACKEND.borrow(each.parameter), written)
            for each, written in zip(self.numbers, self._written, strict=True)
            if isinstance(each.field.entry, Count | Power | Scalar)
        ]
        return bool(moving) and all(
            written is not None and (value == value.dtype.type(written)).all()
            for value, written in moving
        )

    def norm_parameter(self) -> Parameter:
        """Return where graphs leave the gradients' norm. No checkpoint holds it."""
        if self._norm is None:
            name = f"polyopt_grad_norm_{next(serial_numbers)}"
            self._norm = new_parameter(Spec((), "float32"), name)
            self.forget_norm()
        return self._norm

    def forget_norm(self) -> None:
        """Call this after a step outside the graphs, whose norm is the stepper's."""
        if self._norm is not None:
            BACKEND.write(self._norm, _NO_NORM)

    def grad_norm(self) -> float | None:
        norm = _NO_NORM if self._norm is None else float(BACKEND.borrow(self._norm))
        unknown = norm == _NO_NORM or self.stepper.max_grad_norm is None
        return self.stepper.grad_norm if unknown else norm

    def forget_written(self) -> None:
        """Call this when someone else may have written the numbers."""
        self._written, self._recorded = [None] * len(self.numbers), None

    def _publish_record(self, record: Parameter, batches: Sequence[ParamGroup]) -> None:
        position, resting, rows = self.groups.position, self.resting, []
        stand_ins = self._stand_ins
        for part, batch in zip(self.groups.parts, batches, strict=True):
            rule = without_lr(batch.rule)
            rate = ((OWN_RATE, batch.rule.lr),) if part.group in self.groups.own_rates else ()
            rows += [
                (
                    slot.name,
                    rule,
                    slot.step,
                    (*slot.scalars.items(), *rate, (AT_REST, 1)),
                    *stand_ins.get(slot, (slot.precision, slot.stream)),
                )
                if slot in resting
                else (
                    slot.name,
                    rule,
                    slot.step - position,
                    (*slot.scalars.items(), *rate),
                    *stand_ins.get(slot, (slot.precision, slot.stream)),
                )
                for slot in batch.parameters
            ]
        evaluating = self.stepper.evaluating
        if (rows, evaluating) != self._recorded:
            text = write_metadata(
                [
                    (
                        name,
                        rule,
                        ParamState(
                            step=step, scalars=dict(scalars), precision=precision, stream=stream
                        ),
                    )
                    for name, rule, step, scalars, precision, stream in rows
                ],
                evaluating,
            ).encode()
            if len(text) > record.size:
                raise ValueError(
                    f"The rules of the groups take {len(text)} bytes to record, but the entry "
                    f"{KEY!r} holds {record.size}. Let fewer groups differ in more than their rate."
                )
            padded = np.frombuffer(text.ljust(record.size), np.uint8)
            BACKEND.write(record, padded)
            self._recorded = rows, evaluating


def _rounding_without_masters(
    slots: Sequence[ParamState],
) -> dict[ParamState, tuple[Precision, int]]:
    """Return the precision and the stream that a run with masters records, or nothing without.

    `load_param_into_net` drops masters unseen if the optimizer has none. The run must still learn,
    so it records stochastic rounding, which has no effect where the masters are loaded.
    """
    if all(slot.master is None for slot in slots):
        return {}
    return {
        x: (replace(x.precision, rounding="stochastic"), x.stream or x.precision.stream(at))
        for at, x in enumerate(slots)
    }


def _following_cast(state: Parameter, wanted: Spec) -> Parameter:
    """Give state the type in which its parameter is now computed. Half precision may stay."""
    if working_dtype(BACKEND.spec(state).dtype) != wanted.dtype:
        state.assign_value(Tensor(BACKEND.borrow(state).astype(wanted.dtype)))
    return state
