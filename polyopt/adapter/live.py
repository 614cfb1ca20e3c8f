"""What the kit needs to know of a framework's live model, and of a live optimizer."""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple

from typing_extensions import TypeVar

from polyopt.adapter.learning_rates import RestorePoint
from polyopt.adapter.muon import SplitBy, divide_for_muon, divide_groups
from polyopt.adapter.state import install_state
from polyopt.checkpoint.compact import from_stored
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.run import OptimizerState, StoredGroup, StoredParam, stored_param
from polyopt.model.arrays import NumpyArray
from polyopt.model.dialect import Dialect, NativeClass
from polyopt.model.groups import ParamGroup, by_global_norm
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule
from polyopt.rules import Muon
from polyopt.runtime.backend import Backend
from polyopt.runtime.stepper import Stepper
from polyopt.schedules import Schedule

# An adapter may keep more about each group, in a subclass.
Group = TypeVar("Group", bound=ParamGroup, default=Any)


class LiveModel(abc.ABC):
    """A model of one framework. Only `weights` and `is_tensor` are required.

    Args:
        module: The framework's own object.
    """

    framework: ClassVar[Framework]
    backend: ClassVar[Backend]
    # The keys that make a group with a rule of its own follow the optimizer's learning rate.
    follow_lr: ClassVar[Mapping[str, Any]] = {}
    forward_method: ClassVar[str] = "forward"  # whose signature tells how a model takes its inputs

    def __init__(self, module: Any) -> None:
        self.module = module

    @abc.abstractmethod
    def weights(self) -> list[Weight]:
        """Return each parameter and saved buffer once, under the checkpoint's names."""

    @abc.abstractmethod
    def is_tensor(self, value: Any) -> bool:
        """Whether a value is a dense tensor that holds data."""

    def layers(self) -> Iterable[tuple[str, Any]]:
        """Return the layers inside the model, at any depth, with their names."""
        return ()

    def hook(self, layer: Any, before: Callable[..., None], after: Callable[..., None]) -> Any:
        """Call `before(layer, inputs)` and `after(layer, inputs, output)` around a layer.

        Return handles, each with a method `remove`.
        """
        return ()

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Put every layer into evaluation mode. Afterwards restore the modes and the generator."""
        return contextlib.nullcontext()

    def conv1d_parameters(self) -> Iterable[Array]:
        """Return the parameters of 1-d convolutions, whose kernels look like stacks of matrices."""
        return ()

    def unsaved_state(self) -> list[str]:
        """Describe what the model's own state dict holds besides tensors, a sentence each."""
        return []

    def tensors_in(self, tree: Any) -> Iterator[Array]:
        """Yield the tensors in nested lists, tuples and mappings."""
        if isinstance(tree, Mapping | list | tuple):
            for each in tree.values() if isinstance(tree, Mapping) else tree:
                yield from self.tensors_in(each)
        elif self.is_tensor(tree):
            yield tree

    def whole_weights(self) -> list[Weight]:
        """Return the weights with the shapes that they had before an engine flattened them."""
        return self.weights()

    @classmethod
    def muon_groups(
        cls,
        model: Any,
        *,
        muon: Rule | None = None,
        adamw: Rule | None = None,
        exclude: Iterable[str] = (),
        split: SplitBy = "layers",
    ) -> list[dict[str, Any]]:
        """Divide a model: Muon for hidden matrices and convolutions, and AdamW for the rest.

        The rest is embeddings, heads, norms and biases. A head is known by its name, or as the last
        matrix unless that lies in a repeated block. A stack of experts is seen as separate
        matrices. Stacks, layers that store (in, out) where the framework's Linear does not, and
        fused layers get Muon groups of their own, with the options `stacked`, `inputs_first` and
        `output_split`.

        Args:
            model: The model whose trainable parameters are divided.
            muon: The rule for hidden matrices. By default it is the optimizer's own if that is a
                Muon or a NorMuon, and else `Muon(adjust_lr_fn="match_rms_adamw")`. A default rule
                follows the optimizer's learning rate.
            adamw: The rule for the rest. By default it is the optimizer's own if that is an AdamW,
                and else `AdamW()`.
            exclude: Patterns of the names of more parameters to leave to AdamW.
            split: "layers" steps a fused matrix as its q, k and v, or as its gate and up, if their
                order is known. "heads" also divides every q, k and v by head. None divides nothing.

        Returns:
            Parameter groups for the adapter's `Optimizer`.

        Raises:
            CheckpointError: A pattern of `exclude` matches no parameter.
            ValueError: `split` is none of its three values.

        Examples:
            The call is the same in each adapter. In PyTorch:

            >>> import polyopt, polyopt_torch
            >>> from torch import nn
            >>> model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9))
            >>> groups = polyopt_torch.muon_groups(model, adamw=polyopt.AdamW(lr=3e-4))
            >>> optimizer = polyopt_torch.Optimizer(groups, polyopt.Muon(lr=0.02))
            >>> [(group.rule.name, len(group.parameters)) for group in optimizer.groups]
            [('Muon', 1), ('AdamW', 4)]
        """
        live = cls(model)
        return live._muon_groups(live.whole_weights(), muon, adamw, exclude, split, cls.follow_lr)

    @classmethod
    def divide_for_muon(
        cls,
        groups: list[dict[str, Any]],
        model: Any,
        adamw: Rule,
        exclude: Iterable[str],
        split: SplitBy,
    ) -> list[dict[str, Any]]:
        """Divide a trainer's groups as `muon_groups` divides their model, for `MuonWithAdamW`.

        With None for `model`, that is the innermost layer which holds all of the parameters.
        """
        params = {id(x) for each in groups if "rule" not in each for x in each.get("params", ())}
        if not params:
            raise ValueError("MuonWithAdamW has no parameter to divide. Pass those of a model.")
        live = cls(cls._holder_of(params) if model is None else model)
        # A frozen parameter that is listed may be trained later.
        weights = [
            replace(each, role="parameter") if id(each.tensor) in params else each
            for each in live.whole_weights()
        ]
        if missing := params - {id(each.tensor) for each in weights}:
            raise ValueError(
                f"model must hold all {len(params)} parameters, but lacks {len(missing)}. Pass a "
                "model that holds them all, or give the others a group with a 'rule' of its own."
            )
        parts = live._muon_groups(weights, None, adamw, exclude, split, {})
        divided = divide_groups(groups, parts, cls.follow_lr)
        if not any(isinstance(each.get("rule"), Muon) for each in divided):
            raise ValueError(
                "None of the parameters is a hidden matrix, so all would follow AdamW and none "
                "Muon. Use AdamW, or give the matrices for Muon to an Optimizer with that rule."
            )
        return divided

    @classmethod
    def all_layers(cls) -> Iterable[tuple[Any, Iterable[Array]]]:
        """Return every layer in the process, with its parameters at any depth. This is slow."""
        return ()

    @classmethod
    def _holder_of(cls, params: Set[int]) -> Any:
        """Unlike the outermost holder, the innermost does not depend on a trainer's wrappers."""
        holders = {id(x): x for x, own in cls.all_layers() if params <= set(map(id, own))}
        innermost = [
            each
            for each in holders.values()
            if holders.keys().isdisjoint(id(inner) for _, inner in cls(each).layers())
        ]
        if len(innermost) != 1:
            raise ValueError(
                "MuonWithAdamW must know the model of its parameters, but found "
                f"{len(innermost)} that hold them all. Pass it as model=."
            )
        return innermost[0]

    def _muon_groups(
        self,
        weights: Sequence[Weight],
        muon: Rule | None,
        adamw: Rule | None,
        exclude: Iterable[str],
        split: SplitBy,
        follow_lr: Mapping[str, Any],
    ) -> list[dict[str, Any]]:
        in_out, layers = self.framework.naming.in_out, [("", self.module), *self.layers()]
        divided = divide_for_muon(
            weights,
            self.conv1d_parameters(),
            muon,
            adamw,
            exclude,
            follow_lr,
            in_out,
            layers,
            split,
        )
        groups = []
        for own, settings in divided:
            groups.append({"params": [each.tensor for each in own], **settings})
            if in_out:
                groups[-1]["transposed"] = [each.transposed for each in own]
        return groups


class StoredForm(NamedTuple):
    """A live optimizer as its framework's state dict has it."""

    optimizer: OptimizerState
    params: dict[ParamState, StoredParam]  # each live parameter's entry in `optimizer`


class LiveOptimizer(abc.ABC, Generic[Group]):
    """An optimizer, native or polyopt's, for the time of one export or one restore.

    A subclass implements `state_dict` and `prepare_restore`. The other hooks have defaults.

    Args:
        stepper: The optimizer's own, or for a native optimizer one that would step like it.
        groups: Its groups at their present learning rates. Each is copied, and then passed to
            `describe_group`.
        dialect: The native class that it is or stands in for. polyopt's `Optimizer` has none.
        position: How far its schedule has come, or None if it has no schedule.
        is_native: Whether the framework keeps the step counts, so that `groups` does not have them.
    """

    framework: ClassVar[Framework]
    # Whether the optimizer shows that a scheduler drives it, which it does not hold.
    has_outside_scheduler = False
    # Whether `read` copies. Otherwise what it returns is valid only until the next step.
    copies = True

    def __init__(
        self,
        stepper: Stepper,
        groups: Iterable[Group],
        dialect: Dialect | None = None,
        position: int | None = None,
        is_native: bool = False,
    ) -> None:
        self.stepper, self.dialect, self.position = stepper, dialect, position
        self.is_native = is_native
        clipping = by_global_norm(stepper.max_grad_norm)
        self.groups = [
            replace(group, base_lr=group.rule.lr, clipping=clipping)
            for group in groups
            if group.parameters
        ]
        for group in self.groups:
            self.describe_group(group)

    @abc.abstractmethod
    def state_dict(self) -> Any:
        """Return the native state dict, with what `read` makes of each tensor."""

    @abc.abstractmethod
    def prepare_restore(self, point: RestorePoint) -> Callable[[], None]:
        """Check that the optimizer can go on from a saved point, and change nothing yet.

        Return a function that sets the learning rates and the schedule. It is called once every
        parameter's state has been passed to `store`.
        """

    def describe_group(self, group: Group) -> None:
        """Set a group's `base_lr` and `clipping`, if not the rule's `lr` and `max_grad_norm`."""

    def describe_param(self, state: ParamState) -> ParamState:
        """Return what is known of a parameter without reading its arrays.

        That is its `label` in the state dict, its step count and scalars, which not every class
        saves, and the `native_dtype` of its arrays.
        """
        known = ParamState() if self.is_native else ParamState.saved(state.step, {}, state.scalars)
        known.label = state.name
        if self.stepper.state_follows_param and not self.stepper.master_weights:
            known.native_dtype = self.stepper.backend.spec(state.param).dtype
        return known

    def state_dialects(self, groups: Sequence[StoredGroup]) -> list[Dialect | None]:
        """Return the class under whose keys each group's state is saved."""
        return [self.dialect] * len(groups) if self.dialect else self.framework.own_dialects(groups)

    def find_schedule(self, group: Group) -> Schedule | None:
        """Return a group's schedule, if its function is known. Only an export pays for this."""
        return None

    def upcoming_lrs(self, count: int) -> list[list[float]]:
        """Return each group's learning rates at `count` positions from this one, changing nothing.

        The default is that of an optimizer without a schedule.
        """
        return [[group.rule.lr] * count for group in self.groups]

    def scheduled_options(self, group: Group) -> Collection[str]:
        """Name the rule's options, besides `lr`, that a schedule rewrites."""
        return ()

    def store(self, group: Group, state: ParamState, saved: ParamState | None) -> None:
        """Copy saved state into a parameter's. None resets it."""
        install_state(self.stepper, state, group.rule, saved)

    # The rest is for subclasses to call.

    @cached_property
    def context(self) -> ReadContext:
        """How the state dict is read. The class is certain, so unknown keys are only listed."""
        return ReadContext({"ignore": "*"}, Findings())

    @property
    def cycles_momentum(self) -> bool:
        return any(map(self.scheduled_options, self.groups))

    def read(self, tensor: Array) -> NumpyArray:
        """Return a tensor's values on the host."""
        backend = self.stepper.backend
        return backend.read(tensor) if self.copies else backend.borrow(tensor)

    def note_mishandled(self, arguments: Mapping[str, Any]) -> None:
        """Tell the user of each argument that the native class does not follow, since ours will."""
        assert self.dialect is not None
        for name, harmless in self.dialect.mishandled.items():
            if arguments.get(name, harmless) != harmless:
                self.note_native_bug(f"mishandles {name}={arguments[name]!r} on CPU")

    def note_native_bug(self, what_it_does: str) -> None:
        """Tell the user that the native class did not do what it was asked to."""
        assert self.dialect is not None
        self.context.findings.notes.append(
            f"The native {self.dialect.name} {what_it_does}. The checkpoint records what was asked "
            "for, so the resumed run may take another course."
        )

    def stored_form(self, weights: Sequence[Weight]) -> StoredForm:
        """Find the parameters among a model's weights. The result has no arrays of state yet."""
        by_identity = {id(each.tensor): each for each in weights}
        params: dict[ParamState, StoredParam] = {}
        groups: list[StoredGroup] = []
        for group in self.groups:
            entries = []
            for state in group.parameters:
                weight = by_identity.get(id(state.param))
                if weight is None:
                    raise CheckpointError(
                        f"The optimizer's parameter {state.name!r} is not in the model, so it has "
                        "no name. Pass a model that holds everything the optimizer trains."
                    )
                if state in params:
                    raise CheckpointError(
                        f"The optimizer lists parameter {state.name!r} twice and so steps it twice,"
                        " which a checkpoint cannot say. List it once, as model.parameters() does."
                    )
                if weight.role != "buffer":  # Some frameworks list buffers as parameters.
                    params[state] = self._entry(state, weight)
                    entries.append(params[state])
            if entries:
                stored = StoredGroup(group.rule, entries, group.preprocessing, group.lazy)
                stored.base_lr, stored.clipping = group.base_lr, group.clipping
                groups.append(stored)
        if groups:
            for stored, dialect in zip(groups, self.state_dialects(groups), strict=True):
                stored.dialect = dialect
        name = self.framework.name
        native = NativeClass(name, self.dialect) if self.dialect else None
        optimizer = OptimizerState(name, native, groups, self.position, self.stepper.evaluating)
        return StoredForm(optimizer, params)

    def _entry(self, state: ParamState, weight: Weight) -> StoredParam:
        known = self.describe_param(state)
        entry = stored_param(weight, known.label)
        entry.take(known)
        entry.transposed, entry.precision = state.transposed, state.precision
        entry.native_dtype = known.native_dtype
        return entry

    def read_state(self, weights: Sequence[Weight]) -> OptimizerState:
        """Return the optimizer with its state, as the reader of the framework's files finds it."""
        optimizer, params = self.stored_form(weights)
        self.framework.read_state(self.state_dict(), optimizer, self.position, self.context)
        if optimizer.native is not None:
            return optimizer
        # Our state is saved under a native class's keys, which have no place for unused arrays.
        for state, entry in params.items():
            if entry.started:
                shape = entry.param.spec.shape
                entry.arrays |= {
                    key: from_stored(self.read(state.arrays[key]), shape, state.transposed)
                    for key in state.arrays.keys() - entry.arrays.keys()
                }
        return optimizer
