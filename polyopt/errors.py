"""The exceptions and warnings that callers may want to single out."""

from collections.abc import Iterable

from polyopt.advice import worded


class _Advising(Exception):
    """Its message is written with the command's options, and reaches the caller in their terms."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(worded(each) if isinstance(each, str) else each for each in arguments))


class CheckpointError(_Advising, ValueError):
    """Saved state cannot be read, or does not fit its destination. Nothing was changed.

    Examples:
        >>> import pathlib, polyopt
        >>> pathlib.Path("empty.pt").touch()
        >>> polyopt.load("empty.pt")
        Traceback (most recent call last):
        polyopt.errors.CheckpointError: ...empty...
    """


class MigrationWarning(_Advising, UserWarning):
    """A run was moved, but something in it was dropped, rounded, upcast or assumed.

    Examples:
        >>> import polyopt, warnings
        >>> warnings.simplefilter("error", polyopt.MigrationWarning)  # Raise it instead.
    """


class FallbackWarning(UserWarning):
    """An update runs on a slower engine than the one that was meant for it.

    Examples:
        >>> import polyopt, warnings
        >>> warnings.simplefilter("error", polyopt.FallbackWarning)  # Raise it instead.
    """


def listing(names: Iterable[object], most: int = 5) -> str:
    """Quote names for a message. `repr` keeps control characters out of the terminal."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "none") + rest
