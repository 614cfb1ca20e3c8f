"""What MindSpore's layers call their tensors, and what its optimizers call their state."""

import contextlib
import re
from collections.abc import Iterable

from polyopt.checkpoint.weights import Naming
from polyopt.frameworks.codec import own_entries
from polyopt.frameworks.metadata import KEY
from polyopt.frameworks.mindspore.optimizers import DIALECTS, STEP
from polyopt.model.arrays import Spec
from polyopt.model.entries import is_shared
from polyopt.model.layout import state_layout
from polyopt.rule import Rule

_NORM = {"weight": "gamma", "bias": "beta"}
_NORM |= {"running_mean": "moving_mean", "running_var": "moving_variance"}
NAMING = Naming(
    framework="mindspore",
    spellings={
        "norm": _NORM,
        "instance-norm": _NORM,
        "embedding": {"weight": "embedding_table"},
        "prelu": {"weight": "w"},
    },
    wrappers=("bn2d",),  # BatchNorm3d is a 2-d norm in a wrapper.
    transformer_parts={"linear1": "dense1", "linear2": "dense2"},
    flat_conv1d=True,
    always_affine=True,
)

MASTER_PREFIX = "master_param."
# MindFormers' master weights, the gradients that a training cell accumulates, and an average.
MAIN_PREFIX, ACCUMULATED_PREFIX, AVERAGE_PREFIX = "main_param.", "accu_grads.", "ema."
_ENTRIES = [entry for dialect in DIALECTS.values() for entry in dialect.entries]
SHARED = {entry.key for entry in _ENTRIES if is_shared(entry)}
PREFIXES = tuple(sorted({entry.key for entry in _ENTRIES} - SHARED, key=len, reverse=True))
# What optimizers save besides their state, and what training cells and ModelCheckpoint add.
SETTINGS = re.compile(rf"learning_rate(_group_\d+)?|Parameter\$\d+|crc_num|{KEY}")
ADDITIONS = re.compile(
    r"epoch_num|step_num|loss_scale|scale_sense|random_op|(current|last_overflow)_iterator_step"
)


def state_prefixes(rules: Iterable[Rule]) -> tuple[str, ...]:
    """Return all that may come before a weight's key, where our `Optimizer` had these rules."""
    own = set()
    for rule in rules:
        for shape in ((2, 2), (2,)):
            with contextlib.suppress(ValueError):  # The rule does not take such a parameter.
                layout = state_layout(rule._for_trial_on(shape), Spec(shape, "float32"))
                own |= {entry.key for entry in own_entries(layout, STEP, ".")[1:]}
    return (*PREFIXES, MASTER_PREFIX, *own)


def owners_of(key: str, prefixes: tuple[str, ...]) -> list[str]:
    """Return the weights whose state a key may be."""
    return (
        [key[len(x) :] for x in prefixes if key.startswith(x)] if key.startswith(prefixes) else []
    )


def is_reserved(key: str) -> bool:
    return key in SHARED or bool(SETTINGS.fullmatch(key) or ADDITIONS.fullmatch(key))
