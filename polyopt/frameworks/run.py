"""An optimizer as one framework's state dict holds it: as read, or to be written."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from polyopt.checkpoint.weights import Weight
from polyopt.compiler.traits import traits
from polyopt.errors import CheckpointError, listing
from polyopt.model.dialect import NativeClass
from polyopt.model.entries import Count, Power
from polyopt.model.groups import ParamGroup, global_norm
from polyopt.model.precision import FULL_PRECISION, Precision
from polyopt.model.state import ParamState
from polyopt.rule import Rule
from polyopt.schedules import Constant, Schedule

StoredParam: TypeAlias = ParamState[Weight]
StoredGroup: TypeAlias = ParamGroup[list[StoredParam]]


def stored_param(weight: Weight, label: Any = None) -> StoredParam:
    """Return the entry of a trained tensor, as yet without state."""
    return ParamState(weight, weight.keys[0], label=label)


def precision_of(group: StoredGroup) -> Precision:
    """Return that of all its parameters, in an optimizer that is to be written."""
    return group.parameters[0].precision if group.parameters else FULL_PRECISION


def notices_orientation(state: StoredParam, rule: Rule) -> bool:
    """Whether a parameter's steps depend on which way round the rule sees it."""
    return state.precision.is_random or traits(rule, state.param.spec).oriented


@dataclass(eq=False)
class OptimizerState:
    """`native` is None for the adapter's own `Optimizer`. `tree` is the state dict."""

    framework: str
    native: NativeClass | None
    groups: list[StoredGroup]
    position: int | None
    evaluating: bool = False
    drop_in: bool = False  # polyopt's class of that name should stand in for the native one
    tree: dict[Any, Any] = field(default_factory=dict)
    parts: list["OptimizerState"] = field(default_factory=list)  # if the run had several

    @classmethod
    def joined(cls, parts: Sequence["OptimizerState"]) -> "OptimizerState":
        if len(parts) == 1:
            return parts[0]
        groups = [group for each in parts for group in each.groups]
        positions = {each.position for each in parts} - {None}
        if len(positions) > 1:
            raise CheckpointError(
                f"The optimizers' schedules stand at the positions {listing(positions)}, and a "
                "checkpoint has one. Move one optimizer at a time."
            )
        for group in (
            x for each in parts if positions and each.position is None for x in each.groups
        ):
            group.schedule = Constant(unit=None) if group.base_lr == group.rule.lr else None
        evaluating = any(each.evaluating for each in parts)
        return cls(
            parts[0].framework,
            None,
            groups,
            next(iter(positions), None),
            evaluating,
            parts=[*parts],
        )

    @property
    def optimizers(self) -> list["OptimizerState"]:
        return self.parts or [self]

    @property
    def schedules(self) -> list[Schedule] | None:
        """Each group's, if all are known."""
        found = [group.schedule for group in self.groups if group.schedule]
        return found if len(found) == len(self.groups) else None

    @property
    def max_grad_norm(self) -> float | None:
        return global_norm(group.clipping for group in self.groups)

    @property
    def counts_steps(self) -> bool:
        """Whether some of the state tells how many steps were taken."""
        entries = [x for group in self.groups if group.dialect for x in group.dialect.entries]
        return any(each.native is None for each in self.optimizers) or any(
            isinstance(each, Count | Power) for each in entries
        )

    @property
    def param_states(self) -> list[StoredParam]:
        return [param_state for group in self.groups for param_state in group.parameters]

    @property
    def pairs(self) -> list[tuple[StoredGroup, StoredParam]]:
        return [(group, param_state) for group in self.groups for param_state in group.parameters]

    @property
    def rules(self) -> list[Rule]:
        return [group.rule for group in self.groups]

    @property
    def steps(self) -> set[int]:
        return {param_state.step for param_state in self.param_states}

    @property
    def has_masters(self) -> bool:
        return any(each.master is not None for each in self.param_states)

    @property
    def name(self) -> str:
        ours = f"polyopt_{self.framework}.Optimizer"
        return " and ".join(str(each.native or ours) for each in self.optimizers)


def refuse_names(keys: Collection[str], title: str) -> None:
    if keys:
        raise CheckpointError(
            f"In {title}'s files, the name {listing(sorted(keys))} stands for something else than "
            "a weight. Give the tensor another with --rename, or convert --to polyopt."
        )
