"""What the user is told of a run besides its tensors."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Setting(NamedTuple):
    """A value that the result depends on, and how we came by it."""

    name: str
    value: Any
    origin: Literal["read", "derived", "assumed", "supplied"]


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

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"settings": [each._asdict() for each in self.settings]}

    def assumed_settings(self) -> dict[str, Any]:
        """Return them without the group's number."""
        return {x.name.rpartition(": ")[2]: x.value for x in self.settings if x.origin == "assumed"}
