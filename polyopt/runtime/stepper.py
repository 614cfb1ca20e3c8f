"""Take a step: check everything, build the jobs, and only then run them and advance the counts."""

import dataclasses
import itertools
import weakref
from collections.abc import Hashable, Iterable, Sequence, Set
from functools import partial

import numpy as np

from polyopt.compiler.step import Method
from polyopt.model.groups import ParamGroup, Work, stepped
from polyopt.model.partition import Ranks, ReplicaPeers
from polyopt.model.precision import FULL_PRECISION, Precision
from polyopt.model.state import ParamState, Scalars
from polyopt.rule import Array, Rule, has_two_sets_of_weights
from polyopt.runtime.amp import Guard, LossScale, PendingSkip, guard_of, with_loss_scale
from polyopt.runtime.backend import HOST, Backend
from polyopt.runtime.division import Divisions
from polyopt.runtime.executors.fused import Launch, refuse_capture
from polyopt.runtime.jobs import Draft, Job, StepContext, known_job
from polyopt.runtime.norm import GlobalNorm, checked_max_norm
from polyopt.runtime.owners import Owners
from polyopt.runtime.plan import Plan, PlanKey
from polyopt.runtime.precision import Precisions
from polyopt.runtime.replicas import ReplicaStep
from polyopt.runtime.select import Engine, EngineChoice
from polyopt.runtime.shared_sums import SharedState, check_shared_sums
from polyopt.runtime.sparse import add_sparse_jobs, skipping_zeros
from polyopt.runtime.state import (
    ensure_state,
    make_counters,
    read_counters,
    with_host_lr,
    write_counters,
)
from polyopt.runtime.unsafe import StepLock
from polyopt.runtime.update_norm import WeightsBefore, check_measurable

_Undo = list[tuple[ParamState, ParamState]]  # states that a draft has changed, each with its copy

_NO_WORK: Work = ()
_ALL_TOGETHER = PlanKey(None)


class Stepper(Precisions):
    """Steps groups of parameters. Everything is checked before anything is written.

    Args:
        backend: The framework's tensors.
        engine: "auto", "fused", "triton", "foreach" or "eager".
        threads: The most threads for the fused engine, or None for the framework's number.
        max_grad_norm: The limit on the norm of all gradients together, or None.
        precision: That of groups which do not state their own.
        master_weights: Whether half-precision parameters get float32 copies.
        state_follows_param: Whether their state has half precision too, as in some native classes.
        float32_scalars: Whether to round scalar state as native checkpoints do, which makes
            resuming from those exact.

    Attributes:
        lock: It is held by whatever changes or reads the state.
        evaluating: Whether the parameters hold the weights for evaluation. Loading sets it.
        steps_in_backward: Whether it ever has. Other steps need not ask if they are inside a pass.
        engines: The names of those that took the last step. An adapter's graph sets it too.
        ranks: An adapter sets this if the model is divided among processes. Only then does a step
            look at the parameters' `partition`.
        replicas: The ranks that share out the matrices, if the user has named any.
        sparse_only: The parameters, by id, whose dense gradients are refused. Restoring sets it.
        track_update_norm: Whether each step measures its change to the weights.
        update_norm: The L2 norm of that change, if the last step measured it.
        last_shared: The shared state that the last step left, if its rule has any.
    """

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
        self.backend, self.precision, self.master_weights = backend, precision, master_weights
        self.state_follows_param, self.float32_scalars = state_follows_param, float32_scalars
        self.engine_choice = EngineChoice(backend, engine, threads, partial(_try_engine, backend))
        self.max_grad_norm = checked_max_norm(max_grad_norm)
        self.lock = StepLock()
        self.evaluating = self.steps_in_backward = False
        self.engines: tuple[str, ...] = ()
        self.ranks: Ranks | None = None
        self.replicas: ReplicaPeers | None = None
        self.sparse_only: dict[int, Array] = {}
        self.last_norm = GlobalNorm()
        self.track_update_norm = False
        self.update_norm: float | None = None
        self.last_shared: SharedState | None = None
        self.pending_skip: PendingSkip | None = None
        self._plan = Plan(backend)

    @property
    def allocations(self) -> int:
        """A number that grows whenever a parameter is given other tensors."""
        return self._plan.revision

    @property
    def takes_norm(self) -> bool:
        """Whether a step takes a norm over the whole model, of the gradients or of the update."""
        return self.max_grad_norm is not None or self.track_update_norm

    @property
    def grad_norm(self) -> float | None:
        """The norm that the last step measured, if it clipped. This may wait for the device."""
        with self.lock:
            norm = None if self.max_grad_norm is None else self.last_norm.value
            if norm is None or type(norm) is float:
                return norm
            return float(self.backend.borrow(norm).item())

    def invalidate_plan(self) -> None:
        """Call this after replacing a parameter's tensors, as opposed to writing into them."""
        self._plan.invalidate()

    def check_sparse(self, state: ParamState, is_sparse: bool) -> None:
        """Raise for a dense gradient where the saved run updated the rows of sparse ones."""
        if not is_sparse and id(state.param) in self.sparse_only:
            raise ValueError(
                f"The saved run updated parameter {state.name!r} lazily from sparse gradients, but "
                "this gradient is dense, so every row would move. Give it sparse gradients, or "
                "resume with without=['lazy_rows']. Nothing was updated."
            )

    def prepare_state(self, state: ParamState, rule: Rule) -> None:
        """See that a parameter has the state that `rule` needs."""
        if state.sharding:  # Its state was prepared for the whole parameter, by that shape.
            return
        if not (state.is_part or state.partition):
            self.follow_cast(state)
        self._plan.revision += ensure_state(
            self.backend, state, rule, self.master_weights, self.state_follows_param
        )

    def step(
        self,
        work: Iterable[tuple[ParamGroup, Sequence[Array]]],
        scaling: LossScale | None = None,
        whole: Work | None = None,
    ) -> None:
        """Update each group from its gradients. A gradient of None skips its parameter.

        After a step with `scaling`, call `synchronize` before reading a count or scalar state.
        If `work` is a part of a step, clipping goes by the norm of `whole`.
        """
        self.check_training()
        with self.lock:
            self.synchronize()
            work = list(work)
            if self.max_grad_norm is None:
                self.last_norm.value = None
            self.update_norm = None
            if scaling is not None:
                self._step_scaled(work, scaling, whole)
            elif not (self._plan.is_one_call and self._call_again(work)):
                self._run(work, "update", whole=whole)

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

    def read_counters(self, states: Iterable[ParamState]) -> None:
        """Bring counts and scalar state up to date where the device keeps them. This waits."""
        read_counters(self.backend, [state for state in states if state.counters])

    def switch(self, groups: Iterable[ParamGroup], evaluating: bool) -> None:
        """Put the weights for evaluation, or for training, into the parameters."""
        with self.lock:
            if evaluating == self.evaluating:
                return
            self.synchronize()
            work = []
            for group in groups:
                if has_two_sets_of_weights(group.rule):
                    self.read_counters(group.parameters)
                    stand_ins = [x.param if x.step else None for x in group.parameters]
                    work.append((ParamGroup(group.rule, group.parameters), stand_ins))
            self._run(work, "to_eval" if evaluating else "to_train")
            self.evaluating = evaluating

    def _call_again(self, work: Work) -> bool:
        """Take a step that is one call of a kernel, as the last was. Return False if it is not.

        The checks and the job are those of `_run`. Such a step has no stages, allocates nothing,
        and runs none of the framework's operations, so it needs no draft.
        """
        if self.takes_norm or self.ranks is not None or self.replicas or self.sparse_only:
            return False
        backend, (groups, grads) = self.backend, _side_by_side(work)
        checked = self._plan.entry(_ALL_TOGETHER, groups)
        if checked is None:
            return False
        if not checked.watch.notices_sparse and any(_sparse(backend, grads)):
            return False
        found = checked.locate(grads)
        if found is None or found.conflict:
            return False
        choice = self.engine_choice
        launch = Launch(backend, choice.threads or backend.threads(), None, choice.kernels)
        tasks = checked.tasks(groups, found.present)
        if (job := known_job(launch, checked, found, tasks)) is None:
            return False
        self._advance(job, job.run())
        if tasks[0].case.device != HOST and backend.is_capturing():
            self._plan.scratch.keep_for_graph([job])
        backend.mark_written(list(itertools.compress(checked.params, found.present)))
        self.engines = (job.engine or "fused",)
        return True

    def _step_scaled(self, work: Work, scaling: LossScale, whole: Work | None) -> None:
        """Leave unscaling and skipping to the kernels if they can do it, and else wait for both."""
        backend = self.backend
        pairs = [
            pair for group, given in work for pair in zip(group.parameters, given, strict=True)
        ]
        # Kernels can leave their own work undone, but not new state or the copying of rows.
        started = all(state.started for state, grad in pairs if grad is not None)
        dense = not any(backend.sparse([grad for _, grad in pairs if grad is not None]))
        shared = _with_shared_state(work)
        interprets = self.engine_choice.engine == "triton"  # On the CPU, that is all it can do.
        guard = guard_of(backend, scaling, interprets) if started and dense and not shared else None
        if guard and self._run(work, "update", guard, whole):
            return
        if backend.read(scaling.skip).item():
            return
        scale = 1.0 if scaling.scale is None else backend.read(scaling.scale).item()
        self._run(
            with_loss_scale(work, scale), "update", whole=with_loss_scale(whole or work, scale)
        )

    def _run(
        self, work: Work, method: Method, guard: Guard | None = None, whole: Work | None = None
    ) -> bool:
        """Return False, with nothing stepped, if a job could not skip on `found_inf`."""
        backend, choice, undo = self.backend, self.engine_choice, _Undo()
        context = StepContext(
            self._plan,
            choice,
            Launch(backend, choice.threads or backend.threads(), guard, choice.kernels),
            method,
            clipped=method == "update" and self.max_grad_norm is not None,
            narrow=self.state_follows_param,
            prepare=partial(self._prepare, undo),
            ranks=self.ranks,
        )
        self._plan.is_one_call = False
        with backend.stepping():
            whole, owned = whole or work, _NO_WORK
            measures = self.track_update_norm and method == "update"
            if measures:
                check_measurable(backend, work, whole)
            if self.ranks is not None:
                work, owned = self._owners().divisions.sort(work)
            if guard and (owned or self.replicas):
                return False
            draft, owned = self._draft_or_undo(context, undo, work, whole, owned)
            jobs = draft.jobs
            if guard:
                if not jobs or draft.afterwards or not all(job.guarded for job in jobs):
                    return False
                advanced = (x for job in jobs for each in job.progress for x in each.states)
                if hosted := [state for state in advanced if not state.counters]:
                    with_cupy = any(job.engine == "fused" for job in jobs)
                    self.pending_skip = PendingSkip(backend, guard, hosted, with_cupy)
            before = WeightsBefore(backend, stepped(whole)) if measures else None
            for job in jobs:
                self._advance(job, job.run())
            engines = {job.engine for job in jobs}
            if owned:
                act = partial(self._step_wholes, context, engines)
                self._owners().run(method, owned, act, writes=True, steps=int(method == "update"))
            if backend.is_capturing():
                self._plan.scratch.keep_for_graph(jobs)
            backend.mark_written(draft.written)
            for finish in draft.afterwards:
                finish()
            if before:
                self.update_norm = before.distance(self.ranks)
        if method == "update":
            self.engines = tuple(sorted(filter(None, engines)))
            self._plan.is_one_call = jobs == [draft.known] and not _with_shared_state(work)
        return True

    def _owners(self) -> Owners:
        if self._plan.owners is None:
            follows_param = self.state_follows_param and not self.master_weights
            # A cycle would keep the state alive.
            plan, prepare = (
                weakref.proxy(self._plan),
                partial(Stepper.prepare_state, weakref.proxy(self)),
            )
            divisions = Divisions(plan, self.engine_choice.fuses_on, follows_param)
            self._plan.owners = Owners(plan, divisions, prepare, self.master_weights)
        owners: Owners = self._plan.owners
        return owners

    def _step_wholes(
        self, context: StepContext, engines: set[str | None], name: Hashable, work: Work
    ) -> None:
        """Step the parameters that this process has gathered, and note the engines."""
        context = context._replace(prepare=lambda state, group: None)
        draft = self._draft_together(context, work, name)
        for job in draft.jobs:
            self._advance(job, job.run())
            engines.add(job.engine)

    def _advance(self, job: Job, found: Scalars | None = None) -> None:
        for states, step, scalars in job.progress:
            scalars = found or scalars
            if scalars and self.float32_scalars:
                scalars = {key: float(np.float32(value)) for key, value in scalars.items()}
            for state in states:
                state.step = step
                state.scalars = scalars

    def _draft_or_undo(
        self, context: StepContext, undo: _Undo, work: Work, whole: Work, owned: Work
    ) -> tuple[Draft, Work]:
        """Check and allocate all that a step needs, or raise and leave the state as it was.

        The draft comes with what remains of `owned`, since other replicas may take a share.

        The stages are the gradient norm, the sums for shared state, and the update. The update's
        numbers follow from those sums, so with shared state the first two run here.
        """
        sharing = _with_shared_state(work) if context.method == "update" else []
        before = [(state, state.scalars) for group, _ in sharing for state in group.parameters]
        shared = self.last_shared
        try:
            if sharing:
                all_sums = check_shared_sums(context, sharing, owned)
                if context.clipped:
                    self.last_norm.job(context, whole, self.max_grad_norm).run()
                shared = next(filter(None, [sums.run() for sums in all_sums]), shared)
            if self.replicas and self.replicas.count > 1 and context.method == "update":
                replica = ReplicaStep(context, self.replicas, owned)
                draft, owned = replica.draft(work, partial(self._draft, context)), replica.owned
            else:
                draft = self._draft(context, work)
            if context.clipped and not sharing:
                draft.jobs.insert(0, self.last_norm.job(context, whole, self.max_grad_norm))
        except BaseException:
            for state, earlier in reversed(undo):
                for field in dataclasses.fields(ParamState):
                    setattr(state, field.name, getattr(earlier, field.name))
            for state, scalars in before:
                state.scalars = scalars
            self.invalidate_plan()
            raise
        self.last_shared = shared
        return draft, owned

    def _draft(self, context: StepContext, work: Work) -> Draft:
        """Groups share each kernel's call, unless they share memory. Then they go in turn."""
        if not self._plan.in_turn:
            draft = self._draft_together(context, work)
            if draft.conflict is None:
                return draft
            if len(work) == 1:
                raise ValueError(draft.conflict)
            self._plan.in_turn = True
        draft = Draft()
        # A later turn may step the same parameters again, so their counts advance for now.
        ahead: dict[ParamState, tuple[int, Scalars]] = {}
        try:
            for turn, each in enumerate(work):
                part = self._draft_together(context, [each], turn, ahead.keys())
                if part.conflict:
                    raise ValueError(part.conflict)
                draft.add(part)
                for job in part.jobs:
                    for state in (state for each in job.progress for state in each.states):
                        ahead.setdefault(state, (state.step, state.scalars))
                    self._advance(job)
        finally:
            for state, (step, scalars) in ahead.items():
                state.step, state.scalars = step, scalars
        return draft

    def _draft_together(
        self,
        context: StepContext,
        work: Work,
        turn: Hashable = None,
        ahead: Set[ParamState] = frozenset(),
    ) -> Draft:
        plan, choice, draft = self._plan, self.engine_choice, Draft()
        groups, grads = _side_by_side(work)
        sparse = _sparse(self.backend, grads)
        if self.sparse_only:
            for state, is_sparse in zip(stepped(work), sparse, strict=True):
                self.check_sparse(state, is_sparse)
        if any(sparse):
            work = [(skipping_zeros(x, self.chooses_rounding), given) for x, given in work]
        if any(sparse) or plan.counts_on_host or choice.engine == "eager":
            groups = [self._with_host_counts(draft, group, given, ahead) for group, given in work]
        if any(sparse):
            grads = add_sparse_jobs(context, draft, groups, grads, sparse, turn)
        plan_key = PlanKey(turn, context.clipped)
        checked, found = plan.check(plan_key, groups, grads, context.prepare)
        draft.conflict = draft.conflict or found.conflict
        if draft.conflict:
            return draft
        tasks = checked.tasks(groups, found.present, context.method)
        if checked.lr_cells and (rules := choice.need_host(tasks, checked.overlapping)):
            plan.counts_on_host |= rules  # Only their traces could show this, so it is known now.
            return self._draft_together(context, work, turn, ahead)
        draft.add_tasks(context, groups, checked, found, tasks)
        draft.written += itertools.compress(checked.params, found.present)
        return draft

    def _with_host_counts(
        self, draft: Draft, group: ParamGroup, given: Sequence[Array], ahead: Set[ParamState]
    ) -> ParamGroup:
        """Return a group without counters if it cannot use them. The host then waits for them."""
        if not group.uses_counters:
            return group
        backend, rule, states = self.backend, group.rule, group.parameters
        rows = group.lazy and any(_sparse(backend, given))
        eager = self.engine_choice.engine == "eager"
        if not (rows or eager or type(rule) in self._plan.counts_on_host):
            return group
        if backend.is_capturing():
            raise refuse_capture(rule.name)
        if ahead.isdisjoint(states):
            self.read_counters(states)
        draft.afterwards.append(partial(write_counters, backend, states))
        return with_host_lr(backend, group)

    def _prepare(self, undo: _Undo, state: ParamState, group: ParamGroup) -> None:
        """Give a parameter the state that it lacks, in a way that can be undone."""
        if group.uses_counters and not state.counters and self.backend.is_capturing():
            raise RuntimeError(
                f"Parameter {state.name!r} has no state on its device yet, and a CUDA graph would "
                "start it again at every replay. Take one step before capturing. Nothing was "
                "updated."
            )
        undo.append((state, state.copy()))
        self.prepare_state(state, group.rule)
        if group.uses_counters:
            self._plan.revision += make_counters(self.backend, state, self.float32_scalars)


def _side_by_side(work: Work) -> tuple[list[ParamGroup], list[Array]]:
    """Return the groups, and all their gradients in one list."""
    groups: list[ParamGroup] = []
    grads: list[Array] = []
    for group, given in work:
        groups.append(group)
        grads += given
    return groups, grads


def _sparse(backend: Backend, grads: Sequence[Array]) -> list[bool]:
    """Say of each gradient that is not None whether it is sparse."""
    return backend.sparse([grad for grad in grads if grad is not None])


def _with_shared_state(work: Work) -> Work:
    defining = (x for x in work if type(x[0].rule).init_shared is not Rule.init_shared)
    return [(group, grads) for group, grads in defining if group.rule.init_shared()]


def _try_engine(backend: Backend, engine: Engine, work: Work) -> None:
    """Step scratch tensors, for the check of a device."""
    stepper = Stepper(backend, engine)
    stepper.engine_choice.insists = True
    stepper.step(work)
