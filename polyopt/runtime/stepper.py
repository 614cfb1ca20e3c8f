"""Check a step, keep its counts and master weights, and have the engines take it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polyopt.compiler.step import Method
from polyopt.model.arrays import Spec, is_half
from polyopt.model.groups import ParamGroup
from polyopt.model.precision import FULL_PRECISION, Precision
from polyopt.model.state import ParamState, Scalars
from polyopt.rule import Array, Rule, has_two_sets_of_weights, with_options
from polyopt.runtime.amp import Guard, LossScale, PendingSkip, guard_of
from polyopt.runtime.backend import Backend
from polyopt.runtime.batch import Work, scaled, skipping_zeros
from polyopt.runtime.clipping import GlobalNorm, checked_max_norm
from polyopt.runtime.dispatch import Dispatcher, Engine, Job
from polyopt.runtime.executors.fused import refuse_capture
from polyopt.runtime.executors.rows import RowStepper
from polyopt.runtime.plan import CheckedTensors, EntangledError, presence
from polyopt.runtime.precision import Precisions
from polyopt.runtime.routes import NeedsHostError
from polyopt.runtime.sharing import Sharing, sharing_slots
from polyopt.runtime.sparse import densify, excerpt, pool
from polyopt.runtime.state import (
    check_state_keys,
    follow_parameter,
    make_counters,
    read_counters,
    start,
    stored_layout,
    write_counters,
)
from polyopt.runtime.unsafe import StepLock


@dataclasses.dataclass
class _Draft:
    """A step that is checked, and not yet written."""

    method: Method
    guard: Guard | None
    jobs: list[Job] = dataclasses.field(default_factory=list)
    kept: list[CheckedTensors] = dataclasses.field(default_factory=list)  # for the next step
    read: list[object] = dataclasses.field(default_factory=list)  # Kernels hold only addresses.
    written: list[Array] = dataclasses.field(default_factory=list)
    afterwards: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    undo: list[tuple[ParamState, ParamState]] = dataclasses.field(default_factory=list)
    # Where slots stood before an earlier batch of this step was taken to have moved them.
    rewind: list[tuple[ParamState, int, Scalars]] = dataclasses.field(default_factory=list)


class Stepper(Precisions):
    """Steps batches of slots. Everything is checked before anything is written."""

    def __init__(
        self,
        backend: Backend,
        engine: Engine = "auto",
        threads: int | None = None,
        max_grad_norm: float | None = None,
        precision: Precision = FULL_PRECISION,
        *,
        master_weights: bool = False,
        state_follows_param: bool = False,
        float32_scalars: bool = False,
    ):
        self.backend = backend
        self.dispatcher = self.engine_choice = Dispatcher(backend, engine, threads)
        self.lock = StepLock()  # held by whatever changes or reads the slots
        self.evaluating = False
        self.precision = precision
        self.max_grad_norm = checked_max_norm(max_grad_norm)
        self._clipping = GlobalNorm(self.dispatcher)
        # Some native classes keep half-precision state for half-precision parameters.
        self.state_follows_param = state_follows_param
        # Native checkpoints hold scalar state in float32. Keeping it so makes resuming exact.
        self.float32_scalars = float32_scalars
        self.master_weights = master_weights
        self.allocations = 0  # grows whenever a slot is given new arrays
        self.engines: tuple[str, ...] = ()  # those that took the last step
        self._checked: list[CheckedTensors] = []
        self._rows = RowStepper(self.dispatcher)
        self._sharing: Sharing | None = None
        self._in_turn = False  # whether batches share memory, and so cannot share a kernel's call
        self._on_host: set[type[Rule]] = set()  # rules that cannot do with counters
        self.pending_skip: PendingSkip | None = None

    def __getstate__(self) -> dict[str, Any]:
        self.synchronize()
        # The first two hold pointers, and the groups are read again.
        return vars(self) | {"_checked": [], "_sharing": None, "_grouped": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "exclusive" not in state:  # Version 0.1.0 pickled fewer attributes.
            old = state["dispatcher"]
            fresh = vars(Stepper(state["backend"], old.engine, old.threads))
            state = fresh | {
                key: state[key] for key in fresh.keys() & state.keys() - {"dispatcher"}
            }
        unclipped = {"max_grad_norm": None, "_clipping": GlobalNorm(state["dispatcher"])}
        vars(self).update(unclipped | {"precision": FULL_PRECISION, "_sharing": None} | state)

    @property
    def grad_norm(self) -> float | None:
        """The norm that the last step measured, if it clipped. This may wait for the device."""
        with self.lock:
            norm = None if self.max_grad_norm is None else self._clipping.norm
            if norm is None or type(norm) is float:
                return norm
            return float(self.backend.borrow(norm).item())

    def invalidate_plan(self) -> None:
        """Call this after replacing a slot's tensors, as opposed to writing into them."""
        self._checked, self._rows, self._in_turn = [], RowStepper(self.dispatcher), False
        self.dispatcher.scratch.forget_state()
        self._sharing = None
        self.allocations += 1

    def prepare_state(self, slot: ParamState, rule: Rule) -> None:
        """See that a slot has the state that `rule` needs."""
        if slot.sharding:  # Its whole has been seen to, and the rule may go by that shape.
            return
        backend = self.backend
        layout = stored_layout(backend, slot, rule)
        if not slot.is_part:
            self.follow_cast(slot)
            self.allocations += follow_parameter(backend, slot, rule, self.state_follows_param)
        spec = backend.spec(slot.param)
        if self.master_weights and is_half(spec.dtype):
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

    def step(
        self,
        work: Iterable[tuple[ParamGroup, Sequence[Array]]],
        scaling: LossScale | None = None,
        whole: Work | None = None,
    ) -> None:
        """Update each batch from its gradients. A gradient of None skips its slot.

        After a step with `scaling`, call `synchronize` before reading a count or scalar state.
        If `work` is a part of a step, or holds shards, clipping goes by the norm of `whole`.
        """
        self.check_training()
        with self.lock:
            self.synchronize()
            work = list(work)
            if self.max_grad_norm is None:
                self._clipping.norm = None
            else:
                factor_for = self._clipping.factor_for
                work = [(replace(batch, factor_for=factor_for), given) for batch, given in work]
            if scaling is None:
                self._run(work, "update", whole=whole)
            else:
                self._step_scaled(work, scaling, whole)

    def check_training(self) -> None:
        if self.evaluating:
            raise RuntimeError("The optimizer is in eval mode. Call its train() before stepping.")

    def synchronize(self) -> None:
        """Learn whether the GPU skipped the last step, and if so take back its count."""
        if self.pending_skip is not None:
            with self.lock:
                if self.pending_skip is not None:
                    self.pending_skip.synchronize()
                    self.pending_skip = None

    def read_counters(self, slots: Iterable[ParamState]) -> None:
        """Bring counts and scalar state up to date where the device keeps them. This waits."""
        read_counters(self.backend, [slot for slot in slots if slot.counters])

    def _step_scaled(self, work: Work, scaling: LossScale, whole: Work | None) -> None:
        backend = self.backend
        pairs = [
            pair for batch, given in work for pair in zip(batch.parameters, given, strict=True)
        ]
        # Kernels can leave their own work undone, but not new state or the copying of rows.
        started = all(slot.started for slot, grad in pairs if grad is not None)
        dense = not any(backend.sparse([grad for _, grad in pairs if grad is not None]))
        guard = guard_of(backend, scaling) if started and dense else None
        if (guard and self._run(work, "update", guard, whole)) or backend.read(scaling.skip).item():
            return
        scale = 1.0 if scaling.scale is None else backend.read(scaling.scale).item()
        work, whole = (
            [(scaled(b, scale), given) for b, given in each] for each in (work, whole or work)
        )
        self._run(work, "update", whole=whole)

    def switch(self, batches: Iterable[ParamGroup], evaluating: bool) -> None:
        """Put the weights for evaluation, or for training, into the parameters."""
        with self.lock:
            if evaluating == self.evaluating:
                return
            self.synchronize()
            method: Method = "to_eval" if evaluating else "to_train"
            work = []
            for rule, slots in ((each.rule, each.parameters) for each in batches):
                if has_two_sets_of_weights(rule):
                    self.read_counters(slots)
                    work.append(
                        (ParamGroup(rule, slots), [s.param if s.step else None for s in slots])
                    )
            self._run(work, method)
            self.evaluating = evaluating

    def _run(
        self, work: Work, method: Method, guard: Guard | None = None, whole: Work | None = None
    ) -> bool:
        """Return False, with nothing stepped, if some job cannot heed the guard."""
        sharing = method == "update" and [x for x in work if x[0].rule.init_shared()]
        if sharing and guard:
            return False
        with self.backend.stepping():
            if sharing:
                draft = self._draft_in_phases(work, sharing, whole or work)
            else:
                draft = self._draft(work, method, guard, whole or work)
            jobs = draft.jobs
            if guard:
                if not jobs or draft.afterwards or not all(job.guarded for job in jobs):
                    return False
                stepped = (slot for job in jobs for each in job.progress for slot in each.slots)
                if hosted := [slot for slot in stepped if not slot.counters]:
                    self.pending_skip = PendingSkip(self.backend, guard, hosted)
            for job in jobs:
                self._advance(job, job.run())
            if self.backend.is_capturing():
                self.dispatcher.scratch.keep_for_graph(jobs)
            self.backend.mark_written(draft.written)
            for finish in draft.afterwards:
                finish()
        if method == "update":
            self.engines = tuple(sorted({job.engine for job in jobs if job.engine}))
        return True

    def _advance(self, job: Job, found: Scalars | None = None) -> None:
        for slots, step, scalars in job.progress:
            scalars = found or scalars
            if scalars and self.float32_scalars:
                scalars = {key: float(np.float32(value)) for key, value in scalars.items()}
            for slot in slots:
                slot.step = step
                slot.scalars = scalars

    def _draft_in_phases(self, work: Work, sharing: Work, whole: Work) -> _Draft:
        """Draft a step whose numbers follow from sums over the `sharing` part of the work."""
        if self._sharing is None:
            inner = Stepper(self.backend, self.dispatcher.engine, self.dispatcher.threads)
            self._sharing = Sharing(self.backend, inner.step)
        phases, pairs = self._sharing, sharing_slots(sharing)
        before, undo = [slot.scalars for _, slot in pairs], list[Any]()
        try:
            if not phases.is_current(pairs, self.allocations):
                for batch, slot in pairs:
                    self._prepare_undoably(slot, batch, undo)
                phases.make_twins(pairs, self.allocations)
            if self.max_grad_norm is not None:
                self._clipping.job(whole, self.max_grad_norm, None).run()
            phases.advance(sharing)
            return self._draft(work, "update", None, None)
        except BaseException:
            self._undo(undo)
            for (_, slot), scalars in zip(pairs, before, strict=True):
                slot.scalars = scalars
            raise

    def _undo(self, undo: list[tuple[ParamState, ParamState]]) -> None:
        for slot, before in reversed(undo):
            for field in dataclasses.fields(ParamState):
                setattr(slot, field.name, getattr(before, field.name))
        self.invalidate_plan()

    def _draft(self, work: Work, method: Method, guard: Guard | None, whole: Work | None) -> _Draft:
        """Check and allocate all that a step needs, or raise and leave the slots as they were.

        Without `whole`, the norm has been measured.
        """
        draft, in_turn = _Draft(method, guard), self._in_turn
        try:
            try:
                for part in [[each] for each in work] if in_turn else [work]:
                    done = len(draft.jobs)
                    self._add(draft, part)
                    for job in draft.jobs[done:] if in_turn else ():
                        slots = (slot for each in job.progress for slot in each.slots)
                        draft.rewind += [(slot, slot.step, slot.scalars) for slot in slots]
                        self._advance(job)
                if method == "update" and self.max_grad_norm is not None and whole is not None:
                    draft.jobs.insert(0, self._clipping.job(whole, self.max_grad_norm, guard))
            finally:
                for slot, step, scalars in reversed(draft.rewind):
                    slot.step, slot.scalars = step, scalars
        except BaseException as error:
            self._undo(draft.undo)
            if isinstance(error, NeedsHostError):
                self._on_host.add(error.cls)
            elif isinstance(error, EntangledError) and len(work) > 1 and not in_turn:
                in_turn = True
            else:
                raise
            self._in_turn = in_turn
        else:
            self._checked = draft.kept
            return draft
        return self._draft(work, method, guard, whole)

    def _add(self, draft: _Draft, work: Work) -> None:
        """Add batches that may share one call of each kernel."""
        batches = [batch for batch, _ in work]
        grads = list(itertools.chain.from_iterable([given for _, given in work]))
        present = presence(grads)
        sparse = self.backend.sparse(list(itertools.compress(grads, present)))
        if any(sparse) or self._on_host or self.dispatcher.engine == "eager":
            batches = [
                self._hosted(draft, skipping_zeros(each, self.chooses_rounding), given)
                for each, given in work
            ]
            remaining = iter(self._add_rows(draft, batches, grads, sparse))
            parts = [
                (each, list(itertools.islice(remaining, len(each.parameters)))) for each in batches
            ]
            grads = [grad for part in parts for grad in self._dense(draft, *part)]
            present = presence(grads)
        known = self._checked[len(draft.kept) :][:1]
        checked = self._add_jobs(draft, batches, grads, present, *known)
        draft.kept.append(checked)
        draft.written += itertools.compress(checked.params, present)

    def _add_jobs(
        self,
        draft: _Draft,
        batches: list[ParamGroup],
        grads: list[Array],
        present: list[bool],
        checked: CheckedTensors | None = None,
    ) -> CheckedTensors:
        found = checked.locate(grads, present) if checked and checked.fits(batches) else None
        if not (checked and found):
            checked = checked if checked and checked.is_intact(batches) else None
            pairs = [(batch, slot) for batch in batches for slot in batch.parameters]
            for at, (batch, slot) in itertools.compress(enumerate(pairs), present):
                if not checked or at not in checked.members:
                    self._prepare_undoably(slot, batch, draft.undo)
            checked = CheckedTensors(self.backend, batches, grads, checked)
            found = checked.locate(grads, present)
            assert found
        if any(present):
            how = draft.method, draft.guard, self.state_follows_param
            draft.jobs += self.dispatcher.jobs(checked, batches, found, *how)
            draft.read.append(found)
        return checked

    def _hosted(self, draft: _Draft, batch: ParamGroup, given: Sequence[Array]) -> ParamGroup:
        """Return a batch without counters if it cannot use them. The host then waits for them."""
        if not batch.uses_counters:
            return batch
        backend, rule = self.backend, batch.rule
        rows = batch.lazy and any(backend.sparse([grad for grad in given if grad is not None]))
        if not (rows or type(rule) in self._on_host or self.dispatcher.engine == "eager"):
            return batch
        if backend.is_capturing():
            raise refuse_capture(rule.name)
        if not any(slot is each[0] for each in draft.rewind for slot in batch.parameters):
            self.read_counters(batch.parameters)
        draft.afterwards.append(partial(write_counters, backend, batch.parameters))
        if batch.lr_tensor is not None:
            rule = with_options(rule, {"lr": float(backend.borrow(batch.lr_tensor).item())})
        return replace(batch, rule=rule, counts_on_device=False, lr_tensor=None)

    def _add_rows(
        self, draft: _Draft, batches: list[ParamGroup], grads: list[Array], sparse: list[bool]
    ) -> list[Array]:
        """Add the jobs that update rows in place, and return the gradients that are left."""
        flags, lazy = iter(sparse), [batch.lazy for batch in batches for _ in batch.parameters]
        chosen = [x is not None and next(flags) and y for x, y in zip(grads, lazy, strict=True)]
        if self._rows.allocations != self.allocations:  # A dense step may have replaced state.
            self._rows = RowStepper(self.dispatcher)
        prepare_state = partial(self._prepare_undoably, undo=draft.undo)
        jobs = self._rows.jobs(batches, grads, chosen, prepare_state)
        self._rows.allocations = self.allocations
        if not jobs:
            return grads
        draft.jobs += jobs
        draft.written += [
            slot.param for job in jobs for each in job.progress for slot in each.slots
        ]
        return [None if taken else grad for grad, taken in zip(grads, chosen, strict=True)]

    def _dense(self, draft: _Draft, batch: ParamGroup, given: Sequence[Array]) -> list[Array]:
        """Return a batch's gradients as dense tensors, and add the jobs of those that stay rows.

        Excerpts are new at every step, so they come apart from the slots whose checks can be kept.
        """
        grads, places = list(given), [at for at, grad in enumerate(given) if grad is not None]
        excerpts: tuple[list[ParamState], list[Array]] = [], []
        put_backs = []
        for at in itertools.compress(places, self.backend.sparse([grads[at] for at in places])):
            slot = batch.parameters[at]
            if batch.lazy:
                self._prepare_undoably(slot, batch, draft.undo)
                part, values, put_back = excerpt(self.backend, batch.rule, slot, grads[at])
                excerpts[0].append(part)
                excerpts[1].append(values)
                put_backs.append(put_back)
                grads[at] = None
            else:
                grads[at] = densify(self.backend, slot, grads[at])
        if put_backs:
            parts, rows, hand_back = pool(self.backend, *excerpts)
            draft.afterwards[:0] = [hand_back, *put_backs]
            self._add_jobs(draft, [replace(batch, parameters=parts)], rows, presence(rows))
        return grads

    def _prepare_undoably(self, slot: ParamState, batch: ParamGroup, undo: list[Any]) -> None:
        if batch.uses_counters and not slot.counters and self.backend.is_capturing():
            raise RuntimeError(
                f"Parameter {slot.name!r} has no state on its device yet, and a CUDA graph would "
                "start it again at every replay. Take one step before capturing. Nothing was "
                "updated."
            )
        undo.append((slot, dataclasses.replace(slot, arrays=dict(slot.arrays))))
        self.prepare_state(slot, batch.rule)
        if batch.uses_counters:
            self.allocations += make_counters(self.backend, slot, self.float32_scalars)
