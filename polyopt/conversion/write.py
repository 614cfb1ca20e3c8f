"""`convert`: check its arguments, and write a run's new files and its report as one folder."""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from polyopt.advice import advising
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import OMITTABLE
from polyopt.checkpoint.fit import Rename
from polyopt.conversion.assembly import provenance_of
from polyopt.conversion.folder import check_output, replacing, write_together
from polyopt.conversion.framework_files import FrameworkDestination
from polyopt.conversion.output import ConvertOptions, native_files, own_file
from polyopt.conversion.report import report_of
from polyopt.conversion.training import RESTATABLE, restated
from polyopt.errors import CheckpointError, listing
from polyopt.formats.output import sync
from polyopt.formats.refusals import needing_memory
from polyopt.formats.schema import to_json
from polyopt.frameworks.catalogue import FRAMEWORKS, check_has_files
from polyopt.frameworks.load_options import (
    StrPath,
    after_load,
    check_count,
    checked_types,
    prepared,
)
from polyopt.frameworks.report_file import REPORT
from polyopt.rule import Rule
from polyopt.schedules import Schedule
from polyopt.trainers.catalogue import WRITERS
from polyopt.trainers.destination import Request

TARGETS = (*FRAMEWORKS, *WRITERS, "polyopt")


@advising(after_load({"to", "approximate", "force", *ConvertOptions.__annotations__, *RESTATABLE}))
def convert(
    checkpoint: Checkpoint,
    to: str,
    output: StrPath,
    *,
    template: StrPath | None = None,
    rename: Rename | None = None,
    accept_pairing: bool = False,
    skip: str | None = None,
    target_layer: Mapping[str, str] | None = None,
    target_optimizer: str | None = None,
    approximate: bool = False,
    without: Collection[str] = (),
    force: bool = False,
    rules: Iterable[type[Rule]] = (),
    progress: Callable[[int, int], None] | None = None,
    qkv_blocks: int | None = None,
    steps_per_epoch: int | None = None,
    layout: str | None = None,
    layer: Mapping[str, str] | None = None,
    schedule: Schedule | str | None = None,
    step: int | None = None,
) -> dict[str, Any]:
    """Write a checkpoint into a new folder as another framework's or a trainer's own files.

    The folder appears whole, or not at all. Each keyword but `progress` is the option of `polyopt
    convert` with the same name. A pattern names tensors or layers, with `*` for any text and commas
    between alternatives.

    Args:
        checkpoint: The run, as from `polyopt.load` or an adapter's `export`.
        to: A framework ("torch", "paddle" or "mindspore"), a trainer ("transformers", "paddlenlp",
            "mindformers" or "deepspeed"), or "polyopt" for polyopt's own file.
        output: The folder to write.
        template: A file or folder with the fresh weights of the target model, which give its names,
            shapes, ties and layouts. Without it, the target is taken to have the same names, and
            its framework's own layers.
        rename: Maps the checkpoint's names to the target's. It is a function of a name, or a
            dictionary of tensors, layers or patterns, as in `{"model.*": "*"}`.
        accept_pairing: Whether to accept a pairing of layers that only their order suggests. The
            verdict then says so.
        skip: A pattern of buffers and frozen tensors that only one of the models has. The source's
            are dropped, and the template's keep their values.
        target_layer: Maps patterns to the kind of the target's layers, where its files cannot tell.
            The kinds are those of `layer` in `polyopt.load`.
        target_optimizer: The native class to write the state for, as in "paddle.AdamW". By default
            it is one that implements the same update, or else polyopt's `Optimizer`.
        approximate: Whether to accept that later updates differ from the saved run's, as when
            Adafactor's matrix is split, `target_optimizer` computes something else, or a native
            class takes stochastically rounded weights.
        without: What to leave out although later updates depend on it, which makes the verdict
            "approximate". It lists any of "schedule" (which keeps the present learning rate),
            "momentum_cycle", "clipping", "loss_scale", "penalties", "centralization",
            "pending_gradients", "lazy_rows", "formula_term", "qk_clip" and "trainer_settings". A
            refusal names the one that is needed.
        force: Whether to replace the result of an earlier conversion in `output`. A folder that
            holds anything else is refused.
        rules: The classes of your own rules that the run used.
        progress: A function that is told the number of bytes just written, and the total.
        qkv_blocks: How often q, k and v take turns in a matrix that holds all three: 1 if each is
            whole, or the number of key heads.
        steps_per_epoch: The length of an epoch, where the saved schedule counts epochs and the
            target counts steps.
        layout: For "paddlenlp", "plain" or "unified" writes that layout alone. For "deepspeed",
            "stages-1-2" accepts state that stage 3 cannot load.
        layer: The kind of the source's layers, as in `polyopt.load`.
        schedule: The schedule's function, as in `polyopt.load`.
        step: The number of steps taken, as in `polyopt.load`.

    Returns:
        The report, as the folder's report.json has it. Its "verdict" says whether the run goes on
        the same, and its "code" resumes the run.

    Raises:
        CheckpointError: The target cannot go on with the run, the folder is in use, or an argument
            has a wrong value. Nothing was written.

    Examples:
        >>> import polyopt, torch
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model(torch.ones(3)).sum().backward()
        >>> optimizer.step()
        >>> torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
        >>> checkpoint = polyopt.load("run.pt", optimizer="torch.AdamW")
        >>> report = polyopt.convert(checkpoint, "paddle", "for_paddle")
        >>> report["verdict"], report["files"]
        ('equivalent', ['model.pdparams', 'optimizer.pdopt'])
    """
    if to not in TARGETS:
        check_has_files(str(to))
        raise CheckpointError(f"The target must be one of {listing(TARGETS)}, not {to!r}.")
    given = {
        "template": template,
        "rename": rename,
        "accept_pairing": accept_pairing,
        "skip": skip,
        "target_layer": target_layer,
        "target_optimizer": target_optimizer,
        "without": without,
        "rules": rules,
        "qkv_blocks": qkv_blocks,
        "steps_per_epoch": steps_per_epoch,
        "layout": layout,
    }
    options: ConvertOptions = checked_types(given, ConvertOptions)
    check_count("--qkv-blocks", qkv_blocks)
    check_count("--steps-per-epoch", steps_per_epoch)
    if not set(without) <= set(OMITTABLE):
        raise CheckpointError(
            f"Give {listing(OMITTABLE, 12)} to --without, not {listing(without)}."
        )
    provenance, folder = provenance_of(checkpoint), Path(output)
    check_output(folder, [*provenance.paths, *([Path(template)] if template else [])], force)
    framework, cls = WRITERS.get(to) or (FRAMEWORKS.get(to), FrameworkDestination)
    if layout is not None and layout not in cls.layouts:
        raise CheckpointError(
            f"The layouts of {to} are {listing(cls.layouts)}, not {layout!r}. Leave out --layout."
        )

    findings = copy.deepcopy(provenance.findings)
    checkpoint = restated(
        checkpoint, prepared({"layer": layer, "schedule": schedule, "step": step})
    )
    if schedule is not None:
        findings.retract("schedule")
    request = Request(folder, findings, approximate, steps_per_epoch, layout)
    if framework is None:
        ready = own_file(checkpoint, request, options)
    else:
        ready = native_files(checkpoint, to, cls(framework, request), options)
    if ready.checkpoint.groups:
        findings.check_omissions(without, approximate)
    report = report_of(
        ready.checkpoint,
        provenance,
        findings,
        target=ready.target,
        tensors=ready.tensors,
        changes=ready.changes,
        files=ready.writers,
        code=ready.code,
    )
    text = to_json(report, indent=1)

    def advance(count: int) -> None:
        if progress:
            progress(count, ready.total_bytes)

    with needing_memory(f"writing {str(folder)!r}"), replacing(folder, force) as new:
        write_together(new, ready.writers, advance)
        (new / REPORT).write_text(text)
        sync(new / REPORT)
    return dict(json.loads(text))
