"""The picture that `compare --plot` draws."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polyopt.errors import CheckpointError


def check_plot(path: Path) -> None:
    """Raise now what would otherwise be raised after the runs."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install 'polyopt[plot]'.") from None
    if (
        path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes()
        or not path.parent.is_dir()
    ):
        raise CheckpointError(
            "--plot takes a picture's name in a folder that exists, as drift.png, not "
            f"{str(path)!r}."
        )


def draw(result: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, drifts in result["curves"].items():
        axes.plot(range(1, len(drifts) + 1), drifts, label=label)
    axes.axhline(result["floor"], color="0.5", linestyle=":", label="rounding floor")
    axes.set_yscale("symlog", linthresh=1e-8)  # Equal bits give a drift of 0.
    first, second = (side["optimizer"] for side in result["sides"])
    axes.set(
        xlabel="step",
        ylabel="drift / distance moved",
        title=f"{second} against {first}",
        ylim=(0, None),
    )
    axes.legend(frameon=False)
    figure.savefig(path)
