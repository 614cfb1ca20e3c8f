"""Work out on the host what a step made of MindSpore's operations will do."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import mindspore
from mindspore import ops

from polyopt.compiler.traits import traits
from polyopt.dialects.entries import Count, FirstStepFlag, Power, Scalar
from polyopt.dtypes import working_dtype
from polyopt.engines.graph import MASTER, print_update
from polyopt.optimizer import Batch
from polyopt.rule import Rule
from polyopt.slot import Slot
from polyopt.state import Spec
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.binding import Binding, Number, is_shared
from polyopt_mindspore.rates import Setting

# Primitives, since the functions of `ops` are Python that the compiler would have to read.
OPERATIONS = {
    "negative": ops.Neg(),
    "abs": ops.Abs(),
    "sign": ops.Sign(),
    "sqrt": ops.Sqrt(),
    "exp": ops.Exp(),
    "expm1": ops.Expm1(),
    "log": ops.Log(),
    "tanh": ops.Tanh(),
    "logical_not": ops.LogicalNot(),
    "add": ops.Add(),
    "subtract": ops.Sub(),
    "multiply": ops.Mul(),
    "divide": ops.Div(),
    "remainder": ops.FloorMod(),
    "pow": ops.Pow(),
    "matmul": ops.matmul,
    "maximum": ops.Maximum(),
    "minimum": ops.Minimum(),
    "less": ops.Less(),
    "less_equal": ops.LessEqual(),
    "equal": ops.Equal(),
    "not_equal": ops.NotEqual(),
    "logical_and": ops.LogicalAnd(),
    "logical_or": ops.LogicalOr(),
    "where": ops.Select(),
    "reduce_sum": ops.sum,
    "reduce_mean": ops.mean,
    "reduce_max": ops.amax,
    "reduce_min": ops.amin,
    "reshape": ops.Reshape(),
    "broadcast_to": ops.broadcast_to,
    "permute_dims": ops.Transpose(),
    "astype": ops.Cast(),
    "boolean": mindspore.bool_,
    "float16": mindspore.float16,
    "bfloat16": mindspore.bfloat16,
    "float32": mindspore.float32,
    "float64": mindspore.float64,
}
# Run on these, an update shows which of its results may be an input, or a view of one.
_FOLLOWING_MEMORY = dict.fromkeys(OPERATIONS, lambda *operands: False) | dict.fromkeys(
    ("reshape", "broadcast_to", "permute_dims", "astype"), lambda x, _: x
)


class Call(NamedTuple):
    """One parameter's update. The integers are places in the lists of a `Plan`."""

    function: Any
    borrowed: tuple[bool, ...]  # which results must be copied before anything is assigned
    dtype: Any
    lazy: bool
    gradient: int
    name: str
    tensors: tuple[int, ...]  # the parameter, then its state
    step: int
    changing: tuple[int, ...]
    numbers: tuple[int, ...]


class Plan:
    """The structure of a step, apart from the numbers that may change once it is compiled."""

    def __init__(self, binding: Binding) -> None:
        groups = binding.groups
        self.global_step, self.count = binding.global_step, len(groups.slots)
        self.frozen = groups.frozen()
        self.params = [slot.param for slot in groups.slots]
        self.numbers: list[tuple[float, str]] = []
        self.tensors: list[Any] = []
        self.sources: list[Any] = []  # parameters or schedules, or places among the numbers
        self.offsets: list[int] = []  # for each step count: the number to add to `global_step`
        self.calls: list[Call] = []
        self.counts: list[tuple[int, int]] = []  # a tensor, and its step
        self.powers: list[tuple[int, int, int]] = []  # a tensor, its step and its base
        self.flags: list[tuple[int, int]] = []  # a tensor, and its value after any step
        self._made: dict[Hashable, Any] = {}
        self._position = groups.position

        batches = groups.batches()
        self.evaluating = self._number(binding.stepper.evaluating, "bool")
        self.one = self._number(
            1.0, "float32"
        )  # The compiler would drop a product with a constant.
        self.has_eval_mode = any(type(each.rule).to_eval is not Rule.to_eval for each in batches)
        places = {slot: index for index, slot in enumerate(groups.slots)}
        rules = {slot: each.rule for each in batches for slot in each.slots}
        scalars: dict[Slot, dict[str, Any]] = {slot: {} for slot in rules}
        for parameter, field, slot in binding.numbers:
            if isinstance(field.entry, Scalar):
                scalars[slot][field.entry.state] = parameter
        for number, (part, batch) in enumerate(zip(groups.parts, batches, strict=True)):
            changing = groups.changing(part, batch)
            for slot in batch.slots:
                if slot not in self.frozen and slot.param.size:
                    arrays = {key: slot.arrays[key] for key in binding.layouts[slot].state.arrays}
                    state = arrays | scalars[slot]
                    state |= {} if slot.master is None else {MASTER: slot.master}
                    self._add_call(number, batch, changing, slot, places[slot], state)
        active = [slot for slot in rules if slot not in self.frozen]
        latest = max(active, key=lambda slot: slot.step, default=None)
        for each in binding.numbers:
            counted = latest if is_shared(each.field) else each.slot
            if counted is not None and counted not in self.frozen:
                self._add_number(each, rules[each.slot], counted)
        # A compiled graph keeps to the memory that it first saw, even after `set_data`.
        self._addresses = BACKEND.addresses([self.global_step, *self.tensors])

    def _number(self, value: float, dtype: str) -> int:
        self.numbers.append((value, dtype))
        return len(self.numbers) - 1

    def _tensor(self, tensor: Any) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _step(self, slot: Slot) -> int:
        key = "step", slot.step
        if key not in self._made:
            self._made[key] = len(self.offsets)
            self.offsets.append(self._number(slot.step - self._position + 1, "int32"))
        place: int = self._made[key]
        return place

    def _source(self, setting: Setting) -> int:
        if setting not in self._made:
            source = setting.source
            self._made[setting] = len(self.sources)
            self.sources.append(
                self._number(source, "float32") if type(source) is float else source
            )
        place: int = self._made[setting]
        return place

    def _add_call(
        self,
        batch_number: int,
        batch: Batch,
        changing: dict[str, Setting],
        slot: Slot,
        gradient: int,
        state: dict[str, Any],
    ) -> None:
        spec = BACKEND.spec(slot.param)
        dtype = working_dtype(spec.dtype)
        specs: dict[str, Spec] = {key: BACKEND.spec(each) for key, each in state.items()}
        key = batch_number, spec, tuple(specs.items())
        if key not in self._made:
            if batch.lazy and not traits(batch.rule, spec).elementwise:
                raise ValueError(
                    f"'sparse': 'lazy' needs an elementwise rule, but {batch.rule.name} relates "
                    f"the rows of parameter {slot.name!r} to each other. Remove it from the group."
                )
            graph = print_update(
                batch.rule,
                spec,
                specs,
                grad_dtype=dtype,
                treatment=batch.treatment,
                changing=tuple(changing),
                nonzero=changing.keys() - {"lr"},
            )
            numbers = tuple(self._number(each, dtype) for each in graph.numbers)
            borrowed = graph.function(_FOLLOWING_MEMORY)(
                True,
                False,
                False,
                [False] * len(changing),
                [False] * len(numbers),
                [True] * len(specs),
            )
            self._made[key] = graph.function(OPERATIONS), borrowed, numbers
        function, borrowed, numbers = self._made[key]
        tensors = tuple(map(self._tensor, (slot.param, *state.values())))
        sources = tuple(map(self._source, changing.values()))
        self.calls.append(
            Call(
                function,
                borrowed,
                OPERATIONS[dtype],
                batch.lazy,
                gradient,
                slot.name,
                tensors,
                self._step(slot),
                sources,
                numbers,
            )
        )

    def _add_number(self, each: Number, rule: Rule, counted: Slot) -> None:
        entry = each.field.entry
        if isinstance(entry, Count):
            self.counts.append((self._tensor(each.parameter), self._step(counted)))
        elif isinstance(entry, Power):
            base = self._number(entry.base(rule), "float32")
            self.powers.append((self._tensor(each.parameter), self._step(counted), base))
        elif isinstance(entry, FirstStepFlag) and not entry.value(rule, 1):
            self.flags.append((self._tensor(each.parameter), self._number(0.0, "float32")))

    def structure(self) -> object:
        """Return what two plans must share for one compiled graph to serve both."""
        held = [each if type(each) is int else id(each) for each in self.tensors + self.sources]
        dtypes = [dtype for _, dtype in self.numbers]
        writes = self.calls, self.counts, self.powers, self.flags
        return held, self._addresses, dtypes, self.offsets, writes
