"""The optimizer, schedule and clipping that MindFormers' Trainer builds from its YAML file.

A file without `runner_wrapper` clips at 1.0. With that section, a run clips only if `use_clip_grad`
says so, or by default under a pipeline or parallel accumulation.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from polyopt.errors import CheckpointError
from polyopt.frameworks.catalogue import LIBRARY_CLASSES, find_class
from polyopt.frameworks.group_schedules import UNSUPPORTED
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.mindspore.schedulers import formers_schedule
from polyopt.options import Beta, Count, Fraction, NonNegative, Positive, PositiveCount, Range
from polyopt.schedules import Schedule
from polyopt.trainers.inputs import RawRun, unknown_layout
from polyopt.trainers.mindformers import models, muon
from polyopt.trainers.settings import REQUIRED, Settings

NAME, TITLE = "mindformers", "MindFormers"
ADAMW, _FUSED = (LIBRARY_CLASSES[f"{NAME}.{name}"] for name in ("AdamW", "FusedAdamW"))
_CountOrUnset = Annotated[int, Range(-1, float("inf"))]  # -1 stands for the dataset's size.
_OPTIMIZER_KEYS: dict[str, Any] = {
    "betas": tuple[Beta, Beta],
    "beta1": Beta,
    "beta2": Beta,
    "eps": NonNegative,
    "weight_decay": NonNegative,
    "amsgrad": bool,
    "maximize": bool,
}
_SCHEDULE_KEYS: dict[str, Any] = {
    "total_steps": _CountOrUnset,
    "warmup_steps": Count,
    "warmup_ratio": Fraction,
    "warmup_epochs": Count,
    "warmup_lr_init": NonNegative,
    "lr_end": NonNegative,
    "num_cycles": Positive,
    "power": NonNegative,
    "decay_steps": Count,
    "decay_ratio": Fraction,
    "decay_start_steps": Count,
    "decay_start_ratio": Fraction,
}
# Each class, and the short name under which it is also registered.
_SCHEDULES = {
    "ConstantWarmUpLR": "constant_with_warmup",
    "LinearWithWarmUpLR": "linear",
    "CosineWithWarmUpLR": "cosine",
    "CosineWithRestartsAndWarmUpLR": "cosine_with_restarts",
    "PolynomialWithWarmUpLR": "polynomial",
    "WarmUpStableDecayLR": None,
}
_TEMPLATE_SCHEDULE = {"type": "CosineWithWarmUpLR", "learning_rate": 5e-5}
_PIPELINE_WRAPPERS = ("MFPipelineWithLossScaleCell", "pipeline_wrapper")
_WRAPPERS = (
    *_PIPELINE_WRAPPERS,
    *("MFTrainOneStepCell", "mf_wrapper", "TrainOneStepCell", "wrapper"),
    *("TrainOneStepWithLossScaleCell", "loss_scale_wrapper"),
)
_WRAPPER_KEYS = (
    *("type", "use_clip_grad", "max_grad_norm", "scale_sense"),
    # These only log, or the Trainer replaces them with settings from other sections.
    *("local_norm", "print_separate_loss", "micro_batch_num", "calculate_per_token_loss"),
    *("use_skip_data_by_global_norm", "global_norm_spike_threshold"),
)
_COMPILED_PARALLEL = (1, 2, "SEMI_AUTO_PARALLEL", "AUTO_PARALLEL")
_SUPPLY_SCHEDULE = "or state the function with --schedule"


def _apply_optimizer(saved: RawRun, settings: Settings, momenta: Mapping[str, Any]) -> None:
    contents, context, given = saved.contents, saved.context, settings.section("optimizer")
    kind = given.get("type", str, "AdamW")
    if momenta and (kind != "Muon" or context.stated):
        raise CheckpointError(
            f"The files hold the state of {muon.MUON}, whose options only the run's YAML file "
            "tells. Name that beside the folder, with optimizer.type: Muon and without --optimizer."
        )
    if kind not in ("AdamW", "AdamWeightDecay", "Muon") and not context.stated:
        remedy = "Name the class with --optimizer, or pass --drop-optimizer to move the weights"
        raise unknown_layout(TITLE, given.quoted("type"), remedy)
    for key in ("grouped_lr_schedule", "layer_scale"):
        if settings.raw(key):
            sign = f"{settings.name(key)} gives its groups schedules of their own"
            raise unknown_layout(TITLE, sign, "Leave the YAML file out, and pass --group")
    contents.trainer.undecayed = models.undecayed
    if kind == "Muon" and not context.stated:
        muon.apply_settings(saved, settings, momenta)
        return
    fused = any(key.startswith("exp_avg.") for key in contents.optimizer)
    own = (
        (_FUSED if fused else ADAMW) if kind == "AdamW" else find_class("mindspore.AdamWeightDecay")
    )
    contents.trainer.native = context.stated or own
    dialect = contents.trainer.native.dialect
    unused = [key for key in ("amsgrad", "maximize") if not given.get(key, bool)]
    given.check_keys({"type", *dialect.arguments, *dialect.immaterial, *unused}, context)
    contents.trainer.arguments = {
        key: given.get(key, _OPTIMIZER_KEYS.get(key, NonNegative | bool))
        for key in dialect.arguments
        if key in given and key != "learning_rate"
    }


def _base_lr(settings: Settings, section: Settings, context: ReadContext) -> float:
    supplied = context.options.get("set", {}).get("learning_rate")
    lr: float = section.get("learning_rate", Positive, REQUIRED if supplied is None else None)
    if isinstance(supplied, int | float) and supplied > 0:
        return supplied
    if not settings.get("lr_scale", bool):
        return lr
    if settings.get("use_parallel", bool):
        raise CheckpointError(
            f"{settings.quoted('lr_scale')} multiplies the learning rate by the number of devices "
            "and their batch size, which the files do not hold. Give the scaled base learning "
            "rate: --set learning_rate=VALUE."
        )
    batch = settings.section("runner_config").get("batch_size", PositiveCount, 1)
    return float(lr * batch / settings.get("lr_scale_factor", Positive, 256))


def _total_steps(settings: Settings, epoch_length: int) -> int:
    """In sink mode, the run is cut to a whole number of rounds of `sink_size` steps."""
    runner = settings.section("runner_config")
    epochs = runner.get("epochs", Positive, 1)
    size = runner.get("sink_size", _CountOrUnset, 1)
    if runner.get("sink_mode", bool, True) and size > 0:
        return int(int(epoch_length / size * epochs) * size)
    return int(epochs * epoch_length)


def _schedule(
    settings: Settings, section: Settings, base: float, context: ReadContext
) -> tuple[Schedule, int | None]:
    """Return the schedule and the run's length, or raise `LookupError` with the key at fault."""
    kind = section.get("type", str, REQUIRED)
    name = next((x for x, short in _SCHEDULES.items() if kind in (x, short)), None)
    if name is None:
        raise LookupError(f"{section.quoted('type')} is no class that polyopt knows. Correct it")
    section.check_keys({"type", "learning_rate", *_SCHEDULE_KEYS}, context)
    given = {
        key: section.get(key, annotation)
        for key, annotation in _SCHEDULE_KEYS.items()
        if key in section
    }
    length = context.options.get("steps_per_epoch")
    needs_length = "depends on the dataset's size. Give the steps in an epoch: --steps-per-epoch N"
    # A ratio takes precedence over the steps that the Trainer computes from the epochs.
    if given.get("warmup_epochs") and not given.get("warmup_ratio"):
        if not length:
            raise LookupError(f"{section.quoted('warmup_epochs')} {needs_length}")
        given |= {"warmup_steps": given["warmup_epochs"] * length, "warmup_ratio": None}
    if (total := given.get("total_steps", -1)) < 0:
        total = given["total_steps"] = _total_steps(settings, length) if length else None
    try:
        return formers_schedule(name, given | {"learning_rate": base}), total
    except UNSUPPORTED as error:
        if total is None:
            raise LookupError(f"{section.name('total_steps')} {needs_length}") from None
        raise LookupError(
            f"{section.name('type')} cannot be followed ({error}). Check it"
        ) from None


def _apply_schedule(saved: RawRun, settings: Settings) -> None:
    contents, context = saved.contents, saved.context
    section, optimizer = settings.section("lr_schedule"), settings.section("optimizer")
    if not section and settings.get("run_mode", str) in ("train", "finetune"):
        section = Settings.of(f"{TITLE}' default lr_schedule", _TEMPLATE_SCHEDULE)
    elif not section and isinstance(optimizer.raw("learning_rate"), dict):
        section = optimizer.section("learning_rate")
    if not section:
        if "learning_rate" in optimizer:
            contents.trainer.arguments["learning_rate"] = _base_lr(settings, optimizer, context)
        return
    base = contents.trainer.arguments["learning_rate"] = _base_lr(settings, section, context)
    try:
        schedule, total = _schedule(settings, section, base, context)
    except LookupError as reason:
        if supplied := context.told_schedule():
            contents.trainer.schedule = lambda base: supplied
        elif "learning_rate" in context.options.get("set", {}):
            context.findings.omit(
                "schedule", "The schedule's function.", f"{reason}, {_SUPPLY_SCHEDULE}."
            )
        else:  # The checkpoint holds no learning rate with which the run could go on.
            raise CheckpointError(f"{reason}, {_SUPPLY_SCHEDULE}.") from None
    else:
        contents.trainer.schedule = lambda base: schedule
        contents.training = replace(contents.training, total_steps=total or None)


def _uses_pipeline_wrapper(settings: Settings) -> bool:
    """The Trainer uses the pipeline wrapper for accumulation too, whatever the file names."""
    mode = settings.section("parallel").get("parallel_mode", int | str, 1)
    stages = settings.section("parallel_config").get("pipeline_stage", PositiveCount, 1)
    batches = settings.section("runner_config").get("gradient_accumulation_steps", PositiveCount, 1)
    compiled = settings.get("use_parallel", bool, False) and mode in _COMPILED_PARALLEL
    return bool(compiled and max(stages, batches) > 1)


def _apply_wrapper(saved: RawRun, settings: Settings) -> None:
    contents = saved.contents
    context = saved.context
    wrapper = settings.section("runner_wrapper")
    wrapper.check_keys(_WRAPPER_KEYS, context)
    kind = wrapper.get("type", str, "MFTrainOneStepCell")
    pipeline = _uses_pipeline_wrapper(settings)
    if kind not in _WRAPPERS and not pipeline:
        what = f"What {wrapper.quoted('type')} does to the gradients."
        context.findings.omit("trainer_settings", what)
    # The template clips, but it applies only where the whole section is absent.
    if wrapper.get("use_clip_grad", bool, not wrapper or pipeline or kind in _PIPELINE_WRAPPERS):
        contents.trainer.max_grad_norm = wrapper.get("max_grad_norm", Positive, 1.0)
    if isinstance(wrapper.raw("scale_sense"), dict) and contents.scaler:
        cell = wrapper.section("scale_sense")
        factor = cell.get("scale_factor", Positive)
        window = cell.get("scale_window", Count)
        contents.scaler = replace(
            contents.scaler, growth=factor, backoff=factor and 1 / factor, interval=window
        )


def _list_other_updates(saved: RawRun, settings: Settings) -> None:
    omit, key = saved.context.findings.omit, "use_skip_data_by_global_norm"
    if settings.get(key, bool):
        omit("trainer_settings", f"{settings.quoted(key)}, which skips steps with large gradients.")
    callbacks = settings.raw("callbacks")
    for each in callbacks if isinstance(callbacks, list) else ():
        if isinstance(each, dict) and each.get("type") == "TopkBiasBalanceCallback":
            what = f"TopkBiasBalanceCallback among the {settings.name('callbacks')}"
            omit("trainer_settings", f"{what}, which updates the experts' biases.")


def apply_settings(saved: RawRun, settings: Settings | None, momenta: Mapping[str, Any]) -> None:
    """Apply each setting that affects the update, or refuse it by name."""
    _apply_optimizer(saved, settings or Settings.of("", {}), momenta)
    if settings is None:
        saved.context.findings.assumed.append(
            f"The optimizer was {saved.contents.trainer.native} and nothing was clipped. "
            "The run's YAML file would tell: name it beside the folder."
        )
        return
    _apply_schedule(saved, settings)
    _apply_wrapper(saved, settings)
    _list_other_updates(saved, settings)
