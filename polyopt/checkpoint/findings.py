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
