"""Paddle's names: those of its layers' tensors, and those that it generates as it makes them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from polyopt.checkpoint.info import Layer
from polyopt.checkpoint.weights import Naming
from polyopt.errors import CheckpointError, listing

# In the flat layout, the entry that maps each key to its tensor's generated name.
NAME_TABLE = "StructuredToParameterName@@"
_KINDS: dict[str, Layer] = {
    r"linear_\d+\.w_[01]": "linear",  # weight_norm's direction is the second.
    r"embedding_\d+\.w_[01]": "embedding",
    r"(batch|layer|group)_norm\w*\.\w+": "norm",
    r"instance_norm\w*\.\w+": "instance-norm",
    r"conv1d\w*\.w_[01]": "conv1d",
    r"bilinear_\d+\.\w+": "bilinear",
    r"p_re_lu_\d+\.w_0": "prelu",
}
_IN_CELL = re.compile(r"(.*\.|)(\d+)\.cell(_fw|_bw|)\.((?:weight|bias)_(?:ih|hh|ho))")


def recurrent_names(keys: Collection[str]) -> dict[str, str]:
    """Return the checkpoint's name for each tensor in the cells of an RNN, LSTM or GRU.

    Such a layer also lists them under torch's names, but gets those wrong if it has a projection.
    """
    names = {}
    for found in filter(None, map(_IN_CELL.fullmatch, keys)):
        prefix, depth, direction, leaf = found.groups()
        if f"{prefix}weight_ih_l0" in keys:
            ending = "_reverse" if direction == "_bw" else ""
            names[found[0]] = f"{prefix}{leaf.replace('_ho', '_hr')}_l{depth}{ending}"
    return names


NAMING = Naming(
    framework="paddle",
    spellings={
        "norm": {"running_mean": "_mean", "running_var": "_variance"},
        "instance-norm": {"weight": "scale"},
        "prelu": {"weight": "_weight"},
    },
    transformer_parts={"multihead_attn": "cross_attn"},
    listed_twice=recurrent_names,
    generated={rf"{pattern}(_deepcopy_\d+)*": layer for pattern, layer in _KINDS.items()},
    in_out=True,
    flat_scales=True,
    bilinear_row=True,
    sparse_flag=("model.sublayers(include_self=True)", "_sparse"),
    splits_attention=True,
)
BUFFER = re.compile(r"(generated_tensor|eager_tmp|auto)_\d+.*")
_GENERATED = re.compile(r"(?P<kind>.+?)_(?P<counter>\d+)(?P<rest>\.\w+_\d+)?")
_COPIED = re.compile(r"(?P<original>.+)_deepcopy_(?P<counter>\d+)")

# A name's counter, and what else it says.
_Place = tuple[int, str]


def _by_counter(names: Iterable[str]) -> dict[str, dict[_Place, str]]:
    """Sort names by the counter that numbered them."""
    kinds: dict[str, dict[_Place, str]] = defaultdict(dict)
    for name in names:
        if found := _COPIED.fullmatch(name):
            kinds["deepcopy"][int(found["counter"]), re.sub(r"\d+", "", found["original"])] = name
        elif found := _GENERATED.fullmatch(name):
            kinds[found["kind"]][int(found["counter"]), found["rest"] or ""] = name
        else:
            kinds[name][0, name] = name
    return kinds


def _shifts(saved: Mapping[_Place, str], live: Mapping[_Place, str]) -> list[dict[str, str]]:
    """Return each pairing of live and saved names whose counters differ by a constant."""
    first = min(saved)[0]
    return [
        {live[counter + shift, rest]: name for (counter, rest), name in saved.items()}
        for shift in {counter - first for counter, _ in live}
        if all((counter + shift, rest) in live for counter, rest in saved)
    ]


def match_names(
    saved: Collection[str],
    live: Collection[str],
    trained: Collection[str],
    fits: Callable[[str, str], bool],
) -> dict[str, str]:
    """Return the saved name of each live parameter that has one.

    A model built twice has `linear_2` for `linear_0`. Such names match if, for each kind of
    layer, exactly one shift of the counter gives pairs (live, saved) that `fits` accepts.
    """
    unchanged = {name: name for name in saved}
    # Equal names can be chance, if they put state on frozen parameters and none on trained ones.
    doubtful = unchanged.keys() - set(trained) and set(trained) - unchanged.keys()
    if set(live).issuperset(saved) and not doubtful:
        return unchanged

    matched: dict[str, str] = {}
    here = _by_counter(live)
    for kind, names in _by_counter(saved).items():
        ways = _shifts(names, here[kind])
        if len(ways) > 1:
            ways = [way for way in ways if all(fits(*pair) for pair in way.items())]
        if len(ways) != 1:
            raise CheckpointError(
                f"The state dict has state for {listing(names.values())}, which fits this "
                f"optimizer's parameters ({listing(here[kind].values() or live)}) in "
                f"{'more than one way' if ways else 'no way'}. Paddle numbers layers as a "
                "process makes them. Build the same model inside paddle.utils.unique_name.guard() "
                "and freeze the same layers, or move the run with export and restore."
            )
        matched |= ways[0]
    return matched
