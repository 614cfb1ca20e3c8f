"""Flat buffers that hold pieces of parameters, as DeepSpeed's ZeRO and FSDP1 make them.

An elementwise rule steps such a buffer as if it were a parameter. For any other rule it is taken
apart, and the runtime steps a view of each piece. State that all pieces have element by element
stays one flat vector under its usual key, where the engine's checkpoints find it. The rest lies
under `PIECES` in the buffer's entry.

That entry is a stored format:

- Counts, scalar state and `master_param` have their usual keys. A flat vector is laid out as the
  buffer is, and has one type.
- Under "pieces", state goes by the parameter's name and then by the rule's own key. The ranks'
  tensors, flattened and joined in order, give the whole. A tensor of one element, and a Python
  float for a scalar that differs from the buffer's, is the same on every rank that has it.
- A rank that holds nothing but padding may have no entry.
"""

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from polyopt import Rule
from polyopt.adapter import (
    CODES,
    Grid,
    NativeLayout,
    ParamGroup,
    ParamState,
    Partition,
    Precision,
    Spec,
    Stepper,
    is_half,
    needs_pieces,
    read_state,
    whole_state_specs,
    without_lr,
)
from polyopt.frameworks.torch.state_dict import PIECES, layout_of
from polyopt_torch.backend import BACKEND


class Piece(NamedTuple):
    """One of the model's parameters, and where this rank's piece of it begins in the buffer."""

    name: str
    partition: Partition
    start: int


class FlatBuffer(NamedTuple):
    """All parameters of a buffer, in the model's order, whether or not this rank has a piece."""

    grid: Grid
    pieces: tuple[Piece, ...]


# An attribute of the tensor would be saved with it.
FLAT_BUFFERS: MutableMapping[torch.Tensor, FlatBuffer] = WeakIdKeyDictionary()


def taken_apart(rule: Rule, state: ParamState) -> FlatBuffer | None:
    """Return what a parameter holds, if it is a flat buffer that is stepped piece by piece."""
    buffer = FLAT_BUFFERS.get(state.param) if FLAT_BUFFERS else None
    if buffer and needs_pieces(rule, state.precision, BACKEND.spec(state.param).dtype):
        return buffer
    return None


@functools.lru_cache(maxsize=256)
def _flat_state(rule: Rule, precision: Precision, dtype: str, buffer: FlatBuffer) -> dict[str, str]:
    """Return the keys and types of the state that every piece has for each of its elements."""
    shared = None
    for shape, name in {each.partition.shape: each.name for each in buffer.pieces}.items():
        state = ParamState(name=name, precision=precision)
        specs = whole_state_specs(rule, state, Spec(shape, dtype)).items()
        own = {key: x.dtype for key, x in specs if x.shape == shape and x.dtype not in CODES}
        shared = own if shared is None else {k: x for k, x in shared.items() if own.get(k) == x}
    return shared or {}


def flat_layout(group: ParamGroup, state: ParamState, buffer: FlatBuffer) -> NativeLayout:
    """Return the keys of a buffer's own entry: its counts, and the state that is flat."""
    shape, dtype = BACKEND.spec(state.param)
    flat = _flat_state(without_lr(group.rule), state.precision, dtype, buffer)
    arrays = {key: Spec(shape, each) for key, each in flat.items()}
    layout = layout_of(group, Spec(buffer.pieces[0].partition.shape, dtype))
    fields = [
        each._replace(spec=arrays[each.sources[0]]) if each.sources else each
        for each in layout.fields
        if arrays.keys() >= set(each.sources)
    ]
    return layout._replace(state=layout.state._replace(arrays=arrays), fields=fields)


def has_only_flat_state(group: ParamGroup, state: ParamState) -> bool:
    """Whether a parameter's entry can do without `PIECES`. All ranks agree on this."""
    buffer, dtype = taken_apart(group.rule, state), BACKEND.spec(state.param).dtype
    if buffer is None:
        return True
    flat = _flat_state(without_lr(group.rule), state.precision, dtype, buffer).keys()
    shapes = {each.partition.shape for each in buffer.pieces}
    return all(layout_of(group, Spec(x, dtype)).state.arrays.keys() == flat for x in shapes)


def check_pieces(group: ParamGroup, state: ParamState, entry: Mapping[str, Any]) -> None:
    """Raise if state under `PIECES` would now have to be flat. It would start again from zeros."""
    if PIECES not in entry or (buffer := FLAT_BUFFERS.get(state.param)) is None:
        return
    dtype = BACKEND.spec(state.param).dtype
    flat = _flat_state(without_lr(group.rule), state.precision, dtype, buffer)
    if any(key in flat for own in entry[PIECES].values() for key in own):
        raise ValueError(
            f"The flat buffer {state.name!r} has its state piece by piece, and cannot change to "
            f"the flat state that state_dtype={state.precision.state_dtype!r} calls for. Restore "
            "its group's earlier settings. Nothing was updated."
        )


def _view(flat: torch.Tensor, piece: Piece) -> torch.Tensor:
    shape = torch.Size(piece.partition.local_shape)
    return flat.narrow(0, piece.start, shape.numel()).view(shape)


class Pieces:
    """The states of the pieces of one buffer."""

    def __init__(
        self,
        stepper: Stepper,
        group: ParamGroup,
        state: ParamState,
        entry: Mapping[str, Any],
        first_position: int,
    ) -> None:
        """`first_position` is the place of the buffer's first parameter among the optimizer's."""
        if group.uses_counters:
            raise ValueError(
                f"{group.rule.name} steps the pieces of the flat buffer {state.name!r} one by one, "
                "with their counts on the host. That rules out capturable=True and an lr on a GPU. "
                "Nothing was updated."
            )
        self._state, self._buffer = state, FLAT_BUFFERS[state.param]
        self._arrays, self._master = self._flat_tensors(stepper, group)
        self._strays = self._stray_flat_state(group, entry)
        self._held = [each.partition.box is not None for each in self._buffer.pieces]
        self.states = []
        saved = entry.get(PIECES, {})
        for position, piece in enumerate(self._buffer.pieces, first_position):
            own = self._piece_state(piece, saved.get(piece.name, {}))
            own.stream = state.precision.stream(position)
            self.states.append(own)

    def _flat_tensors(
        self, stepper: Stepper, group: ParamGroup
    ) -> tuple[dict[str, torch.Tensor], torch.Tensor | None]:
        """Return the buffer's flat state and master weights. New ones have zeros as padding."""
        state, (_, dtype) = self._state, BACKEND.spec(self._state.param)
        flat = _flat_state(without_lr(group.rule), state.precision, dtype, self._buffer)
        arrays, param, master = {}, state.param.detach(), state.master
        for key, own in flat.items():
            wanted = param.dtype if stepper.state_follows_param else getattr(torch, own)
            if key in state.arrays:
                arrays[key] = state.arrays[key].to(param.device, wanted)
            elif not state.started:
                arrays[key] = torch.zeros_like(param, dtype=wanted)
        if master is None and stepper.master_weights and is_half(dtype):
            master = param.float()
        return arrays, master

    def _stray_flat_state(self, group: ParamGroup, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Return the flat state that now belongs to the pieces, with its keys in the entry.

        A loaded run has such state if its `state_dtype` was another.
        """
        found, state = {}, self._state
        whole = Spec(self._buffer.pieces[0].partition.shape, BACKEND.spec(state.param).dtype)
        for field in layout_of(group, whole).fields if state.started else ():
            key, name = field.entry.key, next(iter(field.sources), None)
            if name and name not in self._arrays and key in entry:
                values = entry[key]
                if BACKEND.spec(values).dtype in CODES:
                    values = BACKEND.upload(read_state(BACKEND, state, values), state.param)
                found[name] = key, values
        return found

    def _piece_state(self, piece: Piece, saved: Mapping[str, Any]) -> ParamState:
        state, partition = self._state, piece.partition
        own = ParamState(name=piece.name, precision=state.precision, partition=partition)
        own.peers = self._buffer.grid
        if partition.box is None:
            own.param = state.param.detach()[:0]
            return own
        own.param = _view(state.param.detach(), piece)
        own.master = None if self._master is None else _view(self._master, piece)
        own.arrays = {key: _view(flat, piece) for key, flat in self._arrays.items()}
        if state.started:
            own.started, own.step = True, state.step
            own.arrays |= {key: _view(x, piece).clone() for key, (_, x) in self._strays.items()}
            own.arrays |= {key: x for key, x in saved.items() if isinstance(x, torch.Tensor)}
            numbers = {key: x for key, x in saved.items() if isinstance(x, float)}
            own.scalars = state.scalars | numbers
        return own

    def gradients(self, flat: torch.Tensor | None) -> list[torch.Tensor | None]:
        return [
            _view(flat, piece) if held and flat is not None else None
            for piece, held in zip(self._buffer.pieces, self._held, strict=True)
        ]

    def own_arrays(self) -> list[torch.Tensor]:
        """Return the tensors that belong under `PIECES`."""
        return [x for each in self.states for k, x in each.arrays.items() if k not in self._arrays]

    def publish(self, stepper: Stepper, entries: MutableMapping[Any, Any]) -> None:
        """After a step, bring the buffer's state and its entry in `entries` up to date."""
        state, started = self._state, [each for each in self.states if each.started]
        if not started:
            return
        # Taking a tensor out makes the buffer let go of all its state, so this comes first.
        for key, _ in self._strays.values():
            del entries[state.param][key]
        self._strays = {}
        state.step, state.scalars = started[0].step, started[0].scalars
        if not state.started or any(state.arrays[k] is not x for k, x in self._arrays.items()):
            stepper.invalidate_plan()
        state.started, state.arrays, state.master = True, dict(self._arrays), self._master
        rest = {}
        for each in started:
            own: dict[str, Any] = {k: x for k, x in each.arrays.items() if k not in self._arrays}
            if each.scalars is not state.scalars:
                own |= {k: x for k, x in each.scalars.items() if state.scalars.get(k) != x}
            if own:
                rest[each.name] = own
        if rest or PIECES in entries.get(state.param, ()):
            pieces = entries[state.param].setdefault(PIECES, {})
            pieces.clear()
            pieces.update(rest)
