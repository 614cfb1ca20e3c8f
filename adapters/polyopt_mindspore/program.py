"""Write the script of a whole step in MindSpore's operations: schedules, counts, norm, updates.

The script holds the Parameters and calls what polyopt's compiler printed, or a native operator.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mindspore
import numpy as np
from mindspore import Parameter, Tensor

from polyopt import Rule
from polyopt.adapter import (
    HOST,
    MASTER,
    Array,
    Count,
    Field,
    ParamState,
    Power,
    Scalar,
    Spec,
    first_constants,
    is_shared,
    print_clipping,
    print_function,
    working_dtype,
)
from polyopt.frameworks.mindspore.counters import INCREMENT, advance_for, own_step
from polyopt.frameworks.mindspore.operators import Operator, Setup, operator_for
from polyopt.frameworks.mindspore.state_dict import fields_by_key
from polyopt_mindspore.backend import BACKEND, device
from polyopt_mindspore.groups import Hyperparameter, LiveGroup
from polyopt_mindspore.operators import Gradient, UpdateWriter, printed_update
from polyopt_mindspore.script import OPERATIONS, Script, listed
from polyopt_mindspore.state import Binding, rules_by_state


class GradientSpec(NamedTuple):
    """What a program knows of a gradient. The shape of a sparse one is not used."""

    shape: tuple[int, ...]
    dtype: str
    sparse: bool = False


GradientSpecs = tuple[GradientSpec | None, ...]


def graph_obstacle(binding: Binding) -> str | None:
    """Return why no graph can take this optimizer's step, or None if one can."""
    groups, frozen = binding.groups, binding.groups.frozen()
    clipped = binding.stepper.max_grad_norm is not None
    for group in groups.current():
        stepped = [x for x in group.parameters if x not in frozen and x.param.size]
        layouts = {BACKEND.spec(state.param): binding.layouts[state].state for state in stepped}
        try:
            inputs = tuple(groups.graph_inputs(group))
            for param, layout in layouts.items():
                state = dict(layout.arrays) | dict.fromkeys(layout.scalars, Spec((), "float32"))
                printed_update(group.rule, param, state, group.preprocessing, inputs, clipped)
        except TypeError as obstacle:  # Only printing a rule shows whether it can be printed.
            return str(obstacle)
    return None


class StepProgram:
    """The script of a step for gradients of these shapes and dtypes.

    Attributes:
        script: Its lines, the things that they refer to, and the numbers that may change.
        tensors: The weights and the state that it writes.
        engines: What `optimizer.engines` shows after such a step.
    """

    def __init__(self, binding: Binding, gradient_specs: GradientSpecs) -> None:
        states = binding.groups.states
        if len(gradient_specs) != len(states):
            raise ValueError(
                f"Expected a tuple of {len(states)} gradients, one for each of "
                f"optimizer.parameters, but got {len(gradient_specs)}."
            )
        self.binding, self.gradient_specs, self.script = binding, gradient_specs, Script()
        self._native = not binding.groups.can_skip  # A drop-in counts as its class does.
        self._frozen = binding.groups.frozen()
        self._places = {state: at for at, state in enumerate(states)}
        self._inputs: dict[Hyperparameter, str] = {}
        self._steps: dict[int, str] = {}
        self._count = binding.global_step  # the Parameter from which updates take the step count
        self._powers: dict[str, str] = {}  # a drop-in's beta powers, for its operator
        self._flagged: set[ParamState] = set()  # An operator writes their first-step flag.
        self._engines: set[str] = set()

        groups = binding.groups.current()
        self._write(groups)
        self.engines = tuple(sorted(self._engines))
        self.has_eval_mode = any(type(group.rule).to_eval is not Rule.to_eval for group in groups)
        self.tensors = [state.param for state in states]
        for state in states:
            if state not in self._frozen:
                self.tensors += [x for x in (*state.arrays.values(), state.master) if x is not None]
        # A compiled graph keeps to the memory that it first saw, even after `set_data`.
        # The compiler's own slicing comes before that.
        held = [] if binding.is_divided else [binding.global_step, *self.tensors]
        self._addresses = BACKEND.addresses(held)

    def structure(self) -> object:
        """Return what two programs must share for one compiled graph to serve both."""
        return self.script.structure(), self._addresses

    def _write(self, groups: Sequence[LiveGroup]) -> None:
        binding, rules = self.binding, rules_by_state(groups)
        self.script.number(binding.stepper.evaluating, "bool")  # `GraphStep` expects it first.
        # Schedules see the count from before the step, and all else sees the new one.
        inputs = [
            {name: self._input(each) for name, each in binding.groups.graph_inputs(group).items()}
            for group in groups
        ]
        self._increment(binding.global_step)
        self._advance_shared_numbers(rules)
        max_norm = binding.stepper.max_grad_norm
        factor = None if max_norm is None else self._clipping_factor(groups, max_norm)
        for group, group_inputs in zip(groups, inputs, strict=True):
            in_step = defaultdict(list)
            for state in self._stepped(group):
                in_step[state.step, tuple(state.scalars.items())].append(state)
            for states in in_step.values():
                self._update(group, states, group_inputs, factor)
        for key, (field, state) in binding.numbers.items():
            if not (is_shared(field.entry) or state in self._frozen or state in self._flagged):
                self._advance(binding.parameters[key], field, rules[state], state)
        if binding.is_divided:
            self._use_all_numbers()

    def _use_all_numbers(self) -> None:
        """The parallel compiler fails on a Parameter that a graph names and then does not use."""
        script, count = self.script, self.binding.global_step
        zero = script.hold(_constant(0, BACKEND.spec(count)))
        named = listed([*script.number_names(), *self._inputs.values()])
        script.do(f"assign_add({script.hold(count)}, depend({zero}, {named}))")

    def _stepped(self, group: LiveGroup) -> list[ParamState]:
        return [x for x in group.parameters if x not in self._frozen and x.param.size]

    def _call(self, function: Callable[..., Any], values: Sequence[str], dtype: str) -> str:
        """Call a pure function of one-element tensors, and name its only result."""
        printed = self.script.hold(_printed(function, len(values), dtype))
        return self.script.let(f"{printed}({listed(values)}, ())[0]")

    def _input(self, hyperparameter: Hyperparameter) -> str:
        """Name a hyperparameter's value in this step, as a 0-d float32 tensor."""
        if hyperparameter not in self._inputs:
            script, source = self.script, hyperparameter.source
            if type(source) is float:
                value = script.number(source, "float32")
            elif not hyperparameter.is_scheduled:
                value = script.hold(source)
            else:
                held, position = script.hold(source), script.hold(self.binding.global_step)
                is_list = hyperparameter.is_list
                value = f"gather({held}, {position}, 0)" if is_list else f"{held}({position})"
                value = script.let(f"reshape(astype({value}, float32), ())")
            self._inputs[hyperparameter] = value
        return self._inputs[hyperparameter]

    # Counts, beta powers and flags.

    def _step(self, state: ParamState) -> str:
        """Name the number of the step that a parameter is taking. A drop-in has only one count."""
        count = self.script.hold(self._count)
        if self._native:
            return count
        if state.step not in self._steps:
            offset = self.script.number(state.step - self.binding.groups.position, "int32")
            self._steps[state.step] = self._call(own_step, [count, offset], "int32")
        return self._steps[state.step]

    def _increment(self, count: Parameter) -> None:
        script = self.script
        target, one = script.hold(count), script.hold(_constant(1, BACKEND.spec(count)))
        script.do(f"assign_add({target}, {one})")

    def _advance_shared_numbers(self, rules: dict[ParamState, Rule]) -> None:
        active = [state for state in rules if state not in self._frozen]
        if not active:
            return
        latest = max(active, key=lambda state: state.step)
        for key, (field, state) in self.binding.numbers.items():
            if is_shared(field.entry):
                parameter = self.binding.parameters[key]
                value = self._advance(parameter, field, rules[state], latest)
                if self._native and isinstance(field.entry, Power):
                    self._powers[key] = value
                elif self._native and isinstance(field.entry, Count):
                    self._count = parameter  # The class computes with this one.

    def _advance(self, parameter: Parameter, field: Field, rule: Rule, counted: ParamState) -> str:
        """Write and name a number's value after this step, by the step count of `counted`."""
        script, target = self.script, self.script.hold(parameter)
        advance = advance_for(field.entry, rule, self._native)
        if advance is INCREMENT:
            self._increment(parameter)
        if advance is None or advance is INCREMENT:
            return target
        values = []
        for each in advance.inputs:
            if each == "old":
                values.append(target)
            elif each == "step":
                step = f"reshape({self._step(counted)}, ())"
                values.append(f"astype({step}, float32)" if advance.function else step)
            elif advance.function:
                values.append(script.number(float(each), "float32"))
            else:
                values.append(script.hold(_constant(each, Spec((), "float32"))))
        value = self._call(advance.function, values, "float32") if advance.function else values[0]
        if "old" not in advance.inputs:  # The value does not have the Parameter's form yet.
            shape, dtype = BACKEND.spec(parameter)
            value = script.let(f"astype({value}, {script.hold(getattr(mindspore, dtype))})")
            if shape and self.binding.is_divided:  # The shape may be that of a slice by then.
                value = f"add(multiply({target}, {script.number(0.0, dtype)}), {value})"
            elif shape:
                value = f"broadcast_to({value}, {shape})"
        script.do(f"assign({target}, {value})")
        return value

    # Gradients.

    def _gradient_spec(self, state: ParamState) -> GradientSpec:
        spec = self.gradient_specs[self._places[state]]
        if spec is None:
            raise ValueError(
                f"Parameter {state.name!r} has no gradient, and a graph cannot skip it. Pass "
                "zeros, or set its requires_grad to False before compiling."
            )
        self.binding.stepper.check_sparse(state, spec.sparse)
        known = min(spec.shape, default=0) >= 0  # A graph may leave lengths open.
        shapes = [state.param.shape]
        if self.binding.is_divided:  # The compiler reads a graph with the whole shapes.
            shapes.append(tuple(state.param.param_info.parameter_shape))
        if known and not spec.sparse and spec.shape not in shapes:
            raise ValueError(
                f"The gradient of parameter {state.name!r} must have shape {state.param.shape}, "
                f"but has {spec.shape}. Check that it belongs there."
            )
        return spec

    def _gradient(self, state: ParamState, lazy: bool) -> Gradient:
        at, spec = self._places[state], self._gradient_spec(state)
        if not spec.sparse:
            return Gradient(at, spec.dtype)
        dtype = working_dtype(BACKEND.spec(state.param).dtype)
        values, rows = f"astype(grads[{at}].values, {dtype})", f"grads[{at}].indices"
        if lazy:
            return Gradient(values, dtype, rows)
        return Gradient(f"densify({values}, {rows}, {state.param.shape[0]})", dtype)

    def _clipping_factor(self, groups: Sequence[LiveGroup], max_norm: float) -> tuple[str, str]:
        """Measure the gradients' norm. Name the factor that clips them, and return its dtype."""
        script, given = self.script, filter(None, self.gradient_specs)
        dtype = "float64" if any(spec.dtype == "float64" for spec in given) else "float32"
        by_scale: dict[float, list[int | str]] = defaultdict(list)
        for group in groups:
            for state in self._stepped(group):
                at, spec = self._places[state], self._gradient_spec(state)
                grad: int | str = at
                if spec.sparse:
                    grad = f"summed_once(astype(grads[{at}].values, {dtype}), grads[{at}].indices)"
                elif spec.dtype != dtype:
                    grad = f"astype(grads[{at}], {dtype})"
                by_scale[group.preprocessing.loss_scale].append(grad)
        graph = print_clipping(list(by_scale) or [1.0], dtype)
        squares = [f"add_all(each(squared_norm, {script.gradients(x)}))" for x in by_scale.values()]
        values = listed([script.number(max_norm, dtype), *(squares or [script.number(0.0, dtype)])])
        numbers = listed(script.number(each, dtype) for each in graph.numbers)
        found = script.let(f"{script.hold(graph.function(OPERATIONS))}({values}, {numbers})")
        norm = script.hold(self.binding.norm_parameter())
        script.do(f"assign({norm}, astype({found}[0], float32))")
        return script.let(f"{found}[1]"), dtype

    # Updates.

    def _own_entries(self, state: ParamState) -> dict[str, Parameter]:
        """Return the Parameters that belong to one parameter alone, by the prefix of their keys."""
        entries = {}
        for key, field in fields_by_key(state.name, self.binding.layouts[state]).items():
            if is_shared(field.entry):
                continue
            parameter = entries[field.entry.key] = self.binding.parameters[key]
            if field.sources and parameter.shape != field.spec.shape:
                raise ValueError(
                    f"The state {parameter.name!r} of parameter {state.name!r} must have shape "
                    f"{field.spec.shape}, but has {parameter.shape}. Restore it. Nothing was "
                    "updated."
                )
        return entries

    def _in_graph(self, state: ParamState, entries: dict[str, Parameter]) -> ParamState:
        """Return a parameter's state with Parameters for all of it, as a printed update takes it.

        The master weights are among the arrays, and the scalar state is in `counters`.
        """
        layout = self.binding.layouts[state]
        arrays = {key: state.arrays[key] for key in layout.state.arrays}
        if state.master is not None:
            arrays[MASTER] = state.master
        scalars = [field.entry for field in layout.fields if isinstance(field.entry, Scalar)]
        counters = {entry.state: entries[entry.key] for entry in scalars}
        return ParamState(state.param, state.name, arrays=arrays, counters=counters)

    def _start_from_weights(self, rule: Rule, state: ParamState) -> None:
        """Make the first values that follow from the weights, if this is the first step.

        Slices get their values during the compilation or from a load after it, unseen by the host.
        """
        constants, script = first_constants(BACKEND, state, rule), self.script
        keys = tuple(
            key for key in self.binding.layouts[state].state.arrays if key not in constants
        )
        if not keys and state.master is None:
            return
        dtype = working_dtype(BACKEND.spec(state.param).dtype)
        weight = script.let(f"astype({script.hold(state.param)}, {dtype})")
        first = [] if state.master is None else [(state.master, weight)]
        if keys:
            graph = print_function(functools.partial(_first_arrays, rule, keys), 1, dtype)
            numbers = listed(script.number(each, dtype) for each in graph.numbers)
            made = script.let(f"{script.hold(graph.function(OPERATIONS))}(({weight},), {numbers})")
            first += [(state.arrays[key], f"{made}[{at}]") for at, key in enumerate(keys)]
        one = script.hold(_constant(1, Spec((), BACKEND.spec(self._count).dtype)))
        is_first = script.let(f"equal(reshape({self._step(state)}, ()), {one})")
        for tensor, value in first:
            target, stored = script.hold(tensor), BACKEND.spec(tensor).dtype
            script.do(f"assign({target}, where({is_first}, astype({value}, {stored}), {target}))")

    def _operator(
        self, rule: Rule, state: ParamState, grad: Gradient, entries: dict[str, Parameter]
    ) -> Operator | None:
        # Operators compute in the dtype of their tensors, and rules in float32 or wider.
        dtypes = {each.dtype for each in (state.param, *state.arrays.values())}
        if grad.rows is not None or dtypes != {mindspore.float32}:
            return None
        setup = Setup(
            on_cpu=device() == HOST,
            on_ascend=device() == "Ascend",
            native=self._native,
            has_axes=bool(state.param.shape),
            entries={*entries, *self._powers},
        )
        return operator_for(rule, setup)

    def _update(
        self,
        group: LiveGroup,
        states: Sequence[ParamState],
        inputs: dict[str, str],
        factor: tuple[str, str] | None,
    ) -> None:
        """Update parameters of one group that have the same step count and scalar state."""
        grads: dict[ParamState, Gradient] = {}
        entries: dict[ParamState, dict[str, Parameter]] = {}
        by_operator: dict[Operator | None, list[ParamState]] = defaultdict(list)
        for live in states:
            grad, own = self._gradient(live, group.lazy), self._own_entries(live)
            if self.binding.is_divided:
                self._start_from_weights(group.rule, live)
            state = self._in_graph(live, own)
            grads[state], entries[state] = grad, own
            operator = self._operator(group.rule, state, grad, own)
            by_operator[operator].append(state)
            if operator and "stat." in operator.inputs:
                self._flagged.add(live)
        step, step_dtype = functools.partial(self._step, states[0]), BACKEND.spec(self._count).dtype
        writer = UpdateWriter(self.script, group, grads, inputs, step, step_dtype, factor)
        for operator, chosen in by_operator.items():
            if operator is None:
                self._engines.add("foreach")
                writer.with_operations(chosen, self.binding.is_divided)
            else:
                self._engines.add("native")
                writer.with_operator(operator, chosen, entries, self._powers)


def _first_arrays(rule: Rule, keys: Sequence[str], xp: Any, weight: Array) -> list[Array]:
    state = rule.init(xp, weight)
    return [state[key] for key in keys]


@functools.cache
def _printed(function: Callable[..., Any], count: int, dtype: str) -> Callable[..., Any]:
    return print_function(function, count, dtype).function(OPERATIONS)


@functools.cache
def _constant(value: float, spec: Spec) -> Array:
    return Tensor(np.full(spec.shape, value, spec.dtype))
