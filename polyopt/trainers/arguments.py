"""The `TrainingArguments` and the state that Hugging Face's Trainer and PaddleNLP's share."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from polyopt import schedules as s
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.info import Training
from polyopt.formats.schema import validated
from polyopt.frameworks.files import read_attributes
from polyopt.frameworks.group_schedules import STATE_SCHEDULE, UNSUPPORTED, held, warmed
from polyopt.frameworks.run import OptimizerState
from polyopt.frameworks.snippet import literal
from polyopt.options import Count, Finite, NonNegative, PositiveCount
from polyopt.trainers.inputs import Inputs, RawRun
from polyopt.trainers.settings import Settings

# A trainer pickles its arguments, and reads them from JSON, which is what we write.
ARGUMENTS_PICKLE = "training_args.bin"
ARGUMENTS_JSON = "training_args.json"
TRAINER_STATE = "trainer_state.json"
_SETTINGS = {
    "batch_size": "per_device_train_batch_size",
    "seed": "seed",
    "accumulation": "gradient_accumulation_steps",
}
INTERVALS = {
    "log_every": "logging_steps",
    "evaluate_every": "eval_steps",
    "save_every": "save_steps",
}
_PRECISIONS = {"fp16": "float16", "bf16": "bfloat16"}
_NOT_CONVERTED = {
    "label_smoothing_factor": "changes the loss",
    "neftune_noise_alpha": "changes the loss",
    "moe_router_bias_update_rate": "updates the experts' biases",
}
_NEED_NO_TOTAL = ("constant", "constant_with_warmup", "inverse_sqrt")


class NamedSchedule(NamedTuple):
    """A schedule as `get_scheduler` takes it."""

    kind: str
    warmup: int
    total: int
    options: Mapping[str, Any] = {}

    def schedule(self, base: float) -> s.Schedule | None:
        """Return the schedule at this base learning rate, or None if polyopt has none like it."""
        try:
            return self._schedule(base)
        except UNSUPPORTED:
            return None

    def _schedule(self, base: float) -> s.Schedule:
        kind, warmup, total, given = self
        x = {key: value for key, value in given.items() if value is not None}
        length = max(total - warmup, 1)
        floor = x.get("min_lr_rate", x.get("min_lr", 0) / base)
        if not (total or kind in _NEED_NO_TOTAL or "num_stable_steps" in x):
            raise LookupError
        half_cycles = 2 * x.get("num_cycles", 0.5)
        match kind:
            case "constant":
                return s.Constant()
            case "constant_with_warmup":
                return warmed(warmup, s.Constant())
            case "linear":
                return warmed(warmup, s.Linear(length=length))
            case "cosine" | "cosine_with_min_lr":
                return warmed(warmup, s.Cosine(length=length / half_cycles, end=floor))
            case "cosine_warmup_with_min_lr" if warmup != 1 or "warmup_lr_rate" not in x:
                then = s.Cosine(length=length / half_cycles, end=floor)
                if not warmup:
                    return s.Rescaled(inner=then, shift=1)
                return warmed(warmup - 1, then, x.get("warmup_lr_rate", 1 / warmup))
            case "cosine_with_restarts":
                restarts = s.Restarts(length=length, cycles=x.get("num_cycles", 1))
                return warmed(warmup, held(restarts, length, 0.0))
            case "polynomial":
                end = x.get("lr_end", 1e-7) / base
                return warmed(warmup, s.Polynomial(length=length, power=x.get("power", 1), end=end))
            case "inverse_sqrt":
                return warmed(warmup, s.InverseSqrt(timescale=x.get("timescale", warmup or 10_000)))
            case "warmup_stable_decay" if (
                half_cycles == 1 and x.get("warmup_type", "linear") == "linear"
            ):
                decay, end = x["num_decay_steps"], x.get("min_lr_ratio", 0)
                stable = x.get("num_stable_steps", length - decay)
                curve = x.get("decay_type", "cosine")
                return s.WarmupStableDecay(
                    warmup=warmup, stable=stable, decay=decay, start=end, end=end, curve=curve
                )
        raise LookupError


def closest_named_schedule(
    schedule: s.Schedule, base: float, total: int | None
) -> NamedSchedule | None:
    """Return the closest named schedule, without checking that it gives the same values."""
    schedule = schedule.parts[0] if isinstance(schedule, s.Sequence) else schedule
    warmup, then = 0, schedule
    if isinstance(schedule, s.Warmup):
        warmup, then = schedule.length, schedule.then
    then = then.parts[0] if isinstance(then, s.Sequence) else then
    end = warmup + math.ceil(getattr(then, "length", 0))
    match then:
        case s.Constant():
            return NamedSchedule(
                "constant_with_warmup" if warmup else "constant", warmup, total or 0
            )
        case s.Linear() | s.Polynomial(power=1) if not then.end:
            return NamedSchedule("linear", warmup, end)
        case s.Linear() | s.Polynomial():
            options = {"lr_end": then.end * base, "power": getattr(then, "power", 1.0)}
            return NamedSchedule("polynomial", warmup, end, options)
        case s.Cosine():
            options = {"num_cycles": ((total or end) - warmup) / 2 / then.length}
            if not then.end:
                return NamedSchedule("cosine", warmup, total or end, options)
            options["min_lr_rate"] = then.end
            return NamedSchedule("cosine_with_min_lr", warmup, total or end, options)
        case s.Restarts():
            return NamedSchedule("cosine_with_restarts", warmup, end, {"num_cycles": then.cycles})
        case s.InverseSqrt():
            return NamedSchedule("inverse_sqrt", warmup, total or 0, {"timescale": then.timescale})
        case s.WarmupStableDecay():
            stages = {"num_stable_steps": then.stable, "num_decay_steps": then.decay}
            shape = {"decay_type": then.curve, "min_lr_ratio": then.end}
            warmup += then.warmup
            whole = total or warmup + then.stable + then.decay
            return NamedSchedule("warmup_stable_decay", warmup, whole, stages | shape)
    return None


def same_schedule(one: s.Schedule | None, other: s.Schedule, total: int) -> bool:
    """Whether two schedules agree for `total` steps, or for ever if that is 0."""
    positions = np.unique(np.linspace(0, total or 10**6, 10**6).astype(int))
    return one is not None and np.allclose(
        one.factors(positions), other.factors(positions), 1e-9, 1e-12
    )


def named_schedule(schedule: s.Schedule, base: float, total: int | None) -> NamedSchedule | None:
    """Return the name and options that give this schedule to the end of the run, if any do."""
    found = closest_named_schedule(schedule, base, total)
    if found and same_schedule(found.schedule(base), schedule, total or found.total):
        return found
    return None


def read_pickled(inputs: Inputs, name: str, otherwise: str) -> Settings:
    """Return the attributes of a pickled object, or else the JSON file that stands for it."""
    path = inputs.named.get(name)
    return Settings.of(path, read_attributes(path)) if path else inputs.settings(otherwise)


def apply_arguments(saved: RawRun, trainer: str, given: Settings, state: Settings) -> None:
    """Add the clipping, the counters and the training loop's settings to `saved`."""
    contents, findings = saved.contents, saved.context.findings
    precision = next((dtype for key, dtype in _PRECISIONS.items() if given.get(key, bool)), None)
    found = {
        x: given.get(key, int if x == "seed" else PositiveCount) for x, key in _SETTINGS.items()
    }
    found |= {"step": state.get("global_step", Count), "epoch": state.get("epoch", NonNegative)}
    for name, key in INTERVALS.items():
        every = (state if key in state else given).get(key, Finite, 0)
        if every >= 1:
            found[name] = int(every)
    total = state.get("max_steps", Count) or max(given.get("max_steps", int, 0), 0) or None
    contents.training = validated(
        Training, found | {"total_steps": total, "trainer": trainer, "precision": precision}
    )
    if contents.optimizer is None:
        return
    limit = given.get("max_grad_norm", float, 0 if "max_grad_norm" in given.listed else 1.0)
    # Without any of a trainer's own files, a script's loop may have saved the folder.
    clips = limit > 0 and (given or state)
    contents.trainer.strict_step, contents.trainer.max_grad_norm = True, limit if clips else None
    for key, effect in _NOT_CONVERTED.items():
        if given.get(key, Finite):
            findings.omit(
                "trainer_settings",
                f"The trainer's {given.quoted(key)}, which {effect}.",
                "Set it again where the run goes on.",
            )
    assumption = "The trainer clipped at its default of 1.0" if clips else "There was no clipping"
    findings.assumed.append(
        "The trainer built its optimizer and schedule from its arguments, and its loop was its own."
        if given
        else f"{assumption}. {ARGUMENTS_PICKLE} would tell, and is not among the files."
    )


def apply_schedule(saved: RawRun, given: Settings, found: NamedSchedule) -> None:
    """Add the schedule that the arguments name, or report it as omitted."""
    saved.contents.trainer.schedule = found.schedule
    if saved.contents.optimizer is None or found.schedule(1.0):
        return
    cause = (
        f"{given.quoted('lr_scheduler_type')} and its options {dict(found.options)!r:.200}"
        if found.total
        else f"{given.name('max_steps')}, which is not set. {TRAINER_STATE} would have it"
    )
    saved.context.findings.omit("schedule", f"The schedule of {cause}.", STATE_SCHEDULE)


def shared_arguments(
    checkpoint: Checkpoint, optimizer: OptimizerState, by_trainer: bool
) -> dict[str, Any]:
    """Return the arguments that have one name in both trainers. `by_trainer` adds AdamW's."""
    training, group = checkpoint.training, optimizer.groups[0]
    found = {key: getattr(training, name) for name, key in _SETTINGS.items()}
    found |= {key: True for key, dtype in _PRECISIONS.items() if training.precision == dtype}
    found |= {"max_steps": training.total_steps, "max_grad_norm": optimizer.max_grad_norm or 0.0}
    if by_trainer:
        rule: Any = group.rule
        found |= {"learning_rate": group.base_lr, "weight_decay": rule.weight_decay}
        found |= {
            "adam_beta1": rule.betas[0],
            "adam_beta2": rule.betas[1],
            "adam_epsilon": rule.eps,
        }
    return {key: value for key, value in found.items() if value is not None}


def trainer_state(checkpoint: Checkpoint, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of trainer_state.json."""
    training = checkpoint.training
    counters = {"global_step": training.step, "epoch": training.epoch or 0}
    return counters | {"max_steps": arguments.get("max_steps", 0)}


def trainer_code(
    module: str, arguments: Mapping[str, Any], folder: Any, more: str = ""
) -> list[str]:
    """Return the lines that resume a Trainer. `more` is the text of its further arguments."""
    rows = [f"    {name}={literal(value)}," for name, value in arguments.items()]
    return [
        f"import {module}",
        "# A trainer takes these from its arguments, and not from the folder. Add your others.",
        f"arguments = {module}.TrainingArguments(",
        "    output_dir='continued',",
        *rows,
        ")",
        f"trainer = {module}.Trainer(model=model, args=arguments, train_dataset=dataset{more})",
        f"trainer.train(resume_from_checkpoint={literal(str(folder))})",
    ]
