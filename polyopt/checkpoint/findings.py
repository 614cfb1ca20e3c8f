"""What the user is told of a run besides its tensors."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from polyopt.errors import CheckpointError, listing
from polyopt.model.groups import PREPROCESSING_FIELDS

OmissionKind = Literal[
    "schedule",
    "clipping",
    "pending_gradients",
    "momentum_cycle",
    "formula_term",
    "lazy_rows",
    "qk_clip",
    "trainer_settings",
]
# What --without can name.
OMITTABLE: tuple[str, ...] = (*get_args(OmissionKind), *PREPROCESSING_FIELDS)
SettingOrigin = Literal["read", "derived", "assumed", "supplied"]


class Setting(NamedTuple):
    """A value that the result depends on, and how we came by it."""

    name: str
    value: Any
    origin: SettingOrigin


@dataclass(frozen=True)
class Omission:
    """A part of the run that is dropped, although later updates depend on it.

    `kind` is its name for --without. `what` and `remedy` are whole sentences.
    """

    kind: str
    what: str
    remedy: str = ""


@dataclass
class Findings:
    """What the report must say besides the tensors."""

    settings: list[Setting] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    synthesized: list[str] = field(default_factory=list)
    inexact: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    paired: list[str] = field(default_factory=list)  # layers whose names differ
    guessed: list[str] = field(default_factory=list)  # the target's layers whose partner is a guess
    omissions: list[Omission] = field(default_factory=list)  # Each is also listed as dropped.

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {
            "settings": [each._asdict() for each in self.settings],
            "omissions": [vars(each) for each in self.omissions],
        }

    def assumed_settings(self) -> dict[str, Any]:
        """Return them without the group's number."""
        return {x.name.rpartition(": ")[2]: x.value for x in self.settings if x.origin == "assumed"}

    def guessed_pairing(self) -> str:
        return f"the pairing of {listing(self.guessed, 3)}, which is a guess"

    def omit(self, kind: str, what: str, remedy: str = "") -> None:
        """List as dropped something that changes later updates."""
        if what not in self.dropped:
            self.dropped.append(what)
            self.omissions.append(Omission(kind, what, remedy))

    def retract(self, kind: OmissionKind) -> None:
        """Take back the omissions of one kind, since something else has supplied what was lost."""
        supplied = [each.what for each in self.omissions if each.kind == kind]
        self.omissions = [each for each in self.omissions if each.kind != kind]
        self.dropped = [each for each in self.dropped if each not in supplied]

    def check_omissions(self, without: Collection[str], approximate: bool) -> None:
        """Raise unless the user has accepted every omission."""
        accepted = {*without, "momentum_cycle"} if "schedule" in without else without
        for each in () if approximate else self.omissions:
            if each.kind not in accepted:
                options = f"--without {each.kind} or --approximate"
                sentences = each.what, each.remedy, f"To go on without it, pass {options}."
                raise CheckpointError(
                    "Later updates would differ from the saved run's, because this cannot be "
                    f"carried over: {' '.join(filter(None, sentences))}"
                )

    def list_omissions_as_inexact(self) -> None:
        if kinds := sorted({each.kind for each in self.omissions}):
            self.inexact.append(
                f"Later updates differ, since the run goes on without its {listing(kinds)}."
            )
