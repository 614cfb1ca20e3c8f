"""Draw docs/performance.png from the table of speed-ups in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
FRAMEWORKS = ("PyTorch", "Paddle", "MindSpore")
TICKS = (1, 2, 5, 10, 20, 50)


def speed_ups(framework: str) -> list[tuple[str, float, float]]:
    """Return each row's name, and its speed-up on the large set and on the small."""
    table = PAGE.read_text().partition(f"### {framework}\n")[2].partition("\n#")[0]
    rows = [
        [re.sub("[*`]", "", cell).strip() for cell in line.split("|")[1:-1]]
        for line in table.splitlines()
    ]
    timed = [row for row in rows if row and re.fullmatch(r"[\d.]+ [\d.]+", f"{row[3]} {row[-1]}")]
    return [(row[0], float(row[3]), float(row[-1])) for row in timed]


def main() -> None:
    figure = Figure(figsize=(13, 5.4), layout="constrained")
    for axes, framework in zip(figure.subplots(1, 3, sharex=True), FRAMEWORKS, strict=True):
        names, large, small = zip(
            *sorted(speed_ups(framework), key=lambda row: row[1]), strict=True
        )
        axes.plot(large, names, "o", label="large set")
        axes.plot(small, names, "x", label="small set")
        axes.axvline(1, color="0.4", linewidth=1)
        axes.set(title=framework, xscale="log")
        axes.set_xticks(TICKS, labels=list(map(str, TICKS)))
        axes.grid(color="0.92")
    figure.supxlabel("speed-up over the fastest native choice")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main()
