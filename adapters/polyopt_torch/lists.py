"""The operations of `polyopt.compiler.foreach`, on torch's lists of tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from polyopt_torch.private import FOREACH

_NAMES = {"negative": "neg", "subtract": "sub", "multiply": "mul", "divide": "div"}
_NAMES |= {"add_scaled": "add", "add_product": "addcmul", "add_quotient": "addcdiv"}
_FACTORS = {"add_scaled": "alpha", "add_product": "value", "add_quotient": "value"}


def _call(name: str, in_place: bool, x: Any, *others: Any, **factor: float) -> Sequence[Tensor]:
    result = FOREACH[name + "_" * in_place](x, *others, **factor)
    return x if in_place else result  # type: ignore[no-any-return]


def _is_one_number(y: Any) -> bool:
    """Whether a list repeats a 0-d tensor. Given the list, a GPU would take each tensor alone."""
    single = type(y) is list and isinstance(y[0], Tensor) and not y[0].ndim
    return single and all(each is y[0] for each in y)


def apply(op: str, in_place: bool, x: Any, *others: Any) -> Sequence[Tensor]:
    name = _NAMES.get(op, op)
    if op in _FACTORS and type(others[-1]) is float:
        return _call(name, in_place, x, *others[:-1], **{_FACTORS[op]: others[-1]})
    if op == "multiply" and _is_one_number(others[0]):
        return _call(name, in_place, x, others[0][0])
    if type(x) is float and op == "subtract":
        return _call("add", True, _call("neg", False, *others), x)
    if type(x) is float and op == "divide":
        return _call("mul", True, _call("reciprocal", False, *others), x)
    if op == "sign":  # torch's sign of NaN is 0, which would hide a run that has diverged.
        floor = _call("minimum", False, x, -1.0)
        return _call("maximum", True, _call("sign", in_place, x), floor)
    return _call(name, in_place, x, *others)
