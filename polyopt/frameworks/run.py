"""An optimizer in the terms of one framework's state dict: as read, or to be written."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from polyopt.checkpoint.checkpoint import Clipping, ParameterState, global_norm
from polyopt.checkpoint.weights import Weight
from polyopt.compiler.traits import traits
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.metadata import TRANSPOSED, Row
from polyopt.model.dialect import Dialect, NativeClass
from polyopt.model.entries import Count, Power
from polyopt.model.groups import NO_PREPROCESSING, Preprocessing
from polyopt.model.precision import FULL_PRECISION, Precision
from polyopt.rule import Rule
from polyopt.schedules import Constant, Schedule


@dataclass(eq=False)
class Member:
    """A trained tensor. State of its shape is laid out as it is stored."""

    weight: Weight
    label: Any = None  # by which the state dict that is read knows it
    transposed: bool = False  # the rule sees it transposed
    state: ParameterState | None = None  # before reading, a step and scalars known from elsewhere
    dtype: str | None = None  # of its state, if that is not the type in which the rule computes
    precision: Precision = FULL_PRECISION

    @property
    def key(self) -> str:
        return self.weight.keys[0]

    def notices_orientation(self, rule: Rule) -> bool:
        """Whether its steps depend on which way round the rule sees it."""
        return self.precision.is_random or traits(rule, self.weight.spec).oriented


@dataclass(eq=False)
class Group:
    rule: Rule
    base_lr: float
    members: list[Member]
    dialect: Dialect | None = None  # whose keys the state has
    lazy: bool = False
    preprocessing: Preprocessing = NO_PREPROCESSING
    clipping: Clipping | None = None
    schedule: Schedule | None = None

    @property
    def precision(self) -> Precision:
        """That of all members, in an optimizer that is to be written."""
        return self.members[0].precision if self.members else FULL_PRECISION


@dataclass(eq=False)
class Outline:
    """`native` is None for the adapter's own `Optimizer`. `tree` is the state dict."""

    framework: str
    native: NativeClass | None
    groups: list[Group]
    position: int | None
    evaluating: bool = False
    drop_in: bool = False  # polyopt's class of that name should stand in for the native one
    tree: dict[Any, Any] = field(default_factory=dict)
    parts: list["Outline"] = field(default_factory=list)  # where the run had several optimizers

    @classmethod
    def joined(cls, parts: Sequence["Outline"]) -> "Outline":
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
    def optimizers(self) -> list["Outline"]:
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
    def members(self) -> list[Member]:
        return [member for group in self.groups for member in group.members]

    @property
    def pairs(self) -> list[tuple[Group, Member]]:
        return [(group, member) for group in self.groups for member in group.members]

    @property
    def rules(self) -> list[Rule]:
        return [group.rule for group in self.groups]

    @property
    def steps(self) -> set[int]:
        return {member.state.step if member.state else 0 for member in self.members}

    @property
    def has_masters(self) -> bool:
        return any(each.state and each.state.master is not None for each in self.members)

    @property
    def name(self) -> str:
        ours = f"polyopt_{self.framework}.Optimizer"
        return " and ".join(str(each.native or ours) for each in self.optimizers)


def record_row(label: str, group: Group, member: Member, offset: int = 0) -> Row:
    state = member.state or ParameterState(0)
    scalars = state.scalars | ({TRANSPOSED: 1.0} if member.transposed else {})
    return Row(label, group.rule, state.step - offset, scalars, member.precision, state.stream)


def refuse_names(keys: Collection[str], title: str) -> None:
    if keys:
        raise CheckpointError(
            f"In {title}'s files, the name {listing(sorted(keys))} stands for something else than "
            "a weight. Give the tensor another with --rename, or convert --to polyopt."
        )
