"""An output file that appears whole, and that nobody can read who could not read the last one."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from polyopt.errors import CheckpointError
from polyopt.formats.mapping import special_kind
from polyopt.formats.temporaries import NEW, folder_beside, remove_abandoned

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
