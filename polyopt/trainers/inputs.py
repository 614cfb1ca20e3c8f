"""The files that a user names, as a trainer's reader sees them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from polyopt.checkpoint.findings import Findings
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.catalogue import FRAMEWORKS, find_class
from polyopt.frameworks.files import expand, read, read_json, read_report
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.load_options import LoadOptions, ReadContext, check_apply
from polyopt.frameworks.raw import FileContents, RunContents
from polyopt.frameworks.report_file import REPORT
from polyopt.trainers.settings import Settings

CONFIG = "config.json"
_COMPANIONS = (".json", ".yaml", ".yml", "training_args.bin", "trainer_state.bin")


class RawRun(NamedTuple):
    """What a reader found in a run's files, before it is assembled into a checkpoint."""

    framework: Framework
    contents: RunContents
    context: ReadContext


class Inputs:
    """The files and folders of one run. `default` is the framework if no file's format tells."""

    def __init__(self, paths: Sequence[Path], options: LoadOptions, default: Framework) -> None:
        self.paths, self.options, self._default = paths, options, default
        self._stated = find_class(options["optimizer"]) if "optimizer" in options else None
        # A reader that joins all ranks' files leaves the result here, under the first one's path.
        self.joined: dict[Path, FileContents] = {}

    @cached_property
    def named(self) -> dict[str, Path]:
        """The given paths and the contents of the given folders, by file name."""
        inside = {
            x.name: x for each in filter(Path.is_dir, self.paths) for x in sorted(each.iterdir())
        }
        return inside | {each.name: each for each in self.paths}

    def json(self, name: str) -> dict[str, Any] | None:
        found = read_json(self.named[name]) if name in self.named else None
        if name in self.named and not isinstance(found, dict):
            raise CheckpointError(
                f"{str(self.named[name])!r} must hold a JSON object. Restore it, or name the "
                "other files."
            )
        return found

    def settings(self, name: str) -> Settings:
        """Return a JSON file's settings, which are empty if the file is not there."""
        return Settings.of(self.named.get(name, name), self.json(name))

    @cached_property
    def checkpoint_files(self) -> list[Path]:
        def accompanies(path: Path) -> bool:
            return path.name.endswith(_COMPANIONS) and not path.name.endswith(".index.json")

        named = [each for each in self.paths if not accompanies(each)] or self.paths
        return [file for path in named for file in expand(path)]

    @cached_property
    def contents(self) -> dict[Path, FileContents]:
        return {file: self.joined.get(file) or read(file) for file in self.checkpoint_files}

    def only_tree(self) -> tuple[Path, Any]:
        """Return the first file, and its dictionary if the run has no other file, or else {}."""
        (file, contents), *others = self.contents.items()
        return file, contents.tree if isinstance(contents.tree, dict) and not others else {}

    def context(self, framework: Framework) -> ReadContext:
        if self._stated and self._stated.framework != framework.name:
            raise CheckpointError(
                f"The files are {framework.name}'s, but --optimizer names {self._stated}. It is "
                "the class that wrote them."
            )
        check_apply(self.options, framework.name, framework.load_options)
        report = read_report(self.named[REPORT]) if REPORT in self.named else None
        ours = report and report["target"]["framework"] == framework.name
        return ReadContext(self.options, Findings(), self._stated, report if ours else None)

    def framework_of(self, files: Iterable[FileContents]) -> Framework:
        kinds = {each.kind for each in files}
        found = [x for x in FRAMEWORKS.values() if kinds & x.kinds]
        if len(found) > 1:
            raise CheckpointError(
                f"The files are of several frameworks ({listing(sorted(x.name for x in found))}). "
                "Name those of one run."
            )
        stated = FRAMEWORKS[self._stated.framework] if self._stated else self._default
        return found[0] if found else stated

    def saved(self, files: Mapping[Path, FileContents] | None = None) -> RawRun:
        """Find the run in the files, or in what a trainer's reader has made of them."""
        files = self.contents if files is None else files
        context = self.context(framework := self.framework_of(files.values()))
        return RawRun(framework, framework.find_run(files, context), context)

    def rearranged(self, tree: Mapping[str, Any]) -> RawRun:
        """Like `saved`, with another tree in the place of `only_tree`."""
        ((file, contents),) = self.contents.items()
        return self.saved({file: contents._replace(tree=tree)})


Reader = Callable[[Inputs], RawRun | None]  # It returns None for another trainer's files.


def unknown_layout(trainer: str, sign: str, remedy: str) -> CheckpointError:
    return CheckpointError(
        f"This is a layout of {trainer} that polyopt does not know: {sign}. {remedy}."
    )
