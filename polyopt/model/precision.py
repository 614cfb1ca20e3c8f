"""How an optimizer stores its results: the type of its state, and the rounding of its weights."""

import hashlib
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal, get_args

from polyopt.errors import listing
from polyopt.options import Range

StateDtype = Literal["float32", "bfloat16", "int8"]
Rounding = Literal["nearest", "stochastic"]
Stream = Annotated[int, Range(0, 2**32)]


@dataclass(frozen=True)
class Precision:
    """The `state_dtype`, `rounding` and `seed` of an optimizer or of one of its groups."""

    state_dtype: StateDtype = "float32"
    rounding: Rounding = "nearest"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("state_dtype", StateDtype), ("rounding", Rounding)):
            value = getattr(self, name)
            if not isinstance(value, str) or value not in get_args(choices):
                raise ValueError(
                    f"{name} must be one of the strings {listing(get_args(choices))}, not "
                    f"{value!r}."
                )
        if isinstance(self.seed, bool) or not isinstance(self.seed, numbers.Integral):
            raise TypeError(f"seed must be an integer, not {self.seed!r}.")
        object.__setattr__(self, "seed", int(self.seed))

    @property
    def is_compact(self) -> bool:
        return self.state_dtype != "float32"

    @property
    def is_random(self) -> bool:
        """Whether anything may be rounded stochastically."""
        return self.is_compact or self.rounding == "stochastic"

    def of_group(self, group: Mapping[str, Any]) -> "Precision":
        """A group may have its own `state_dtype`, and may round to nearest where others do not."""
        rounding = group.get("rounding")
        if (rounding, self.rounding) == ("stochastic", "nearest"):
            raise ValueError(
                f"A group asks for rounding={rounding!r}, but that is an argument of the whole "
                f"optimizer, which has {self.rounding!r}. Pass it there."
            )
        own = {"state_dtype": group["state_dtype"]} if "state_dtype" in group else {}
        own |= {"rounding": rounding} if rounding == "nearest" else {}
        return replace(self, **own) if own else self

    def stream(self, position: int) -> int:
        """Return where the random bits of the parameter at a position begin."""
        digest = hashlib.sha256(f"{self.seed} {position}".encode()).digest()
        return int.from_bytes(digest[:4], "little")


FULL_PRECISION = Precision()


def shared_arguments(precisions: Sequence[Precision]) -> dict[str, Any]:
    """Return the arguments, where not the defaults, of an `Optimizer` for groups with these."""
    stochastic = [each for each in precisions if each.rounding == "stochastic"]
    first = next(iter(stochastic or [x for x in precisions if x.is_random]), FULL_PRECISION)
    if len({each.state_dtype for each in precisions}) > 1:
        first = replace(first, state_dtype="float32")
    return {key: x for key, x in asdict(first).items() if x != getattr(FULL_PRECISION, key)}


def own_settings(precision: Precision, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a group must state beside those arguments."""
    follows = precision.state_dtype == arguments.get("state_dtype", "float32")
    settings = {} if follows else {"state_dtype": precision.state_dtype}
    exempt = (precision.rounding, arguments.get("rounding")) == ("nearest", "stochastic")
    return settings | ({"rounding": "nearest"} if exempt else {})
