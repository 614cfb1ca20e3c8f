"""The MindSpore Parameters that hold an optimizer's state, kept in agreement with `ParamState`.

MindSpore reads and writes these Parameters without telling the optimizer. `save_checkpoint` reads
them, so counts, scalar state and our metadata are published after every step. `load_param_into_net`
gives them new memory, so their addresses are compared before every step.

A drop-in's keys are the native ones, and without memory keywords so are its shapes and types.
`Optimizer` uses those of the class in `nn` or `experimental.optim` that implements the same update,
or else the rule's own names. It adds the Parameter `polyopt`, which records its rules and step
counts, and so does a drop-in with memory keywords.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mindspore import Parameter, ParameterTuple, Tensor

from polyopt import Rule
from polyopt.adapter import (
    CODES,
    HOST,
    KEY,
    Count,
    Dialect,
    Field,
    ParamState,
    Power,
    Precision,
    Scalar,
    Spec,
    Stepper,
    Stored,
    compact_specs,
    is_shared,
    listing,
    trainable_spec,
    without_lr,
    working_dtype,
)
from polyopt.frameworks.mindspore.optimizers import STEP
from polyopt.frameworks.mindspore.state_dict import (
    encode_metadata,
    encode_numbers,
    fields_by_key,
    layout_of,
    master_key,
    metadata_size,
)
from polyopt_mindspore import private
from polyopt_mindspore.backend import (
    BACKEND,
    compiler_may_slice,
    device,
    dtypes,
    initialize,
    shapes,
    with_fixed_address,
)
from polyopt_mindspore.groups import Groups, LiveGroup
from polyopt_mindspore.parameters import new_parameter
from polyopt_mindspore.shards import is_slice

serial_numbers = itertools.count()  # The Parameters of one graph need distinct names.
_NO_NORM = -1.0
_COMPACT = ("bfloat16", *CODES)


def create_parameters(groups: Groups, dialect: Dialect | None) -> dict[str, Parameter]:
    """Give an `Optimizer` the Parameters for its state and metadata, and return all by key."""
    optimizer, layouts = groups.optimizer, []
    specs: dict[str, Spec] = {}
    weights: dict[str, Parameter] = {}  # for the state that has its weight's shape
    for state, rule in rules_by_state(groups.current()).items():
        layout = layout_of(rule, dialect, trainable_spec(BACKEND, state))
        layouts.append((state.name, layout))
        compact = compact_specs(BACKEND, state, rule)
        for key, field in fields_by_key(state.name, layout).items():
            specs[key] = compact.get(field.sources[0], field.spec) if field.sources else field.spec
            if not is_shared(field.entry) and getattr(field.entry, "shape", "param") == "param":
                weights[key] = state.param
    specs[KEY] = Spec((metadata_size(layouts),), "uint8")
    own = private.own_parameters(optimizer)
    present = {key: own[key] for key in (STEP.key, *groups.option_keys) if key in own}
    specs = {key: spec for key, spec in specs.items() if key not in present}
    if taken := specs.keys() & own.keys():
        raise ValueError(
            f"The optimizer needs the name {listing(sorted(taken))} for its state, but a "
            "parameter has it. Rename that parameter."
        )
    created = {key: new_parameter(spec, key, weights.get(key)) for key, spec in specs.items()}
    optimizer.state = ParameterTuple(created.values())
    return created | present


def parameters_by_key(optimizer: Any) -> dict[str, Parameter]:
    """Return an optimizer's Parameters by their present names and by those they first had."""
    lists = [value for value in vars(optimizer).values() if isinstance(value, list)]
    lists += private.parameter_lists(optimizer)
    loose = [each for values in lists for each in values if isinstance(each, Parameter)]
    named = {each.name: each for each in (*optimizer.get_parameters(), *loose)}
    own = private.own_parameters(optimizer)
    return named | {key: each for key, each in own.items() if each is not None}


def rules_by_state(groups: Sequence[LiveGroup]) -> dict[ParamState, Rule]:
    return {state: group.rule for group in groups for state in group.parameters}


class Binding:
    """Ties each `ParamState` of an optimizer to the Parameters of its state dict.

    State arrays and master weights are the Parameters themselves. Step counts and scalar state are
    Python numbers, which `publish` copies into theirs.

    Attributes:
        parameters: The Parameter under each key of the state dict.
        layouts: How each parameter's state appears there.
        numbers: By key, the fields that are filled with one number, each with its parameter.
        state_keys: The keys that a checkpoint must have.
        skipped: The parameters that missed the last step.
        sliced: The parameters of which the compiler has left this process a slice.
        is_lazy: Whether some weights or state may still be without data.
    """

    def __init__(
        self,
        stepper: Stepper,
        groups: Groups,
        dialect: Dialect | None,
        parameters: dict[str, Parameter],
    ) -> None:
        self.stepper, self.groups, self.parameters = stepper, groups, parameters
        self.dialect = dialect
        self.global_step, self.metadata = parameters.get(STEP.key), parameters.get(KEY)
        self.skipped: set[ParamState] = set()
        self.chose_masters = False  # whether it has them only for lack of stochastic rounding
        self.is_in_graph = False  # whether a graph was compiled with its Parameters
        self.may_be_sliced = compiler_may_slice()
        self.is_divided = False  # whether its steps must hold for slices of any shape
        self.counter_keys: list[str] = []  # of `global_step` and the other shared numbers
        self._norm: Parameter | None = None
        self._weights = [state.param for state in groups.states]
        if self.global_step is not None:
            initialize(self.global_step)
        self.bind()

    # Which Parameter holds what.

    def bind(self, groups: Sequence[LiveGroup] | None = None) -> None:
        """Point each `ParamState` at the Parameters that its present rule needs."""
        groups = groups or self.groups.current()
        layouts = {
            state: layout_of(rule, self.dialect, trainable_spec(BACKEND, state))
            for state, rule in rules_by_state(groups).items()
        }
        fields = {
            key: (field, state)
            for state, layout in layouts.items()
            for key, field in fields_by_key(state.name, layout).items()
            if key not in self.groups.option_keys
        }
        if missing := fields.keys() - self.parameters.keys():
            raise ValueError(
                f"These options need the state {listing(sorted(missing))}, and a MindSpore "
                "optimizer's parameters are fixed when it is built. Build a new optimizer."
            )
        self.layouts, self._dtypes = layouts, dtypes(self._weights)
        self._shapes = shapes(self._weights)
        self.sliced = list(filter(is_slice, layouts)) if self.may_be_sliced else []
        self._rules = [without_lr(group.rule) for group in groups]
        self._rules_with_lr = [group.rule for group in groups]
        for state in layouts:
            self.stepper.follow_cast(state)
        self.is_compact = any(state.precision.is_compact for state in layouts)
        is_random = any(state.precision.is_random for state in layouts)
        self.rounds = self.is_compact or (is_random and not self.stepper.master_weights)
        self.numbers: dict[str, tuple[Field, ParamState]] = {}
        self.state_keys: list[str] = []
        for key, (field, state) in fields.items():
            parameter = self.parameters[key]
            if field.sources:
                if not (state.precision.is_compact and BACKEND.spec(parameter).dtype in _COMPACT):
                    _follow_cast(parameter, field.spec.dtype)
                state.arrays[field.sources[0]] = parameter
            elif isinstance(field.entry, Stored):
                continue  # This is a placeholder, which the rule does not use.
            elif field.entry is not STEP:
                self.numbers[key] = field, state
                if is_shared(field.entry):
                    initialize(parameter)
            if parameter.size:  # `save_checkpoint` leaves out empty tensors.
                self.state_keys.append(key)
        for state in layouts:
            self._bind_master(state)
        self.is_lazy = any(x.has_init for x in (*self._weights, *self.parameters.values()))
        self._recorded_precisions = _precisions_without_masters(self.groups.states)
        self._fillers: list[Callable[[float], None]] = [
            BACKEND.filler(self.parameters[key]) for key in self.numbers
        ]
        self.forget_published()
        self.stepper.invalidate_plan()

    def _bind_master(self, state: ParamState) -> None:
        key, spec = master_key(state.name), BACKEND.spec(state.param)
        optimizer = self.groups.optimizer
        if not self.stepper.master_weights or working_dtype(spec.dtype) == spec.dtype:
            if self.parameters.pop(key, None) is not None:
                del private.own_parameters(optimizer)[key]
            state.master = None
            return
        if key not in self.parameters:
            master = new_parameter(Spec(spec.shape, "float32"), key, state.param)
            source = state.param if state.master is None else state.master
            if not source.has_init:  # Otherwise the first step fills it.
                BACKEND.write(master, BACKEND.borrow(source))
            optimizer.insert_param_to_cell(key, master, check_name_contain_dot=False)
            self.parameters[key] = master
        state.master = self.parameters[key]
        if state.param.size:
            self.state_keys.append(key)

    def initialize(self) -> None:
        """Give lazy weights and state their data, for a step that no compiler is going to slice."""
        if self.is_lazy:
            for parameter in (*self._weights, *self.parameters.values()):
                initialize(parameter)
            self.is_lazy = False
            self.watch()

    def divide(self) -> None:
        """Take every later step as one on slices."""
        self.is_divided = self.may_be_sliced = True
        if self.metadata is not None:  # A parallel run saves only the Parameters with this mark.
            self.metadata.sliced = True

    def was_sliced(self) -> bool:
        """Whether the compiler has sliced weights since the last `bind`."""
        return self.may_be_sliced and shapes(self._weights) != self._shapes

    def follow(self, groups: Sequence[LiveGroup]) -> None:
        """Bind again if the model was cast or sliced, or if an option changed a rule's state."""
        was_cast = dtypes(self._weights) != self._dtypes or self.was_sliced()
        with_lr = [group.rule for group in groups]
        if not was_cast and all(map(operator.is_, with_lr, self._rules_with_lr)):
            return
        rules = list(map(without_lr, with_lr))
        if was_cast or (rules != self._rules and not self._keeps_layouts(groups)):
            self.bind(groups)
            self.watch()
        self._rules, self._rules_with_lr = rules, with_lr

    def _keeps_layouts(self, groups: Sequence[LiveGroup]) -> bool:
        for group in groups:
            one_of_each_shape = {state.param.shape: state for state in group.parameters}
            for state in one_of_each_shape.values():
                layout = layout_of(group.rule, self.dialect, trainable_spec(BACKEND, state))
                if layout != self.layouts[state]:
                    return False
        return True

    def rebind(self) -> None:
        """Overwrite the Parameters from the `ParamState`s, whatever has happened to them."""
        groups = self.groups.current()
        self.bind(groups)
        self.publish(groups)
        self.watch()

    # From the `ParamState`s to the Parameters.

    def publish(self, groups: Sequence[LiveGroup]) -> None:
        """Write whatever has changed of the counts, the scalar state and our metadata."""
        if self.global_step is not None:
            # This comes first because it waits for queued operations, which fillers do not.
            BACKEND.write(self.global_step, self.groups.position)
        if self.numbers:
            values = encode_numbers(self.numbers.values(), rules_by_state(groups))
            for at, value in enumerate(values):
                if value is not None and value != self._published_numbers[at]:
                    self._fillers[at](value)
                    self._published_numbers[at] = value
        if self.metadata is not None:
            self._publish_metadata(self.metadata, groups)
        self._counters = self._read_counters()

    def _publish_metadata(self, metadata: Parameter, groups: Sequence[LiveGroup]) -> None:
        position, skipped, evaluating = self.groups.position, self.skipped, self.stepper.evaluating
        rules = [without_lr(group.rule) for group in groups]
        own_lrs = {
            state: group.rule.lr
            for group in groups
            if group.index in self.groups.own_lrs
            for state in group.parameters
        }
        # Step counts are recorded relative to `global_step`, so most steps change none of this.
        progress = [
            (x.step if x in skipped else x.step - position, x.scalars, x.precision, x.stream)
            for x in self.groups.states
        ]
        described = rules, own_lrs, progress, skipped, evaluating
        if described == self._published_metadata:
            return
        entry = encode_metadata(
            {x: rule for group, rule in zip(groups, rules, strict=True) for x in group.parameters},
            position,
            evaluating,
            metadata.size,
            lazy={x.name for group in groups if group.lazy for x in group.parameters},
            skipped=skipped,
            own_lrs=own_lrs,
            precisions=self._recorded_precisions,
        )
        if entry.size > metadata.size:
            raise ValueError(
                f"The rules of the groups take {entry.size} bytes to record, but the entry {KEY!r} "
                f"holds {metadata.size}. Let fewer groups differ in more than their learning rate."
            )
        BACKEND.write(metadata, entry)
        self._published_metadata: object = described

    def forget_published(self) -> None:
        """Have `publish` write everything, since someone else may have written the Parameters."""
        self._published_numbers: list[float | None] = [None] * len(self.numbers)
        self._published_metadata = None

    # What others have done to the Parameters.

    def watch(self) -> None:
        """Take the Parameters' present memory and counts as those that `was_changed` expects."""
        parameters = self.parameters
        extra = [key for key in (STEP.key, KEY) if key in parameters]
        shared = [key for key, (field, _) in self.numbers.items() if is_shared(field.entry)]
        self.counter_keys = [key for key in (STEP.key, *shared) if key in parameters]
        self._watched = {
            key: with_fixed_address(parameters[key]) for key in (*self.state_keys, *extra)
        }
        self._addresses = [
            0 if each.has_init else BACKEND.view(each).address for each in self._watched.values()
        ]
        self._small = [parameters[key] for key in (*extra, *self.numbers)]
        self._small_addresses = BACKEND.addresses(self._small)
        # Holding on to the counters' memory means that a later load cannot get their addresses.
        self._held = [Tensor(parameters[key]) for key in (*self.counter_keys, *extra)]
        if device() == HOST:
            for parameter in self._watched.values():
                private.mark_unassigned(parameter)
        self._counters = self._read_counters()

    def _read_counters(self) -> list[bytes]:
        return [BACKEND.borrow(self.parameters[key]).tobytes() for key in self.counter_keys]

    def was_changed(self) -> bool:
        """Whether anything was loaded, assigned or sliced from outside, or stepped by a graph."""
        return bool(self.replaced()) or self.counters_changed() or self.was_sliced()

    def counters_changed(self) -> bool:
        return self._read_counters() != self._counters

    def numbers_moved(self) -> bool:
        """Whether a load gave the counts or the metadata new memory. Only the CPU shows that."""
        return BACKEND.addresses(self._small) != self._small_addresses

    def replaced(self) -> dict[str, Parameter]:
        """Return the Parameters that a load or `set_data` has replaced the data of."""
        # Once a run is under way, a load shows in the numbers. The engines check the arrays.
        if self.groups.position and not self.numbers_moved():
            return {}
        addresses = BACKEND.addresses(list(self._watched.values()))
        if addresses == self._addresses:
            return {}
        compared = zip(self._watched.items(), addresses, self._addresses, strict=True)
        return {  # A lazy Parameter had no address, and gets one when it is merely initialized.
            key: x
            for (key, x), new, old in compared
            if old not in (0, new) or private.was_loaded(x)
        }

    def shows_no_progress(self) -> bool:
        """Whether there are numbers that each step changes, and all are as they were published."""
        published = dict(zip(self.numbers, self._published_numbers, strict=True))
        moving = [
            (BACKEND.borrow(self.parameters[key]), published[key])
            for key, (field, _) in self.numbers.items()
            if isinstance(field.entry, Count | Power | Scalar)
        ]
        return bool(moving) and all(
            old is not None and (value == value.dtype.type(old)).all() for value, old in moving
        )

    # The gradients' norm, which a graph can leave only in a Parameter.

    def norm_parameter(self) -> Parameter:
        """Return the Parameter for the norm. No checkpoint holds it."""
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


def _precisions_without_masters(
    states: Sequence[ParamState],
) -> dict[ParamState, tuple[Precision, int]]:
    """Return the precision and the random stream that a run with master weights records.

    `load_param_into_net` silently drops master weights if the optimizer has none. The run must
    still learn, so it records stochastic rounding, which has no effect where they are loaded.
    """
    if all(state.master is None for state in states):
        return {}
    return {
        x: (replace(x.precision, rounding="stochastic"), x.stream or x.precision.stream(at))
        for at, x in enumerate(states)
    }


def _follow_cast(state: Parameter, dtype: str) -> None:
    """Give state the dtype in which its parameter is now computed. Half precision may stay."""
    if working_dtype(BACKEND.spec(state).dtype) != dtype:
        state.assign_value(Tensor(BACKEND.borrow(state).astype(dtype)))
