"""An output folder that appears whole, or not at all."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from polyopt.checkpoint.file import FILE_NAME, sync, temporary_beside
from polyopt.errors import CheckpointError, listing
from polyopt.migration.gathering import REPORT
from polyopt.migration.trees import FILES

_OURS = {REPORT, FILE_NAME, *(name for names in FILES.values() for name in names)}


def check_output(folder: Path, inputs: Iterable[Path], force: bool) -> None:
    """Raise unless the folder is new, empty, or an earlier result that may be replaced."""
    shown, real = repr(str(folder)), folder.resolve()
    if not real.exists():
        return
    if not real.is_dir() or real == Path.cwd() or real.is_mount():
        raise CheckpointError(
            f"{shown} cannot be replaced by a new folder. Name one inside or beside it with -o."
        )
    if any(each.resolve().is_relative_to(real) for each in inputs):
        raise CheckpointError(
            f"{shown} holds the input, which is never changed. Name another folder with -o."
        )
    present = {each.name for each in real.iterdir()}
    if others := present - _OURS:
        raise CheckpointError(
            f"{shown} holds other files ({listing(sorted(others))}). Name a new folder with -o."
        )
    if present and not force:
        raise CheckpointError(
            f"{shown} already holds {listing(sorted(present))}. Replace that with --force."
        )


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then takes the place of `folder`."""
    target = folder.resolve()
    new, old = temporary_beside(target), temporary_beside(target)
    new.mkdir(parents=True)
    try:
        yield new
        for file in new.iterdir():
            sync(file)
        if target.exists():
            target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
