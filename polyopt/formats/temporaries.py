"""Private temporary folders, and the removal of those that a killed process left.

A folder's process holds a lock on a file inside it. The system releases that lock however the
process ends, so a folder whose lock is free is abandoned.
"""

import contextlib
import os
import platform
import re
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

NEW = "new"  # the output that is being written
OLD = "old"  # an earlier output folder, moved aside until the new one has taken its place
_LOCK = "lock"  # It holds the machine's name and the output's, with a slash between them.
_NAME = re.compile(r"\.polyopt-[0-9a-f]{16}\.tmp")
# Some network file systems do not share locks, so another machine's folder must also be this old.
_IDLE_SECONDS = 24 * 3600


def _lock(file: IO[bytes], wait: bool) -> None:
    if sys.platform == "win32":
        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(folder: Path, target: Path) -> None:
    """Put back an earlier output that was not replaced. If that fails, everything stays."""
    if (folder / OLD).exists() and (folder / NEW).exists():
        (folder / OLD).rename(target)
    for each in folder.iterdir():  # The lock goes last, so that another run can finish this.
        if each.is_dir():
            shutil.rmtree(each)
        elif each.name != _LOCK:
            each.unlink()
    shutil.rmtree(folder)


def _is_idle(folder: Path) -> bool:
    changed = max(each.lstat().st_mtime for each in (folder, *folder.rglob("*")))
    return time.time() - changed > _IDLE_SECONDS


def _remove_if_abandoned(folder: Path) -> None:
    if folder.is_symlink() or (sys.platform != "win32" and folder.stat().st_uid != os.geteuid()):
        return
    with (folder / _LOCK).open("rb+") as lock:
        _lock(lock, wait=False)
        machine, slash, name = os.fsdecode(lock.read()).rpartition("/")
    if (slash and machine == platform.node()) or _is_idle(folder):
        _remove(folder, folder.parent / name)


def remove_abandoned(parent: Path) -> None:
    """Remove the temporary folders in `parent` whose process has ended. This never fails."""
    with contextlib.suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(parent)):
            with contextlib.suppress(OSError):  # It is in use, or another run has removed it.
                _remove_if_abandoned(parent / name)


@contextlib.contextmanager
def folder_beside(target: Path) -> Iterator[Path]:
    """Yield a folder that only this user can enter, on the file system of `target`."""
    folder = target.with_name(f".polyopt-{secrets.token_hex(8)}.tmp")
    try:
        folder.mkdir(mode=0o700)
    except OSError as error:  # The user knows the folder's parent, and not its random name.
        raise OSError(error.errno, error.strerror, str(target.parent)) from None
    try:
        with (folder / _LOCK).open("wb") as lock:
            # Where a file system has no locks, no other run can take this one either.
            with contextlib.suppress(OSError):
                _lock(lock, wait=True)
            lock.write(os.fsencode(f"{platform.node()}/{target.name}"))
            lock.flush()
            yield folder
    finally:
        with contextlib.suppress(OSError):
            _remove(folder, target)


def scratch_folder() -> contextlib.AbstractContextManager[Path]:
    """Return a context with a private folder in `TMPDIR`."""
    parent = Path(tempfile.gettempdir())
    remove_abandoned(parent)
    return folder_beside(parent / "scratch")
