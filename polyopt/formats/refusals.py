"""The limits on a file, and the one line that a refused file gets."""

import errno
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from polyopt.errors import CheckpointError
from polyopt.formats.schema import FieldError

MAX_HEADER_BYTES = 100_000_000
MAX_NESTING = 64
MAX_TENSORS = 1_000_000
MAX_VALUES = 5_000_000
MAX_INSTRUCTIONS = 30_000_000
MAX_CLASSES = 1_000
MAX_AXES = 32
# Views, broadcasts and sparse tensors declare more than they store.
MAX_UNSTORED_BYTES = 16 * 2**30

UNPACK = "Unpack it, and give the checkpoint inside"
RESAVE = "Load it where it was made, and save state_dict() with the framework's own function"
# How Python's threads, the dynamic loader, Rust and the frameworks' allocators say it.
_NO_MEMORY = re.compile(
    r"can't start new thread|failed to map segment|cannot map zero-fill pages|bad_alloc"
    r"|[Cc]an(no|')t allocate memory"
)


class OutOfMemoryError(MemoryError):
    """A `MemoryError` whose message has the task and the remedy."""


class RefusalError(Exception):
    """A cause, worded to follow the file's name, and a remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}.")


def quoted(text: object) -> str:
    """Show a name from a file: short, on one line, and without control characters."""
    label = str(text)
    return repr(label if len(label) <= 120 else label[:117] + "...")


def damaged(detail: str) -> RefusalError:
    return RefusalError(f"is cut short or damaged ({detail})", "Copy or save it again")


def unread_type(name: str, kind: str) -> RefusalError:
    return RefusalError(
        f"holds {quoted(name)} as {quoted(kind)}, a type that is not read",
        "Save it in an unquantized type",
    )


def check_limit(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise RefusalError(
            f"is past the limit of {limit:,} {what}",
            "It is probably damaged: copy it again, or save only the model and optimizer state",
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the system refused memory: for an array, a mapped file, a thread or a library."""
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    if isinstance(error, ImportError | OSError | RuntimeError):
        return bool(_NO_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


@contextmanager
def needing_memory(task: str) -> Iterator[None]:
    """Raise one kind of `MemoryError` for every way of running out. `task` is as "reading 'a'"."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
            raise
        detail = f" ({quoted(error)})" if str(error) else ""
        raise OutOfMemoryError(
            f"polyopt ran out of memory while {task}{detail}. Free some, raise the process's limit "
            "(ulimit -v or -d, or the container's), or use a larger machine."
        ) from error


@contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Give a file's name to what the checks found in it, and raise that as a `CheckpointError`.

    Any other exception, such as a `KeyError`, is a bug in polyopt, and passes unchanged.
    """
    label = repr(os.fspath(path))
    try:
        with needing_memory(f"reading {label}"):
            yield
    except CheckpointError:
        raise
    except RefusalError as refusal:
        raise CheckpointError(f"{label} {refusal}") from None
    except FieldError as error:
        raise CheckpointError(f"In {label}, {error}. Correct that, or save it again.") from None
    except OSError as error:
        raise CheckpointError(
            f"{label} cannot be read ({error.strerror}). Check the path and its permissions."
        ) from None
    except (UnicodeError, struct.error) as error:  # Only the file's bytes are decoded here.
        detail = f"{type(error).__name__}: {quoted(error)}"
        raise CheckpointError(f"{label} {damaged(detail)}") from error
    except RecursionError:
        raise CheckpointError(f"{label} {damaged('it is nested too deeply')}") from None
