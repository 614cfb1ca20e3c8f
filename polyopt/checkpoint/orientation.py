"""Decide which matrices a target stores the other way round than the checkpoint holds them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Layer
from polyopt.checkpoint.parametrizations import magnitudes, possible_axes
from polyopt.checkpoint.reshape import Lineage, ancestors
from polyopt.checkpoint.twins import same_elements
from polyopt.checkpoint.weights import GENERATED, LINEAR, STATED, UNSURE, Naming, Weight
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import as_type
from polyopt.model.arrays import Shape
from polyopt.model.state import ParamState

_IN_OUT, _OUT_IN, _AS_IT_IS = "in-out", "out-in", "as it is"


@dataclass(eq=False)
class Placed:
    """A tensor of the target, and where it comes from. `name` is None if it is its own source."""

    target: Weight
    name: str | None
    transposed: bool = False
    # It is transposed, but the rule still sees it as the checkpoint holds it.
    stored_transposed: bool = False
    evidence: str = ""
    lineage: Lineage | None = None
    sparse: bool | None = None  # whether its gradients were, if that is known and matters

    def stored(self, array: Any) -> Any:
        return array.T if self.stored_transposed else array

    def values(self, fitted: Checkpoint) -> Any:
        """Return the tensor as the target stores it."""
        if self.name is None:
            return self.target.array
        return as_type(self.stored(fitted.weights[self.name]), self.target.spec.dtype)

    def average(self, fitted: Checkpoint) -> Any:
        """A tensor that was not averaged stands for itself."""
        found = fitted.average.get(self.name or "")
        return self.values(fitted) if found is None else self.stored(found)

    def state(self, fitted: Checkpoint) -> ParamState | None:
        if self.name is None or self.name not in fitted.state:
            return None
        return fitted.state[self.name].laid_out(fitted.weights[self.name].shape, self.stored)


def _order(layer: Layer, transposed: bool = False) -> str | None:
    if layer in LINEAR:
        return _IN_OUT if transposed or layer == "in-out" else _OUT_IN
    return None if layer in UNSURE else _AS_IT_IS


def _by_shape(
    saved: Shape, layer: Layer, each: Placed, ours: str | None, theirs: str | None
) -> None:
    target, shape = each.target, each.target.array.shape
    fits = saved == shape or same_elements((saved, shape), (layer, target.layer), target.names[0])
    each.transposed = len(saved) == 2 and saved != shape and saved[::-1] == shape
    each.evidence = "its shape" if len(saved) == 2 else ""
    # A live model's layers are certain, so a matrix that contradicts them is another layer's.
    foretold = target.role and {ours, theirs} <= {_IN_OUT, _OUT_IN} and len(set(shape)) == 2
    if not (fits or each.transposed) or (foretold and each.transposed != (ours != theirs)):
        expected = shape[::-1] if target.transposed else shape
        raise CheckpointError(
            f"{target.keys[0]!r} must have shape {expected} in the checkpoint's layout, but has "
            f"{saved} there. Use the model of the saved run, or rename the tensors."
        )


def orient(
    checkpoint: Checkpoint, placed: Sequence[Placed], source: Naming, target: Naming
) -> None:
    """Shapes decide for a non-square matrix, and show whether conventions can for a square one."""
    usual, squares = _IN_OUT if target.in_out else _OUT_IN, []
    irregular = any(each.target.layer == "in-out" for each in placed)
    belied = False  # whether a shape contradicts what the target's generated names suggest
    scales = magnitudes(checkpoint.weights)
    for each in (x for x in placed if x.name not in scales):  # `check_weight_norms` has those.
        saved = checkpoint.weights[each.name or ""]
        layer = checkpoint.tensors[each.name or ""].layer
        ours, theirs = _order(layer), _order(each.target.layer, each.target.transposed)
        is_square = saved.ndim == 2 and saved.shape[0] == saved.shape[1] > 1
        if is_square and saved.shape == each.target.array.shape:
            squares.append((each, layer, ours, theirs))
            continue
        _by_shape(saved.shape, layer, each, ours, theirs)
        known = {ours, theirs} - {None}
        if saved.ndim == 2 and saved.size > 1 and known and _AS_IT_IS not in known:
            surprises = each.transposed != ((ours or _OUT_IN) != (theirs or usual))
            irregular |= surprises
            belied |= surprises and bool(ours) and each.target.evidence.startswith(GENERATED)

    alike = not (source.in_out or target.in_out)
    none_transposed, unclear = not any(each.transposed for each in placed), []
    for each, layer, ours, theirs in squares:
        layers = layer, each.target.layer
        each.evidence = each.target.evidence or "the kind of layer"
        if each.target.evidence == STATED:
            each.transposed = (ours == _IN_OUT) != (theirs == _IN_OUT)
        elif each.target.array.dtype == bool:
            each.evidence = "a mask is no Linear's matrix"
        elif _AS_IT_IS in (ours, theirs):
            doubtful = "in-out" in layers or (LINEAR.intersection(layers) and not alike)
            unclear += [each] if doubtful and "plain" not in layers else []
        elif belied and each.target.evidence.startswith(GENERATED):
            unclear.append(each)
        elif ours and theirs:
            each.transposed = ours != theirs
        elif source.framework == target.framework and target.in_out:
            each.transposed, each.evidence = ours == _OUT_IN, "the same framework"
        elif layers == ("unknown", "unknown"):
            each.evidence = "neither model has it in a Linear"
        elif alike and none_transposed and (layer != "in-out" or irregular):
            each.evidence = "no other matrix is transposed"
        elif theirs and layer == "unstated" and not irregular:
            each.transposed = theirs != _OUT_IN
        elif ours and layers[1] == "unstated" and not (target.in_out or irregular):
            each.transposed = ours != usual
        else:
            unclear.append(each)
    if unclear:
        raise _unclear(checkpoint, unclear)
    for each in placed:
        each.stored_transposed = each.transposed and target.in_out


def check_weight_norms(
    checkpoint: Checkpoint, placed: Sequence[Placed], findings: Findings
) -> list[Placed]:
    """Raise unless both models take weight_norm along the same axis. Call `orient` first.

    Returns:
        The square Linears' magnitudes that are right only if a model that stores (in, out) has
        dim=1, where no file shows that. Every framework's default is 0.
    """
    by_name, unsure, of_outputs = {each.name or "": each for each in placed}, [], []
    for name, direction in magnitudes(by_name).items():
        each, matrix = by_name[name], by_name[direction]
        saved, target = checkpoint.weights[name], each.target
        ours = possible_axes(saved.shape, checkpoint.weights[direction].shape)
        theirs = possible_axes(target.full_shape or target.array.shape, matrix.target.array.shape)
        common = set(ours).intersection(1 - x if matrix.transposed else x for x in theirs)
        if saved.size != target.array.size or (saved.size > 1 and not common):
            dims = (1 - x if matrix.transposed else x for x in ours if saved.size > 1)
            raise CheckpointError(
                f"{target.keys[0]!r} must have a norm for each index of the same axis as in the "
                f"saved run. Build that layer's weight_norm with dim {next(dims, None)}."
            )
        each.transposed = saved.ndim == target.array.ndim and saved.shape != target.array.shape
        unsure += [each] if saved.size > 1 and len(ours) * len(theirs) > 1 else []
        if common == {0} and "linear" in (checkpoint.tensors[direction].layer, matrix.target.layer):
            of_outputs.append(each)
    if unsure:
        (findings.notes if unsure[0].target.role else findings.assumed).append(
            f"Both models take the norms of {listing(x.target.keys[0] for x in unsure)} along the "
            "same axis, which the files do not show. If a Linear stores (in, out), dim 1 is "
            "another's dim 0."
        )
    # One such Linear that is not square shows how the model was written.
    return of_outputs if all(each in unsure for each in of_outputs) else []


def unconfirmed_linears(weights: Collection[Weight]) -> list[str]:
    """Return a sentence if a file's square Linears are taken as (in, out) by their names alone."""
    named = [x for x in weights if x.transposed and x.evidence.startswith(GENERATED)]
    if not named or any(len(set(each.array.shape)) > 1 for each in named):
        return []
    return [
        f"{listing(x.keys[0] for x in named)} is square, and is stored as (in, out), as in the "
        "framework's own Linear. If it is one in torch's style, state its layer as plain."
    ]


def _unclear(checkpoint: Checkpoint, squares: Sequence[Placed]) -> CheckpointError:
    """Ask about the first of them, on the side where its layer is not known."""
    first, target = squares[0], squares[0].target
    saved_layer, saved_name = checkpoint.tensors[first.name or ""].layer, first.lineage or ""
    contradict = saved_layer not in UNSURE and target.layer not in UNSURE
    options = []
    if saved_layer in UNSURE or (contradict and not target.role):
        options.append(f"--layer {ancestors(saved_name)[0]!r}=linear for the source")
    if (target.layer in UNSURE or contradict) and not target.role:
        options.append(f"--target-layer {target.names[0]!r}=linear for the target")
    remedy = (
        "State the kind of layer (linear, in-out, embedding or plain), as in "
        + " and ".join(options)
        if options
        else f"Pass transposed={{{target.names[0]!r}: True}} if the model stores it as (in, out), "
        "and else False"
    )
    return CheckpointError(
        f"{listing(each.name for each in squares)} is square, and nothing shows which way round "
        f"both models store it. {remedy}."
    )
