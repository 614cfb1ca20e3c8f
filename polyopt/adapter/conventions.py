"""How `Optimizer` lays out its state in each framework, beyond what a native class would."""

import json
from collections.abc import Iterable, Sequence

from polyopt.dialects.dialect import Dialect, native_for
from polyopt.dialects.mindspore import DIALECTS as MINDSPORE
from polyopt.rule import Rule, differences

TORCH_MASTER = "master_param"

PADDLE_SCHEDULER = "LR_Scheduler"
PADDLE_MASTERS = "master_weights"
PADDLE_MASTER_SUFFIX = "_fp32_master_0"

MINDSPORE_MASTER_PREFIX = "master_param."

# These may stand among a parameter's scalars in our own entry.
TRANSPOSED = "transposed"  # Paddle: the rule sees the stored matrix transposed
# In MindSpore a step is relative to `global_step`, so that a compiled graph, which cannot rewrite
# the entry, leaves it true.
AT_REST = "at rest"  # its step is absolute, because it did not take part in the last one
OWN_RATE = "own rate"  # `set` parted its rate from a parameter that other groups share

_RECORD_BYTES = 32768
_RECORD_BYTES_A_LABEL = 28


def mindspore_record_size(parameters: Iterable[tuple[str, Iterable[str]]]) -> int:
    """Return the length of our entry, given each parameter's name and those of its scalars.

    It must not depend on options or groups, or a checkpoint would not load.
    """
    labels = [each for name, scalars in parameters for each in (name, AT_REST, OWN_RATE, *scalars)]
    return _RECORD_BYTES + sum(len(json.dumps(each)) + _RECORD_BYTES_A_LABEL for each in labels)


def mindspore_dialect(rules: Sequence[Rule]) -> Dialect | None:
    """The `nn` classes vary only the rate and the decay between groups."""
    uniform = {name for rule in rules for name in differences(rule, rules[0])} <= {"weight_decay"}
    return native_for({n: each for n, each in MINDSPORE.items() if uniform or "." in n}, *rules)
