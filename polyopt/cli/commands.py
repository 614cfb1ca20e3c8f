"""The commands. A refusal is one line and exit status 2, and a crash has status 3."""

import contextlib
import io
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from typer import Argument, Option

from polyopt import __version__
from polyopt.advice import Caller, advising, worded
from polyopt.cli import arguments as arguments
from polyopt.cli import plots, terminal
from polyopt.conversion import inspection, write
from polyopt.conversion.folder import check_output
from polyopt.conversion.load import open_run
from polyopt.diff import runs
from polyopt.errors import CheckpointError, listing
from polyopt.formats.refusals import needing_memory
from polyopt.frameworks.catalogue import COMPARABLE, FRAMEWORKS, find_class
from polyopt.testing import comparison, device_report, verification
from polyopt.testing.worker import Worker, WorkerError

app = typer.Typer(
    help="Move training runs between PyTorch, Paddle and MindSpore, and compare their optimizers.",
    add_completion=False,
    epilog="A refusal has exit status 2, and a crash has status 3.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_TARGET_PANEL = "The target"
_REFUSED = 2
_CRASHED = 3
_COMMAND = Caller(is_command=True)
_OF_RUNS = _COMMAND._replace(
    options=("rename", "rules", "plot"),
    instead="`polyopt convert` has options for that. Compare what it writes.",
)
_OF_FOLDERS = _COMMAND._replace(
    options=("rules", "source_model", "target_model"),
    instead="Build the model whose weights the files hold, or convert again.",
)
_OF_CLASSES = _COMMAND._replace(
    options=("set", "set_first", "set_second", "to", "plot"), instead="Leave it out."
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"polyopt {__version__}")
        raise typer.Exit


@app.callback()
def _general_options(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Take the options that come before a command."""


def _run_and_print(
    as_json: bool,
    show: Callable[[Mapping[str, Any]], None],
    work: Callable[[], Any],
    refusing: Caller = _COMMAND,
) -> Any:
    """`refusing` has the command's options, if a refusal may advise another command's."""
    try:
        with advising(_COMMAND), needing_memory("running this command"):
            result = work()
    except (CheckpointError, ImportError, MemoryError, OSError, WorkerError) as error:
        with advising(refusing):
            reason = worded(str(error))
        if as_json:
            terminal.as_json({"verdict": "refused", "reason": reason})
        terminal.console(stderr=True).print(terminal.safe(f"Refused: {reason}"))
        raise typer.Exit(_REFUSED) from None
    (terminal.as_json if as_json else show)(result)
    return result


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    console = terminal.console(stderr=True)
    columns = "Converting", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda count, total: bar.update(task, advance=count, total=total)


@app.command()
def inspect(
    files: arguments.FilesArgument,
    as_json: arguments.JsonFlag = False,
    optimizer: arguments.OptimizerOption = None,
    set_: arguments.SetOption = None,
    group: arguments.GroupOption = None,
    step: arguments.StepOption = None,
    schedule: arguments.ScheduleOption = None,
    steps_per_epoch: arguments.StepsPerEpochOption = None,
    layer: arguments.LayerOption = None,
    names: arguments.NamesOption = None,
    order: arguments.OrderOption = None,
    members: arguments.MembersOption = None,
    frozen: arguments.FrozenOption = None,
    sparse_gradients: arguments.SparseGradientsOption = None,
    ignore: arguments.IgnoreOption = None,
    model_key: arguments.ModelKeyOption = None,
    optimizer_key: arguments.OptimizerKeyOption = None,
    drop_optimizer: arguments.DropOptimizerFlag = False,
    mixed_steps: arguments.MixedStepsFlag = False,
    rules: arguments.RulesOption = None,
) -> None:
    """Say what checkpoint files hold, and what a conversion would still need to know."""
    typed = dict(locals())
    _run_and_print(
        as_json,
        terminal.inspection,
        lambda: inspection.describe_files(files, arguments.load_options(typed)),
    )


def _target_option(name: str, metavar: str | None, text: str) -> Any:
    return Option(
        name, metavar=metavar, help=text, rich_help_panel=_TARGET_PANEL, show_default=False
    )


@app.command()
def convert(
    files: arguments.FilesArgument,
    to: Annotated[
        str,
        Option(metavar="TARGET", help=f"The format to write: {', '.join(write.TARGETS)}."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="The new folder to write.")
    ],
    force: Annotated[
        bool, Option("--force", help="Replace the result of an earlier conversion.")
    ] = False,
    as_json: arguments.JsonFlag = False,
    template: Annotated[
        Path | None,
        _target_option(
            "--template",
            "FILE",
            "The saved weights of a fresh target model, which give its names and layouts.",
        ),
    ] = None,
    rename: Annotated[
        list[str] | None,
        _target_option("--rename", "OLD=NEW", "Rename a tensor or a layer, as in 'model.*=*'."),
    ] = None,
    accept_pairing: Annotated[
        bool,
        _target_option(
            "--accept-pairing", None, "Accept a pairing of layers that only their order suggests."
        ),
    ] = False,
    skip: Annotated[
        list[str] | None,
        _target_option(
            "--skip",
            "PATTERN",
            "Untrained tensors that only one model has. The source's are dropped, and the "
            "template's keep their values.",
        ),
    ] = None,
    target_layer: Annotated[
        list[str] | None,
        _target_option("--target-layer", "PATTERN=KIND", "Like --layer, for the target model."),
    ] = None,
    target_optimizer: Annotated[
        str | None,
        _target_option(
            "--target-optimizer", "CLASS", "Write the state for this class, as paddle.AdamW."
        ),
    ] = None,
    approximate: Annotated[
        bool,
        _target_option("--approximate", None, "Accept anything that makes later updates differ."),
    ] = False,
    without: Annotated[
        list[str] | None,
        _target_option(
            "--without",
            "WHAT",
            "Go on without the schedule, the clipping, or whatever else a refusal names.",
        ),
    ] = None,
    qkv_blocks: Annotated[
        int | None,
        _target_option(
            "--qkv-blocks",
            "N",
            "How q, k and v are interleaved in a fused matrix: 1 if each is whole, or else the "
            "number of key heads.",
        ),
    ] = None,
    layout: Annotated[
        str | None,
        _target_option(
            "--layout",
            "NAME",
            "For paddlenlp, plain or unified, to write only one. For deepspeed, stages-1-2, for "
            "state that stage 3 cannot load.",
        ),
    ] = None,
    optimizer: arguments.OptimizerOption = None,
    set_: arguments.SetOption = None,
    group: arguments.GroupOption = None,
    step: arguments.StepOption = None,
    schedule: arguments.ScheduleOption = None,
    steps_per_epoch: arguments.StepsPerEpochOption = None,
    layer: arguments.LayerOption = None,
    names: arguments.NamesOption = None,
    order: arguments.OrderOption = None,
    members: arguments.MembersOption = None,
    frozen: arguments.FrozenOption = None,
    sparse_gradients: arguments.SparseGradientsOption = None,
    ignore: arguments.IgnoreOption = None,
    model_key: arguments.ModelKeyOption = None,
    optimizer_key: arguments.OptimizerKeyOption = None,
    drop_optimizer: arguments.DropOptimizerFlag = False,
    mixed_steps: arguments.MixedStepsFlag = False,
    rules: arguments.RulesOption = None,
) -> None:
    """Write a run as a framework's files or a trainer's folder, and print code that resumes it.

    A PATTERN names tensors or layers, with * for any text and commas between alternatives.
    """
    typed = dict(locals())

    def work() -> dict[str, Any]:
        check_output(output, files, force)
        with _progress() as progress:
            return write.convert(
                open_run(files, arguments.load_options(typed)),
                to,
                output,
                template=template,
                rename=arguments.pairs(rename, "--rename"),
                accept_pairing=accept_pairing,
                skip=",".join(skip or ()),
                target_layer=arguments.pairs(target_layer, "--target-layer"),
                target_optimizer=target_optimizer,
                approximate=approximate,
                without=without or (),
                force=force,
                progress=progress,
                qkv_blocks=qkv_blocks,
                layout=layout,
            )

    _run_and_print(as_json, terminal.conversion, work)


@app.command()
def verify(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder that convert wrote.")],
    source_model: Annotated[
        str | None,
        Option(
            metavar="FILE:FUNCTION",
            help="A function without arguments that returns the source's model, or (model, batch). "
            "Its file is imported in the framework's own process.",
        ),
    ] = None,
    target_model: Annotated[
        str | None,
        Option(
            metavar="FILE:FUNCTION",
            help="Likewise for the target's model. Without a batch of its own, it gets that one.",
        ),
    ] = None,
    as_json: arguments.JsonFlag = False,
    rules: arguments.RulesOption = None,
) -> None:
    """Step a conversion's two optimizers on the same gradients, and compare the weights.

    With --source-model and --target-model, also run one batch through both models.
    The exit status is 1 unless the verdict is "equivalent".
    """
    result = _run_and_print(
        as_json,
        terminal.verification,
        lambda: verification.verify(
            folder, arguments.rule_classes(rules), source_model, target_model
        ),
        _OF_FOLDERS,
    )
    raise typer.Exit(result["verdict"] != "equivalent")


@app.command()
def diff(
    first: Annotated[Path, Argument(metavar="A", help="A record's folder, or a checkpoint.")],
    second: Annotated[Path, Argument(metavar="B", help="Another of the same kind.")],
    rename: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Pair A's tensor or layer OLD with B's NEW."),
    ] = None,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw the gap between two records. It needs matplotlib."),
    ] = None,
    as_json: arguments.JsonFlag = False,
    rules: arguments.RulesOption = None,
) -> None:
    """Find where two runs diverge, and say why.

    The exit status is 1 unless the verdict is "equivalent".

    The JSON has the verdict, and the first difference's step, stage, layer and tensors.
    Each of its causes has those four too, and a kind, a cause, a fix and an effect.
    Its notes say what could not be determined, and its curves have each step's gaps.
    """

    def work() -> dict[str, Any]:
        if plot:
            plots.check_plot(plot)
        result = runs.diff(
            first, second, arguments.pairs(rename, "--rename"), arguments.rule_classes(rules)
        )
        if plot and result["steps"]:
            plots.draw_gaps(result, plot)
        elif plot:
            result["notes"].append("There are no steps to draw, so --plot wrote nothing.")
        return result

    result = _run_and_print(as_json, terminal.difference, work, _OF_RUNS)
    raise typer.Exit(result["verdict"] != "equivalent")


@app.command()
def explain(
    optimizer: Annotated[str, Argument(metavar="CLASS", help="As mindspore.AdamWeightDecay.")],
    to: Annotated[
        list[str] | None, Option(metavar="|".join(COMPARABLE), help="Where to find an equivalent.")
    ] = None,
    set_: arguments.SetOption = None,
    as_json: arguments.JsonFlag = False,
) -> None:
    """Say what a class computes, and what computes the same in another framework."""

    def work() -> dict[str, Any]:
        if unknown := set(to or ()) - COMPARABLE.keys():
            raise CheckpointError(f"--to takes {listing(COMPARABLE)}, not {listing(unknown)}.")
        native = find_class(optimizer, needs_files=False)
        return inspection.explain(native, arguments.settings(set_), to or ())

    _run_and_print(as_json, terminal.explanation, work, _OF_CLASSES)


@app.command()
def compare(
    first: Annotated[str, Argument(metavar="FIRST", help="As torch.RMSprop.")],
    second: Annotated[str, Argument(metavar="SECOND", help="As paddle.RMSProp.")],
    set_: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="NAME=VALUE",
            help="An argument for both classes, under either one's name for it.",
        ),
    ] = None,
    set_first: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An argument for the first alone.")
    ] = None,
    set_second: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An argument for the second alone.")
    ] = None,
    steps: Annotated[int, Option(min=1, max=10_000, help="How many steps to take.")] = 50,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the drift. It needs matplotlib.")
    ] = None,
    as_json: arguments.JsonFlag = False,
) -> None:
    """Run two optimizers on the same gradients, and say why they diverge.

    The exit status is 1 unless the verdict is "equivalent".
    """

    def work() -> dict[str, Any]:
        natives = [find_class(each, needs_files=False) for each in (first, second)]
        each = [
            arguments.settings(set_first, "--set-first"),
            arguments.settings(set_second, "--set-second"),
        ]
        if plot:
            plots.check_plot(plot)
        with Worker(natives[0].framework) as one, Worker(natives[1].framework) as other:
            result = comparison.compare(
                natives, arguments.settings(set_), each, steps, [one, other]
            )
        if plot:
            plots.draw_drift(result, plot)
        return result

    result = _run_and_print(as_json, terminal.comparison, work, _OF_CLASSES)
    raise typer.Exit(result["verdict"] != "equivalent")


@app.command()
def check_device(
    framework: Annotated[
        str | None, Option(metavar="|".join(FRAMEWORKS), help="By default, the first installed.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="As the framework spells it. By default, its own.")
    ] = None,
    rule: Annotated[list[str] | None, Option(metavar="NAME", help="Only this rule.")] = None,
    engine: Annotated[list[str] | None, Option(metavar="NAME", help="Only this engine.")] = None,
    width: Annotated[
        int, Option(min=0, help="Of the four transformer layers that are timed. 0 times nothing.")
    ] = 1024,
    as_json: arguments.JsonFlag = False,
) -> None:
    """Step every rule on an accelerator, and time it. Exit 1 unless all agree with the CPU."""
    result = _run_and_print(
        as_json,
        terminal.device_report,
        lambda: device_report.check_device(framework, device, rule or (), engine or (), width),
    )
    raise typer.Exit(result["verdict"] != "equivalent")


def main() -> None:
    # An ordinary exit lets half-written output and child processes be cleared away.
    for each in signal.Signals:
        # nohup has the process ignore SIGHUP, and Windows lacks it.
        if each.name in ("SIGTERM", "SIGHUP") and signal.getsignal(each) != signal.SIG_IGN:
            signal.signal(each, lambda number, frame: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character of a table.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="polyopt")
    except Exception:  # Python would exit with 1, which a script takes for "the runs diverge".
        traceback.print_exc()
        sys.exit(_CRASHED)
