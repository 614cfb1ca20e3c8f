"""What every optimizer shares: groups, step counts, master weights and the choice of engine."""

import abc
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.backend import Backend
from polyopt.dtypes import working_dtype
from polyopt.engines.dispatch import Case, Dispatcher, Engine, Gradients, Job
from polyopt.engines.exclusive import Exclusive
from polyopt.engines.roster import Roster
from polyopt.engines.scaling import Guard, Scaling, Unsettled, guard_of
from polyopt.engines.sparse import densify, excerpt, pool
from polyopt.rule import Array, Rule, differences, with_options
from polyopt.slot import Slot, check_state_keys, start, stored_layout
from polyopt.state import Spec, StateLayout
from polyopt.treatment import UNTREATED, Treatment
from polyopt.update import Method, Update


class Group(NamedTuple):
    """Parameters, and the rule that their next step will use."""

    parameters: list[Array]
    rule: Rule


class Batch(NamedTuple):
    """Slots that are stepped alike."""

    rule: Rule
    slots: list[Slot]
    treatment: Treatment = UNTREATED
    lazy: bool = False

    def scaled(self, scale: float) -> "Batch":
        """Return the batch for gradients that are `scale` times too large."""
        scale *= self.treatment.loss_scale
        return self._replace(treatment=dataclasses.replace(self.treatment, loss_scale=scale))


def group_rule(default: Rule, group: Mapping[str, Any], reserved: Iterable[str] = ()) -> Rule:
    """Return the rule of a group dictionary: its own or the default, with its overrides."""
    rule = group.get("rule", default)
    if not isinstance(rule, Rule):
        raise TypeError(f"Expected a rule such as polyopt.AdamW(lr=1e-3), but got {rule!r}.")
    skipped = {"params", "rule", "sparse", *reserved}
    overrides = {key: value for key, value in group.items() if key not in skipped}
    return with_options(rule, overrides) if overrides else rule


def is_lazy(group: Mapping[str, Any]) -> bool:
    """Whether a group dictionary asks to update only the rows of a sparse gradient."""
    setting = group.get("sparse", "dense")
    if setting not in ("dense", "lazy"):
        raise ValueError(f"A group's 'sparse' must be 'dense' or 'lazy', not {setting!r}.")
    return bool(setting == "lazy")


class _Prepared:
    """A roster, and its members sorted by step count and scalar state."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self._whole = Case(roster.members, roster.slots)
        self._parts: dict[tuple[int, ...], Case] = {}

    def by_progress(self) -> Iterable[Case]:
        slots, members = self.roster.slots, self.roster.members
        steps, scalars = [slot.step for slot in slots], [slot.scalars for slot in slots]
        if steps.count(steps[0]) == scalars.count(scalars[0]) == len(slots):
            return [self._whole]
        alike = defaultdict(list)
        for index, key in enumerate(zip(steps, scalars, strict=True)):
            alike[key].append(index)
        self._parts = {
            part: self._parts.get(part) or Case([members[index] for index in part], slots)
            for part in map(tuple, alike.values())
        }
        return self._parts.values()


class Stepper:
    """Steps batches of slots. Everything is checked before anything is written."""

    def __init__(self, backend: Backend, engine: Engine = "auto", threads: int | None = None):
        self.backend = backend
        self.dispatcher = Dispatcher(backend, engine, threads)
        self.exclusive = Exclusive()  # held by whatever changes or reads the slots
        self.evaluating = False
        self.master_weights = False
        # Some native classes keep half-precision state for half-precision parameters.
        self.state_follows_param = False
        # Native checkpoints hold scalar state in float32. Keeping it so makes resuming exact.
        self.float32_scalars = False
        self.allocations = 0  # grows whenever a slot is given new arrays
        self._prepared: dict[Slot, _Prepared] = {}
        self.unsettled: Unsettled | None = None

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return vars(self) | {"_prepared": {}}  # A copy must not write through our pointers.

    def forget_tensors(self) -> None:
        """Call this after replacing a slot's tensors, as opposed to writing into them."""
        self._prepared = {}
        self.allocations += 1

    def prepare_state(self, slot: Slot, rule: Rule) -> None:
        """See that a slot has the state that `rule` needs."""
        backend = self.backend
        layout = stored_layout(backend, slot, rule)
        self._follow_parameter(slot, layout)
        spec = backend.spec(slot.param)
        if self.master_weights and working_dtype(spec.dtype) != spec.dtype:
            if slot.master is None:
                slot.master = backend.empty(Spec(spec.shape, "float32"), slot.param)
                backend.assign(slot.master, slot.param)
                self.allocations += 1
            elif not slot.started:
                backend.assign(slot.master, slot.param)
        stateless = not (slot.arrays or slot.scalars)
        if not slot.started or (stateless and any(layout)):
            start(backend, slot, rule, self.state_follows_param)
            self.allocations += 1
        check_state_keys(slot, rule, layout)

    def _follow_parameter(self, slot: Slot, layout: StateLayout) -> None:
        """Bring state along when the model was moved or cast after the state was made."""
        backend = self.backend
        param = backend.view(slot.param)

        def brought(tensor: Array, dtype: str) -> Array:
            view = backend.view(tensor)
            if (view.device, view.dtype) == (param.device, dtype):
                return tensor
            moved = backend.empty(Spec(view.shape, dtype), slot.param)
            backend.write(moved, backend.borrow(tensor))
            self.allocations += 1
            return moved

        for key in layout.arrays.keys() & slot.arrays.keys():
            dtype, wanted = backend.spec(slot.arrays[key]).dtype, layout.arrays[key].dtype
            stale = self.state_follows_param and dtype != param.dtype
            fits = working_dtype(dtype) == wanted and not stale
            slot.arrays[key] = brought(slot.arrays[key], dtype if fits else wanted)
        if slot.master is not None and working_dtype(param.dtype) == param.dtype:
            slot.master = None
            self.allocations += 1
        elif slot.master is not None:
            slot.master = brought(slot.master, "float32")

    def step(
        self, work: Iterable[tuple[Batch, Sequence[Array]]], scaling: Scaling | None = None
    ) -> None:
        """Update each batch from its gradients. A gradient of None skips its slot.

        After a step with `scaling`, call `settle` before reading a slot's count or scalar state.
        """
        if self.evaluating:
            raise RuntimeError("The optimizer is in eval mode. Call its train() before stepping.")
        with self.exclusive:
            self.settle()
            if scaling is None:
                self._run(work, "update")
            else:
                self._step_scaled(list(work), scaling)

    def settle(self) -> None:
        """Learn whether the GPU skipped the last step, and if so take back its count."""
        if self.unsettled is not None:
            self.unsettled.settle()
            self.unsettled = None

    def _step_scaled(self, work: list[tuple[Batch, Sequence[Array]]], scaling: Scaling) -> None:
        backend = self.backend
        pairs = [pair for batch, given in work for pair in zip(batch.slots, given, strict=True)]
        # Kernels can leave their own work undone, but not new state or the copying of rows.
        started = all(slot.started for slot, grad in pairs if grad is not None)
        dense = not any(backend.sparse([grad for _, grad in pairs if grad is not None]))
        guard = guard_of(backend, scaling) if started and dense else None
        if (guard and self._run(work, "update", guard)) or backend.read(scaling.skip).item():
            return
        scale = 1.0 if scaling.scale is None else backend.read(scaling.scale).item()
        self._run([(batch.scaled(scale), given) for batch, given in work], "update")

    def switch(self, batches: Iterable[Batch], evaluating: bool) -> None:
        """Put the weights for evaluation, or for training, into the parameters."""
        if evaluating != self.evaluating:
            self.settle()
            method: Method = "to_eval" if evaluating else "to_train"
            work = [
                (Batch(batch.rule, batch.slots), [s.param if s.step else None for s in batch.slots])
                for batch in batches
                if getattr(type(batch.rule), method) is not getattr(Rule, method)
            ]
            self._run(work, method)
            self.evaluating = evaluating

    def _run(
        self,
        work: Iterable[tuple[Batch, Sequence[Array]]],
        method: Method,
        guard: Guard | None = None,
    ) -> bool:
        """Return False, with nothing stepped, if some job cannot heed the guard."""
        with self.backend.stepping():
            jobs: list[Job] = []
            afterwards: list[Callable[[], None]] = []
            undo: list[tuple[Slot, Slot]] = []
            in_use: dict[Slot, _Prepared] = {}
            try:
                for batch, given in work:
                    for slots, grads in self._present(batch, given, undo, afterwards):
                        prepared = in_use[slots[0]] = self._prepare(batch.rule, slots, grads, undo)
                        found = Gradients(grads, prepared.roster.grad_addresses)
                        for case in prepared.by_progress():
                            first = case.slots[0]
                            step = first.step + (method == "update")
                            update = Update(
                                batch.rule, step, first.scalars, batch.treatment, method
                            )
                            jobs += self.dispatcher.jobs(update, case, found, guard)
            except BaseException:
                for slot, before in reversed(undo):
                    for field in dataclasses.fields(Slot):
                        setattr(slot, field.name, getattr(before, field.name))
                self.forget_tensors()
                raise
            self._prepared = in_use
            if guard:
                if not (in_use and all(job.guarded for job in jobs)):
                    return False
                stepped = (slot for job in jobs for slot in job.slots)
                self.unsettled = Unsettled(self.backend, guard, stepped)

            advance = int(method == "update")
            for job in jobs:
                scalars = job.run()
                if self.float32_scalars:
                    scalars = tuple([(key, float(np.float32(value))) for key, value in scalars])
                for slot in job.slots:
                    slot.step += advance
                    slot.scalars = scalars
            for prepared in in_use.values():
                self.backend.mark_written(prepared.roster.params)
            for finish in afterwards:
                finish()
        return True

    def _present(
        self, batch: Batch, given: Sequence[Array], undo: list[Any], afterwards: list[Any]
    ) -> list[tuple[list[Slot], list[Array]]]:
        """Return the slots that have a gradient, and those gradients as dense tensors.

        Excerpts are new at every step, so they come apart from the slots whose checks can be kept.
        """
        slots, grads = list(batch.slots), [grad for grad in given if grad is not None]
        if len(grads) < len(slots):
            slots = [slot for slot, grad in zip(slots, given, strict=True) if grad is not None]
        excerpts: tuple[list[Slot], list[Array]] = [], []
        sparse = self.backend.sparse(grads)
        for index in [*itertools.compress(itertools.count(), sparse)][::-1] if any(sparse) else ():
            if batch.lazy:
                slot = slots.pop(index)
                self._prepare_undoably(slot, batch.rule, undo)
                part, values, put_back = excerpt(self.backend, batch.rule, slot, grads.pop(index))
                excerpts[0].append(part)
                excerpts[1].append(values)
                afterwards.append(put_back)
            else:
                grads[index] = densify(self.backend, slots[index], grads[index])
        if not excerpts[0]:
            return [(slots, grads)] if slots else []
        parts, rows, hand_back = pool(self.backend, *excerpts)
        afterwards.insert(0, hand_back)
        return [each for each in ((slots, grads), (parts, rows)) if each[0]]

    def _prepare_undoably(self, slot: Slot, rule: Rule, undo: list[Any]) -> None:
        undo.append((slot, dataclasses.replace(slot, arrays=dict(slot.arrays))))
        self.prepare_state(slot, rule)

    def _prepare(
        self, rule: Rule, slots: list[Slot], grads: list[Array], undo: list[Any]
    ) -> _Prepared:
        prepared = self._prepared.get(slots[0])
        if prepared and prepared.roster.holds(rule, slots, grads):
            return prepared
        for slot in slots:
            self._prepare_undoably(slot, rule, undo)
        return _Prepared(Roster(self.backend, rule, slots, grads))


class Controls(abc.ABC):
    """The methods that every polyopt optimizer has, beside its framework's own."""

    _stepper: Stepper

    @abc.abstractmethod
    def _batches(self) -> list[Batch]:
        """Return the slots with the rules that their next step will use."""

    @abc.abstractmethod
    def _declared_rules(self) -> list[Rule]:
        """Return the rule of each group as the user declared it, at its present rate."""

    @abc.abstractmethod
    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Give these groups their changed rules, or raise and change none."""

    @property
    def groups(self) -> list[Group]:
        """The parameters with their rules, after decay filters and per-parameter settings."""
        return [
            Group([slot.param for slot in batch.slots], batch.rule) for batch in self._batches()
        ]

    @property
    def rule(self) -> Rule:
        """The one rule that all parameters follow, usable in any other framework."""
        first, *others = [batch.rule for batch in self._batches() if batch.slots]
        for other in others:
            found = differences(first, other) or (
                first.lr != other.lr and {"lr": (first.lr, other.lr)}
            )
            if found:
                name, (one, another) = next(iter(found.items()))
                raise ValueError(
                    f"The groups follow different rules ({name} is {one!r} in one and {another!r} "
                    "in another). Read `groups` instead."
                )
        return first

    def set(self, *, group: int | None = None, **options: Any) -> None:
        """Change rule options between steps, in every group or in the one numbered `group`."""
        for name, value in options.items():  # A norm or a rate is often a tensor of one element.
            if hasattr(value, "item") and tuple(value.shape) in ((), (1,)):
                options[name] = value.item()
        rules = dict(enumerate(self._declared_rules()))
        if group is not None and group not in rules:
            raise IndexError(f"group must be between 0 and {len(rules) - 1}, not {group!r}.")
        chosen = rules if group is None else {group: rules[group]}
        self._set_options({at: with_options(rule, options) for at, rule in chosen.items()}, options)

    def eval(self) -> None:
        """Put the evaluation weights into the model, for a rule that keeps two sets."""
        self._stepper.switch(self._batches(), evaluating=True)

    def train(self) -> None:
        """Put the training weights back after `eval`."""
        self._stepper.switch(self._batches(), evaluating=False)
