"""`optimizer.state` and its entries, as dictionaries that tell when a tensor is taken out.

A script frees or offloads state by editing these. The optimizer holds the same tensors for its
kernels, and must let go of them at once, since the next step may come much later.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch

from polyopt_torch import private


class Holder(Protocol):
    def release(self, tensor: torch.Tensor) -> None:
        """Drop every reference to a tensor that was taken out of the state."""


HOLDERS: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()  # by tensor


def release(values: Iterable[Any]) -> None:
    """Tell of tensors, or of entries with tensors, that were taken out."""
    for value in values:
        if isinstance(value, Mapping):
            release(list(value.values()))
        elif isinstance(value, torch.Tensor) and (holder := HOLDERS.pop(id(value), None)):
            holder.release(value)


def _watching_key(name: str) -> Callable[..., Any]:
    edit = getattr(dict, name)

    def watched(self: dict[Any, Any], key: Any, *arguments: Any) -> Any:
        before = self.get(key)
        result = edit(self, key, *arguments)
        if self.get(key) is not before:
            release([before])
        return result

    return watched


def _watching_all(name: str) -> Callable[..., Any]:
    edit = getattr(dict, name)

    def watched(self: dict[Any, Any], *arguments: Any, **keywords: Any) -> Any:
        before = list(self.items())
        result = edit(self, *arguments, **keywords)
        release(value for key, value in before if self.get(key) is not value)
        return result

    return watched


class _Watched:
    __setitem__, __delitem__, pop = map(_watching_key, ("__setitem__", "__delitem__", "pop"))
    clear, popitem, update, __ior__ = map(_watching_all, ("clear", "popitem", "update", "__ior__"))


class Entry(_Watched, dict[str, Any]):
    """One parameter's state. A copy or a pickle is a plain dictionary."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class WatchedState(_Watched, defaultdict[Any, Any]):
    """All parameters' entries. A copy or a pickle is a plain `defaultdict(dict)`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    @classmethod
    def of(cls, state: Mapping[Any, Any]) -> "WatchedState":
        return cls(Entry, {key: Entry(x) if type(x) is dict else x for key, x in state.items()})


class Lookup(defaultdict[Any, Any]):
    """Stands for the state, and computes each entry when it is asked for."""

    def __init__(self, entry_of: Callable[[Any], Any]) -> None:
        self._entry_of = entry_of

    def __missing__(self, param: Any) -> Any:
        return self._entry_of(param)


# Scripts move state with tree_map, which goes by exact types.
private.register_like_dict(Entry, dict)
private.register_like_dict(WatchedState, lambda items: defaultdict(dict, items))
