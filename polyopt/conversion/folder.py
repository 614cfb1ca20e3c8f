"""An output folder that appears whole, or not at all."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path, PurePath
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


def _strangers(folder: Path, listed: Collection[str]) -> list[str]:
    """Return what the folder holds besides the listed files and the folders that they lie in."""
    parents = {parent for name in listed for parent in PurePath(name).parents}
    found, waiting = [], list(folder.iterdir())
    while waiting:
        name = (path := waiting.pop()).relative_to(folder)
        if name in parents and path.is_dir() and not path.is_symlink():
            waiting += path.iterdir()
        elif not (name.as_posix() in listed and path.is_file()):
            found.append(name.as_posix())
    return found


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
    if others := _strangers(real, _listed(real)):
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
    private = most_private(filter(Path.is_file, earlier.rglob("*")))
    for each in sorted(new.rglob("*"), reverse=True):
        former = earlier / each.relative_to(new)
        copy_access(former if former.exists() else private if each.is_file() else earlier, each)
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
    counts, stopping = queue.SimpleQueue[int | Future[None]](), threading.Event()

    def advance(count: int) -> None:
        if stopping.is_set():
            raise CancelledError
        counts.put(count)

    def write(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        writers[name](folder / name, progress=advance)
        sync(folder / name)

    with ThreadPoolExecutor() as pool:
        try:
            for name in writers:
                pool.submit(write, name).add_done_callback(counts.put)
            for _ in writers:
                while not isinstance(news := counts.get(), Future):
                    progress(news)
                news.result()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)
