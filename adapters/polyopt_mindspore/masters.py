"""Choose between master weights and rounding, for an `Optimizer` that was given no `rounding`.

Master weights are for all groups, even one that rounds to nearest.

`load_param_into_net` fills only the Parameters that exist, and in PyNative mode a new `Optimizer`
has no master weights. A run that had them then goes on from its half-precision weights: with
stochastic rounding, or under `jit` with new masters. For that, a run with masters records its
rounding as stochastic. One that release 0.1.0 saved records nearest rounding, and needs
`load_state_dict`, graph mode or `master_weights=True`.
"""

import contextlib
from collections.abc import Collection, Iterator

from polyopt.adapter import KEY, ParamState, read_metadata, warn_of_nearest_rounding
from polyopt.frameworks.mindspore.state_dict import master_key
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.state import Binding


def fall_back_on_masters(binding: Binding) -> bool:
    """Keep master weights in place of stochastic rounding, which a graph cannot do.

    Return whether anything changed. A rounding that the user asked for stays.
    """
    stepper = binding.stepper
    if not (stepper.chooses_rounding and stepper.precision.rounding == "stochastic"):
        return False
    binding.chose_masters |= not stepper.master_weights
    stepper.follow_saved_run("nearest", master_weights=True)
    binding.bind()
    return True


def give_up_masters(binding: Binding) -> None:
    """Undo `fall_back_on_masters`, unless a compiled graph holds the master weights."""
    if binding.chose_masters and not binding.is_in_graph:
        binding.chose_masters = False
        _drop_masters(binding)


def _drop_masters(binding: Binding) -> None:
    """Keep no master weights from now on. The next `bind` removes those that there are."""
    binding.stepper.master_weights = False


def _master_keys(binding: Binding) -> dict[ParamState, str]:
    half = (state for state in binding.groups.states if BACKEND.is_half(state.param))
    return {state: master_key(state.name) for state in half}


@contextlib.contextmanager
def room_for_masters(binding: Binding, keys: Collection[str]) -> Iterator[None]:
    """Make the master weights that a state dict has, and remove them again if it is refused."""
    stepper = binding.stepper
    may_add = stepper.chooses_rounding and not stepper.master_weights
    if not (may_add and any(key in keys for key in _master_keys(binding).values())):
        yield
        return
    stepper.fall_back_on_masters()
    binding.bind()
    try:
        yield
    except BaseException:
        _drop_masters(binding)
        binding.bind()
        raise


def follow_saved_run(binding: Binding, loaded: Collection[str], was_half: bool | None) -> None:
    """Store half-precision weights as the loaded run did.

    `was_half` says whether that run's weights had half precision, and is None if that is not known.
    """
    stepper, keys = binding.stepper, _master_keys(binding)
    if not (stepper.chooses_rounding and keys):
        return
    was_stochastic = False
    if KEY in loaded:
        recorded = read_metadata(BACKEND.borrow(binding.metadata).tobytes()).progress.values()
        was_stochastic = any(each.precision.rounding == "stochastic" for each in recorded)
    if was_half is None:
        was_half = KEY in loaded
    for state, key in keys.items():
        if key not in loaded and state.master is not None:
            BACKEND.assign(state.master, state.param)
    if any(
        key in loaded for key in keys.values()
    ):  # The recorded rounding only stands in for them.
        stepper.follow_saved_run("nearest", True)
    elif was_stochastic:
        if not binding.chose_masters:
            stepper.follow_saved_run("stochastic", False)
    elif was_half and any(state.step for state in keys):
        give_up_masters(binding)
        stepper.follow_saved_run("nearest", False)
        if not stepper.master_weights:
            warn_of_nearest_rounding()
