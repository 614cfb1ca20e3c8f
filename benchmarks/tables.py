"""Print measurements as the tables of docs/performance.md."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

TITLES = {"torch": "PyTorch", "paddle": "Paddle", "mindspore": "MindSpore"}
_SETS = {
    "resnet50": "ResNet-50",
    "bfloat16": "large, bfloat16",
    "groups": "500 groups",
    "columns": "first step",
    "training": "whole training step",
    "backward": "stepping in backward",
    "tiny": "tiny, 100 steps",
    "state": "small",
}
_LOSING = 0.95
_NOTABLE_MEGABYTES = 16


class Result(NamedTuple):
    """One row on one tensor set. Times are in seconds."""

    framework: str
    tensor_set: str
    name: str
    ours: float
    natives: dict[str, float]
    floor: float | None
    first_step: float
    extra_megabytes: float

    def label(self) -> str:
        return re.sub(r"^\S+", r"`\g<0>`", self.name)

    def fastest_native(self) -> str:
        if not self.natives:
            return "-"
        name = min(self.natives, key=self.natives.__getitem__)
        return f"{_milliseconds(self.natives[name])} ({name})"

    def speed_up(self) -> str:
        if not self.natives:
            return "-"
        ratio = min(self.natives.values()) / self.ours
        return f"**{ratio:.2f}**" if ratio < _LOSING else f"{ratio:.2f}"

    def cells(self) -> list[str]:
        """Return the time, its ratio to the floor, the native time and the speed-up."""
        floor = f"{self.ours / self.floor:.2f}" if self.floor else "-"
        return [_milliseconds(self.ours), floor, self.fastest_native(), self.speed_up()]


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{0 if seconds >= 0.02 else 1}f}"


def _table(headings: Sequence[str], words: int, rows: Iterable[Sequence[str]]) -> str:
    """The first so many columns hold words, and the others numbers."""
    rule = "|" + "---|" * words + "---:|" * (len(headings) - words)
    first, *rest = [
        f"| {' | '.join(cells)} |".replace("|  |", "| |") for cells in (headings, *rows)
    ]
    return "\n".join([first, rule, *rest])


def _framework(title: str, results: list[Result]) -> Iterator[str]:
    cells = {(each.name, each.tensor_set): each.cells() for each in results}
    rows = []
    for name, label in {each.name: each.label() for each in results}.items():
        large, small = (cells.get((name, size), ["-"] * 4) for size in ("large", "small"))
        rows.append([label, large[0], large[1], large[3], small[0], small[3]])
    yield f"### {title}"
    yield _table(["", "Large, ms", "× floor", "Speed-up", "Small, ms", "Speed-up"], 1, rows)  # noqa: RUF001
    first = results[0]
    peaks = [
        f"{each.label()} by {each.extra_megabytes:.0f} MiB on the {each.tensor_set} set"
        for each in results
        if each.extra_megabytes >= _NOTABLE_MEGABYTES
    ]
    memory = f"No step raises the peak memory by {_NOTABLE_MEGABYTES} MiB or more."
    if peaks:
        memory = f"These steps raise the peak memory: {', '.join(peaks)}."
    yield (
        f"The first step of {first.label()} on the {first.tensor_set} set, with its compilation, "
        f"takes {first.first_step:.2f} s.\n{memory}"
    )


def sections(results: Sequence[Result], peers: bool = False) -> Iterator[str]:
    """Yield headings, tables and paragraphs."""
    main = [] if peers else [each for each in results if each.tensor_set in ("small", "large")]
    for framework, title in TITLES.items():
        if own := [each for each in main if each.framework == framework]:
            yield from _framework(title, own)
    rows = [
        [f"{TITLES[each.framework]} {each.label()}", _SETS.get(name, name), *each.cells()]
        for each in results
        if each not in main
        for name in [each.tensor_set]
    ]
    if rows:
        yield "### Compiled peers" if peers else "### Other tensor sets"
        other = "Peer, ms" if peers else "Fastest native, ms"
        yield _table(["", "Set", "ms", "× floor", other, "Speed-up"], 2, rows)  # noqa: RUF001
