"""Read PaddleFormers' optim="muon".

The class is Paddle's, and no release up to 3.3 has it. This follows its source, and has not been
run against it.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from polyopt.errors import CheckpointError
from polyopt.frameworks.catalogue import CLASSES
from polyopt.frameworks.muon_tables import PADDLE, rows_of, table_options
from polyopt.frameworks.paddle.state_dict import entries_by_owner
from polyopt.frameworks.run import StoredParam
from polyopt.model.dialect import NativeClass
from polyopt.model.entries import Stored
from polyopt.options import Beta, Count, Finite, NonNegative
from polyopt.rule import Rule
from polyopt.rules import Muon
from polyopt.trainers import muon
from polyopt.trainers.inputs import CONFIG, RawRun
from polyopt.trainers.settings import REQUIRED, Settings

_ADAMW = CLASSES["paddle.AdamW"]
MUON = NativeClass(
    _ADAMW.framework,
    replace(
        _ADAMW.dialect,
        name="paddleformers.Muon",
        rule=Muon,
        arguments={"learning_rate": "lr", "weight_decay": "weight_decay"},
        entries=(Stored("moment1", "gradient_average"),),
        module="paddle.optimizer",
        avoided="no release of Paddle has it",
        library=True,
        has_drop_in=False,
    ),
)
# The Trainer passes its own under names that the class ignores.
_ADAM = {"beta1": 0.9, "beta2": 0.95, "epsilon": 1e-9}
_SCALES = {1: "original", 2: "rms_to_rms"}
# Only these models have code that divides matrices. Muon takes those of any other whole.
_DIVIDING = ("deepseek_v4", "glm_moe_dsa", "minimax_m2")


def _options(given: Settings) -> dict[str, Any]:
    kind = given.get("muon_ns_coeff_type", str, "quintic")
    if kind == "custom":
        rows = given.get("muon_ns_coeffs", tuple[tuple[Finite, Finite, Finite], ...], REQUIRED)
    elif kind in PADDLE:
        rows = rows_of(kind, PADDLE)
    else:
        raise given.unfit("muon_ns_coeff_type", f"'custom' or one of {list(PADDLE)}")
    scale = _SCALES.get(given.get("muon_version", int, 3), "match_rms_adamw")
    extra = given.get("muon_extra_scale_factor", NonNegative, 0.2)
    return table_options(list(islice(cycle(rows), given.get("muon_ns_steps", Count, 5)))) | {
        "momentum": given.get("muon_momentum", Beta, 0.95),
        "eps": _ADAM["epsilon"],
        "adjust_lr_fn": scale,
        "extra_scale": round(extra / 0.2, 12) if scale == "match_rms_adamw" else extra,
    }


def apply_arguments(saved: RawRun, given: Settings) -> None:
    """Have the run read as one of AdamW, in which Muon stepped what has no second moment."""
    _, contents, context = saved
    contents.trainer.arguments |= _ADAM
    context.findings.assumed.append(
        "The parameters that Muon left to AdamW had the betas 0.9 and 0.95 and the epsilon 1e-9, "
        "since the class ignores the Trainer's. --set gives others."
    )
    kinds = [entry.key for entry in _ADAMW.dialect.entries]
    entries = entries_by_owner(
        contents.optimizer, kinds, dict.fromkeys(contents.generated.values())
    )[0]
    options, family = _options(given), (contents.config or {}).get("model_type")
    if family not in (None, *_DIVIDING):
        context.findings.assumed.append(
            f"Muon took each matrix whole, as it does for {family} in PaddleFormers 1.2."
        )

    def options_for(
        rule: Rule, state: StoredParam, stated: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        axes = state.param.array.ndim
        if entries.get(state.label, {}).keys() != {"moment1"} or axes not in (2, 3):
            return None
        if family in (None, *_DIVIDING) and "output_split" not in stated:
            reason = f"{family} divides" if family else f"without its {CONFIG}, a model may divide"
            raise CheckpointError(
                f"For Muon, {reason} matrices by its own code, and the files do not say how it "
                f"divided {state.name!r}. State the parts, as in --group "
                "'*.qkv_proj.weight:output_split=12', and --set output_split=1 for the rest."
            )
        state.transposed = state.param.transposed
        return options | {"inputs_first": not state.transposed, "stacked": axes == 3}

    contents.trainer.describe = partial(muon.describe, MUON, options_for)
