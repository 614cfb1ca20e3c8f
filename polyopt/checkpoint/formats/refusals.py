"""The limits on a file, and the one line that a refused file gets."""

import os
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

from polyopt.errors import MALFORMED, CheckpointError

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


class RefusalError(Exception):
    """A cause, worded to follow the file's name, and a remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}.")


def quoted(text: object) -> str:
    """Show a name from a file: short, on one line, and without control characters."""
    shown = str(text)
    return repr(shown if len(shown) <= 120 else shown[:117] + "...")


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


@contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into a `CheckpointError` that names it."""
    shown = repr(os.fspath(path))
    try:
        yield
    except CheckpointError:
        raise
    except RefusalError as refusal:
        raise CheckpointError(f"{shown} {refusal}") from None
    except OSError as error:
        raise CheckpointError(
            f"{shown} cannot be read ({error.strerror}). Check the path and its permissions."
        ) from None
    except MemoryError:
        raise CheckpointError(
            f"{shown} needs more memory than is free. Read it on a larger machine."
        ) from None
    except (*MALFORMED, RuntimeError, struct.error, zipfile.BadZipFile) as error:
        detail = f"{type(error).__name__}: {quoted(error)}"
        raise CheckpointError(f"{shown} {damaged(detail)}") from error
