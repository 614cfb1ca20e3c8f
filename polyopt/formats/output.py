"""Output that appears whole, and that nobody can read who could not read what it replaces.

It is written in a private temporary folder, which the next run removes if this one is killed.
A folder's process holds a lock on a file inside it. The system releases that lock however the
process ends, so a folder whose lock is free is abandoned.

One from another host is removed only after a day without a change. Another user's is left, as is
any on a file system without locks. If it holds the earlier result that --force had moved aside,
that is put back, or stays in its `old` if the place is taken.

If the output cannot be given the earlier group, its group gets no rights. In a replaced folder, a
file with a new name is as private as the most private of the earlier files.
"""

import contextlib
import errno
import os
import platform
import re
import secrets
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from polyopt.errors import CheckpointError
from polyopt.formats.mapped_files import special_kind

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


_ACCESS_LIST = "system.posix_acl_access"


def real_path(path: str | os.PathLike[str]) -> Path:
    """Follow links. Unlike `Path.resolve`, this leaves a loop for the first use to report."""
    return Path(os.path.realpath(path))


def sync(path: Path) -> None:
    with path.open("rb+") as written:
        os.fsync(written.fileno())


def _copy_access_list(earlier: Path, new: Path) -> None:
    """Where a file has such a list, the group's bits of its mode are only that list's mask."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # It may have inherited one from its folder.
            os.removexattr(new, _ACCESS_LIST)
        try:
            os.setxattr(new, _ACCESS_LIST, os.getxattr(earlier, _ACCESS_LIST))
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.ENOTSUP):
                raise


def copy_access(earlier: Path | None, new: Path) -> None:
    """Give `new` the owner, group and permissions of `earlier`, if that exists."""
    if sys.platform == "win32" or earlier is None or not earlier.exists():
        return
    status = earlier.stat()
    mode = stat.S_IMODE(status.st_mode)
    try:
        if new.stat().st_gid != status.st_gid:
            os.chown(new, -1, status.st_gid)
        _copy_access_list(earlier, new)
    except OSError:  # The group's rights would go to other people.
        mode &= ~stat.S_IRWXG
    if stat.S_IMODE(new.stat().st_mode) != mode:  # Some file systems refuse every chmod.
        new.chmod(mode)
    with contextlib.suppress(OSError):  # Only root can give a file away.
        os.chown(new, status.st_uid, -1)


def most_private(files: Iterable[Path]) -> Path | None:
    """Return the file that others, and then its group, may do least with."""

    def rights(path: Path) -> tuple[int, int]:
        mode = path.stat().st_mode
        return mode & stat.S_IRWXO, mode & stat.S_IRWXG

    return min(files, key=rights, default=None)


def check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_dir() and (kind := special_kind(path)):
        raise CheckpointError(f"{str(path)!r} is {kind}, not a regular file. Name another file.")


@contextlib.contextmanager
def replacing_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` once its data is on disk."""
    check_replaceable(Path(path))
    target = real_path(path)
    remove_abandoned(target.parent)
    with folder_beside(target) as temporary:
        yield (new := temporary / NEW)
        sync(new)
        copy_access(target if target.is_file() else None, new)
        new.replace(target)
