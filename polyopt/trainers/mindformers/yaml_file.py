"""The YAML file of a MindFormers run, with the files that it inherits from."""

import os
from collections.abc import Sequence
from pathlib import Path

import yaml

from polyopt.errors import CheckpointError, listing
from polyopt.formats.mapped_files import map_file
from polyopt.formats.refusals import RefusalError, blaming, check_limit, quoted
from polyopt.trainers.settings import Settings, SettingsFile

SUFFIXES = (".yaml", ".yml")
_BASE = "base_config"
_LARGEST_BYTES, _MOST_FILES = 2**20, 100


def _load(path: Path) -> SettingsFile:
    with blaming(path):
        check_limit(len(data := map_file(path)), _LARGEST_BYTES, "bytes of YAML")
        try:
            values = yaml.safe_load(bytes(data))
        except (yaml.YAMLError, ValueError) as error:  # The second is for an impossible date.
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", error)
            where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
            raise RefusalError(
                f"is not valid YAML{where} ({quoted(problem)})", "Correct it, and save it as UTF-8"
            ) from None
        if not isinstance(values, dict):
            found = "nothing" if values is None else quoted(values)
            raise RefusalError(
                f"must hold keys and their values, but holds {found}", "Name the run's YAML file"
            )
    return SettingsFile(str(path), values)


def _with_bases(path: Path, opened: list[Path]) -> list[SettingsFile]:
    """Return a file and then its bases. `opened` collects the paths."""
    opened.append(path.resolve())
    own, inherited = _load(path), list[SettingsFile]()
    settings = Settings(own)
    names = settings.get(_BASE, str | tuple[str, ...], ())
    for name in reversed([names] if isinstance(names, str) else names):
        if not os.path.isfile(base := path.parent / name):
            raise CheckpointError(
                f"{settings.name(_BASE)} names {name!r}, but {str(base)!r} is no file. Copy it "
                "there: the run inherits settings from it."
            )
        if len(opened) > _MOST_FILES:
            raise CheckpointError(
                f"{settings.name(_BASE)} leads back to that file, or to more than {_MOST_FILES} "
                "others. Correct it."
            )
        # A file is merged into its bases, but a later base replaces an earlier one's whole section.
        taken = {key for each in inherited for key in each.values}
        inherited += [
            SettingsFile(each.name, {k: x for k, x in each.values.items() if k not in taken})
            for each in _with_bases(base, opened)
        ]
    return [own, *inherited]


def read_settings(paths: Sequence[Path]) -> Settings | None:
    """Read the one file among these from which none of the others inherits."""
    found, bases = {}, set[Path]()
    for path in paths:
        opened: list[Path] = []
        found[path] = _with_bases(path, opened)
        bases.update(opened[1:])
    own = [path for path in found if path.resolve() not in bases]
    if len(own) > 1:
        raise CheckpointError(
            f"{listing(x.name for x in own)} are several YAML files. Keep the run's own."
        )
    return Settings(*found[own[0]]) if own else None
