"""An output folder that appears whole, or not at all."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec import Struct

from polyopt.checkpoint.file import FILE_NAME
from polyopt.errors import CheckpointError, listing
from polyopt.formats.blocks import Progress
from polyopt.formats.output import (
    NEW,
    OLD,
    copy_access,
    folder_beside,
    most_private,
    real_path,
    remove_abandoned,
    sync,
)
from polyopt.formats.schema import FieldError, validated
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.files import read_json
from polyopt.frameworks.report_file import REPORT


class _WrittenTarget(Struct):
    framework: str
    optimizer: Any


class _Manifest(Struct):
    """The little of a report that tells which files it came with. The rest may have been edited."""

    polyopt_report: Any
    target: _WrittenTarget
    files: list[str] | None = None


def _listed(folder: Path) -> set[str]:
    """Return the files that an earlier conversion says it wrote."""
    try:
        report = validated(_Manifest, read_json(folder / REPORT))
    except (CheckpointError, FieldError):
        return set()
    if report.files is not None:
        return {REPORT, *report.files}
    # Version 0.1.0 listed them by their framework alone.
    to = report.target.framework
    usual = FRAMEWORKS[to].file_names if to in FRAMEWORKS else [FILE_NAME]
    return {REPORT, *(usual if report.target.optimizer else usual[:1])}


def check_output(folder: Path, inputs: Iterable[Path], force: bool) -> None:
    """Raise unless the folder is new, empty, or an earlier result that may be replaced."""
    label, real = repr(str(folder)), real_path(folder)
    remove_abandoned(real.parent)  # This may put back an earlier result.
    if not real.exists():
        return
    if not real.is_dir() or real == Path.cwd() or real.is_mount():
        raise CheckpointError(
            f"{label} cannot be replaced by a new folder. Name one inside or beside it with -o."
        )
    if any(real_path(each).is_relative_to(real) for each in inputs):
        raise CheckpointError(
            f"{label} holds the input, which is never changed. Name another folder with -o."
        )
    if not os.access(real, os.W_OK):
        raise CheckpointError(f"{label} is read-only for you. Name another folder with -o.")
    present = {each.name for each in real.iterdir()}
    ours = {name for name in present & _listed(real) if (real / name).is_file()}
    if others := present - ours:
        raise CheckpointError(
            f"{label} holds {listing(sorted(others))}, which no report of polyopt's lists. Name a "
            "new folder with -o."
        )
    if present and not force:
        raise CheckpointError(
            f"{label} already holds {listing(sorted(present))}. Replace that with --force."
        )


def _copy_folder_access(earlier: Path, new: Path) -> None:
    """A file with a new name is as private as the most private of the earlier ones."""
    private = most_private(earlier.iterdir())
    for each in new.iterdir():
        copy_access(earlier / each.name if (earlier / each.name).exists() else private, each)
    copy_access(earlier, new)


@contextlib.contextmanager
def replacing(folder: Path, force: bool) -> Iterator[Path]:
    """Yield a folder to fill, which then takes the place of `folder`."""
    target = real_path(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    with folder_beside(target) as temporary:
        (new := temporary / NEW).mkdir()
        yield new
        check_output(folder, (), force)  # Something may have been put there meanwhile.
        if target.exists():
            _copy_folder_access(target, new)
            target.rename(temporary / OLD)
        new.rename(target)


def write_together(
    folder: Path, writers: Mapping[str, Callable[..., None]], progress: Progress
) -> None:
    """Write each file to disk on a thread of its own. `progress` is called on this one."""
    counts, stopping = queue.SimpleQueue[int | None](), threading.Event()

    def advance(count: int) -> None:
        if stopping.is_set():
            raise CancelledError
        counts.put(count)

    def write(name: str) -> None:
        writers[name](folder / name, progress=advance)
        sync(folder / name)

    with ThreadPoolExecutor() as pool:
        try:
            jobs = [pool.submit(write, name) for name in writers]
            for job in jobs:
                job.add_done_callback(lambda _: counts.put(None))
            for _ in jobs:
                for count in iter(counts.get, None):
                    progress(count)
                for job in filter(Future.done, jobs):
                    job.result()
        finally:
            stopping.set()
