"""Our own entry in a state dict, as a tensor that a loader can fill in place."""

import contextlib
import json
from collections.abc import Iterable

import numpy as np

from polyopt import Rule
from polyopt.adapter import Metadata, NumpyArray, ParamState, read_metadata, write_metadata

_BYTES, _BYTES_A_LABEL = 32768, 48


def padded(
    rows: Iterable[tuple[str, Rule, ParamState]], evaluating: bool, labels: Iterable[str]
) -> NumpyArray:
    """Return the entry at a length that does not depend on the run's progress.

    `labels` has each parameter's name, and those of the scalars that it can have.
    """
    size = _BYTES + sum(len(json.dumps(each)) + _BYTES_A_LABEL for each in labels)
    return np.frombuffer(write_metadata(rows, evaluating).encode().ljust(size), np.uint8)


def parsed(data: bytes) -> Metadata:
    """An entry that was saved without padding may not cover all the text that it was put over."""
    with contextlib.suppress(ValueError, RecursionError):  # `read_record` reports these.
        data = data[: json.JSONDecoder().raw_decode(data.decode("latin-1"))[1]]
    return read_metadata(data)
