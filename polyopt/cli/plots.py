"""The pictures that `--plot` draws."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from polyopt.errors import CheckpointError
from polyopt.formats.output import check_replaceable, replacing_file
from polyopt.formats.refusals import is_out_of_memory


def check_plot(path: Path) -> None:
    """Raise now what would otherwise be raised after the runs."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        if is_out_of_memory(error):
            raise
        raise ImportError("--plot needs matplotlib: pip install 'polyopt[plot]'.") from None
    if (
        path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes()
        or not path.parent.is_dir()
    ):
        raise CheckpointError(
            "--plot takes a picture's name in a folder that exists, as drift.png, not "
            f"{str(path)!r}."
        )
    check_replaceable(path)


@contextlib.contextmanager
def _curves(result: Mapping[str, Any], path: Path) -> Iterator[Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, drifts in result["curves"].items():
        axes.plot(range(1, len(drifts) + 1), drifts, label=label)
    yield axes
    axes.set_yscale("symlog", linthresh=1e-8)  # Equal bits give a drift of 0.
    axes.set(xlabel="step", ylim=(0, None))
    axes.legend(frameon=False)
    with replacing_file(path) as new:
        figure.savefig(new, format=path.suffix[1:].lower())


def draw_drift(result: Mapping[str, Any], path: Path) -> None:
    first, second = (side["optimizer"] for side in result["sides"])
    with _curves(result, path) as axes:
        axes.axhline(result["floor"], color="0.5", linestyle=":", label="rounding floor")
        axes.set(ylabel="drift / distance moved", title=f"{second} against {first}")


def draw_gaps(result: Mapping[str, Any], path: Path) -> None:
    with _curves(result, path) as axes:
        if result["causes"]:
            label = f"first cause: {result['causes'][0]['kind']}"
            axes.axvline(result["step"], color="0.5", linestyle=":", label=label)
        axes.set(ylabel="gap / norm", title="B against A")
