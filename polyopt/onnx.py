"""The optimizer operators of ONNX: Adagrad, Momentum and Adam in `ai.onnx.preview.training`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polyopt.rule import Array, Rule, differences, same_algorithm, with_options
from polyopt.rules.adagrad import Adagrad
from polyopt.rules.adam import Adam
from polyopt.rules.sgd import SGD
from polyopt.runtime.arrays import backend_for

if TYPE_CHECKING:
    from onnx import NodeProto

__all__ = ["DOMAIN", "run_node", "to_node", "to_rule"]

DOMAIN = "ai.onnx.preview.training"
_Attributes = dict[str, Any]


def _adagrad_options(given: _Attributes) -> dict[str, Any]:
    return {
        "lr_decay": given["decay_factor"],
        "eps": given["epsilon"],
        "weight_decay": given["norm_coefficient"],
    }


def _adagrad_attributes(rule: Adagrad) -> _Attributes:
    return {
        "decay_factor": rule.lr_decay,
        "epsilon": rule.eps,
        "norm_coefficient": rule.weight_decay,
    }


def _momentum_options(given: _Attributes) -> dict[str, Any]:
    if given["mode"] not in ("standard", "nesterov"):
        raise ValueError(f"mode must be 'standard' or 'nesterov', not {given['mode']!r}.")
    return {
        "momentum": given["alpha"],
        "dampening": 1 - given["beta"],
        "nesterov": given["mode"] == "nesterov",
        "weight_decay": given["norm_coefficient"],
        "keep_buffer": not given["alpha"],  # The node has a V even then.
    }


def _momentum_attributes(rule: SGD) -> _Attributes:
    return {
        "alpha": rule.momentum,
        "beta": 1 - rule.dampening if rule.momentum or rule.keep_buffer else 1.0,
        "mode": "nesterov" if rule.nesterov else "standard",
        "norm_coefficient": rule.weight_decay,
    }


def _adam_options(given: _Attributes) -> dict[str, Any]:
    return {
        "betas": (given["alpha"], given["beta"]),
        "eps": given["epsilon"],
        "weight_decay": given["norm_coefficient"],
        "post_decay": given["norm_coefficient_post"],
        "eps_before_correction": True,
    }


def _adam_attributes(rule: Adam) -> _Attributes:
    return {
        "alpha": rule.betas[0],
        "beta": rule.betas[1],
        "epsilon": rule.eps,
        "norm_coefficient": rule.weight_decay,
        "norm_coefficient_post": rule.post_decay,
    }


class _OnnxOperator(NamedTuple):
    rule: type[Rule]
    state: dict[str, str]  # the specification's letter for each state array, in input order
    defaults: dict[str, float | None]  # every attribute; None marks a required one
    options: Callable[[_Attributes], dict[str, Any]]
    attributes: Callable[[Any], _Attributes]


_OPERATORS = {
    "Adagrad": _OnnxOperator(
        Adagrad,
        {"H": "square_sum"},
        {"decay_factor": 0, "epsilon": 1e-6, "norm_coefficient": 0},
        _adagrad_options,
        _adagrad_attributes,
    ),
    "Momentum": _OnnxOperator(
        SGD,
        {"V": "gradient_trace"},
        dict.fromkeys(["alpha", "beta", "mode", "norm_coefficient"]),
        _momentum_options,
        _momentum_attributes,
    ),
    "Adam": _OnnxOperator(
        Adam,
        {"V": "first_moment", "H": "second_moment"},
        {
            "alpha": 0.9,
            "beta": 0.999,
            "epsilon": 1e-6,
            "norm_coefficient": 0,
            "norm_coefficient_post": 0,
        },
        _adam_options,
        _adam_attributes,
    ),
}


def to_rule(node: "NodeProto", *, lr: float) -> Rule:
    """Return the rule that `node` computes.

    The rule's step t is the node's T = t for Adam, and T = t - 1 for Adagrad and Momentum.

    Args:
        node: An Adagrad, Momentum or Adam node.
        lr: The learning rate, which the node takes as its input R.

    Returns:
        A `polyopt.Adagrad`, `polyopt.SGD` or `polyopt.Adam` with the node's options.

    Raises:
        TypeError: `node` is not an `onnx.NodeProto`.
        ValueError: It is another operator, or an attribute is missing, unknown or out of range.

    Examples:
        >>> import polyopt
        >>> node = polyopt.onnx.to_node(polyopt.SGD(momentum=0.5))
        >>> polyopt.onnx.to_rule(node, lr=0.1).momentum
        0.5
    """
    operator = _operator(node)
    attributes = _read_attributes(node, operator)
    try:
        return operator.rule(lr=lr, **operator.options(attributes))
    except ValueError as error:
        raise ValueError(f"Cannot use the {node.op_type} node with {attributes}. {error}") from None


def to_node(rule: Rule, params: Sequence[str] = ("X",), *, name: str | None = None) -> "NodeProto":
    """Return a node that applies `rule` to the tensors named `params`.

    Args:
        rule: An SGD, Adagrad or Adam. Its learning rate is not stored, and its other options are
            rounded to float32.
        params: The names of the tensors.
        name: The node's name.

    Returns:
        The node. For a tensor X its inputs are R, T, X, X_G and the state, X_V or X_H or both.
        Each output is its input's name plus "_new".

    Raises:
        ImportError: The onnx package is not installed.
        ValueError: No operator of ONNX implements this rule with these options, or `params` is
            empty or gives two tensors one name.

    Examples:
        >>> import polyopt
        >>> list(polyopt.onnx.to_node(polyopt.SGD(momentum=0.5), ["W"]).input)
        ['R', 'T', 'W', 'W_G', 'W_V']
    """
    try:
        from onnx.helper import make_node
    except ImportError as error:
        raise ImportError("to_node needs the onnx package: pip install 'polyopt[onnx]'.") from error

    if isinstance(params, str) or not params:
        raise ValueError(f"params must be a list of one or more names, not {params!r}.")
    op_type = next((k for k, v in _OPERATORS.items() if same_algorithm(type(rule), v.rule)), None)
    if op_type is None:
        raise ValueError(f"ONNX has no operator for {rule.name}, only for SGD, Adagrad and Adam.")
    operator = _OPERATORS[op_type]
    attributes = operator.attributes(rule)
    unmet = differences(rule, operator.rule(**operator.options(attributes)))
    unmet.pop("dampening", None)  # It is stored as 1 - dampening, and differs by rounding alone.
    if unmet:
        wanted = ", ".join(f"{key}={need!r} (not {has!r})" for key, (has, need) in unmet.items())
        raise ValueError(f"ONNX's {op_type} cannot express this {rule.name}: it needs {wanted}.")

    grads = [f"{param}_G" for param in params]
    state = [f"{param}_{letter}" for letter in operator.state for param in params]
    inputs = ["R", "T", *params, *grads, *state]
    outputs = [f"{each}_new" for each in (*params, *state)]
    names = inputs + outputs
    if len(set(names)) < len(names):
        repeated = next(each for each in names if names.count(each) > 1)
        raise ValueError(f"The node would use the name {repeated!r} twice. Choose other params.")
    return make_node(op_type, inputs, outputs, name=name, domain=DOMAIN, **attributes)


def run_node(node: "NodeProto", inputs: Sequence[Array]) -> list[Array]:
    """Compute a node's outputs, in any framework. The inputs are not changed.

    It uses the framework's own operations. For the fused engine, give `to_rule`'s result to an
    optimizer.

    Args:
        node: An Adagrad, Momentum or Adam node.
        inputs: In the node's order: R, T, every tensor, every gradient, then each kind of state
            for every tensor. R and T may be Python numbers.

    Returns:
        The new tensors and then the new state, as new arrays of the inputs' framework.

    Raises:
        TypeError: `node` is not an `onnx.NodeProto`, or a tensor is not float32 or float64.
        ValueError: `to_rule` refuses the node, or the inputs do not fit it. Nothing is broadcast.

    Examples:
        >>> import numpy as np, polyopt
        >>> node = polyopt.onnx.to_node(polyopt.SGD(momentum=0.5))
        >>> weight, grad, velocity = np.ones(2), np.ones(2), np.zeros(2)
        >>> polyopt.onnx.run_node(node, [0.25, 0, weight, grad, velocity])
        [array([0.75, 0.75]), array([1., 1.])]
    """
    operator = _operator(node)
    count = _tensor_count(node, operator)
    if len(inputs) != len(node.input):
        raise ValueError(
            f"The {node.op_type} node has {len(node.input)} inputs ({', '.join(node.input)}), "
            f"but {len(inputs)} were given."
        )
    rule = to_rule(node, lr=_number("R", inputs[0]))
    updates = _number("T", inputs[1])
    if type(updates) is not int or updates < 0:
        raise ValueError(f"T must be an integer that is not negative, not {updates!r}.")
    step = updates + 1
    if isinstance(rule, Adam):  # Its T counts from 1, and 0 turns the bias correction off.
        rule, step = with_options(rule, {"bias_correction": updates > 0}), max(updates, 1)

    rows = []
    for first in range(2, 2 + count):
        arrays = [_unboxed(each) for each in inputs[first::count]]
        _check_alike(node.input[first::count], arrays)
        param, grad, *stored = arrays
        state = dict(zip(operator.state.values(), stored, strict=True))
        backend = backend_for(param)
        with backend.stepping():
            new, state = rule.update(backend.xp, param, grad, state, step)
        outputs = [new, *(state[key] for key in operator.state.values())]
        rows.append([_unboxed(each, param.dtype) for each in outputs])
    return [each for column in zip(*rows, strict=True) for each in column]


def _operator(node: "NodeProto") -> _OnnxOperator:
    if not hasattr(node, "op_type"):
        raise TypeError(f"node must be an onnx.NodeProto, not a {type(node).__name__}.")
    if node.domain != DOMAIN:
        raise ValueError(f"The {node.op_type} node's domain is {node.domain!r}, not {DOMAIN!r}.")
    if node.op_type not in _OPERATORS:
        raise ValueError(f"{node.op_type} is not one of the optimizers {', '.join(_OPERATORS)}.")
    return _OPERATORS[node.op_type]


def _read_attributes(node: "NodeProto", operator: _OnnxOperator) -> _Attributes:
    # The defaults are float32 in the schema, like every attribute that a node stores.
    found: _Attributes = {
        key: float(np.float32(value))
        for key, value in operator.defaults.items()
        if value is not None
    }
    for each in node.attribute:
        if each.name not in operator.defaults:
            raise ValueError(
                f"{node.op_type} has no attribute {each.name!r}. "
                f"Its attributes are {', '.join(operator.defaults)}."
            )
        textual = each.name == "mode"
        if each.ref_attr_name or each.type != (each.STRING if textual else each.FLOAT):
            raise ValueError(
                f"The {node.op_type} node's attribute {each.name!r} must hold "
                f"{'a string' if textual else 'a float, such as 1.0'}."
            )
        found[each.name] = each.s.decode(errors="replace") if textual else each.f
    if missing := [key for key in operator.defaults if key not in found]:
        raise ValueError(f"The {node.op_type} node lacks the required {', '.join(missing)}.")
    return found


def _tensor_count(node: "NodeProto", operator: _OnnxOperator) -> int:
    kinds = ["X", "G", *operator.state]
    count, spare = divmod(len(node.input) - 2, len(kinds))
    if count < 1 or spare or len(node.output) != count * (len(kinds) - 1):
        raise ValueError(
            f"For n tensors {node.op_type} has 2 + {len(kinds)}n inputs (R, T, {', '.join(kinds)}) "
            f"and {len(kinds) - 1}n outputs, but the node has {len(node.input)} inputs and "
            f"{len(node.output)} outputs."
        )
    return count


def _unboxed(value: Array, dtype: Any = None) -> Array:
    """NumPy's arithmetic turns 0-d arrays into scalars, and NumPy 1 upcasts them. Undo that."""
    return np.asarray(value, dtype) if isinstance(value, np.generic) else value


def _number(name: str, value: Any) -> Any:
    value = _unboxed(value)
    array = backend_for(value).read(value) if hasattr(value, "dtype") else np.asarray(value)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}.")
    return array.item()


def _check_alike(names: Sequence[str], arrays: Sequence[Array]) -> None:
    for name, array in zip(names, arrays, strict=True):
        if not hasattr(array, "dtype"):
            raise TypeError(f"Input {name!r} must be an array, not a {type(array).__name__}.")
    param, *others = [backend_for(array).spec(array) for array in arrays]
    if param.dtype not in ("float32", "float64"):
        raise TypeError(f"Input {names[0]!r} must be float32 or float64, not {param.dtype}.")
    for name, spec in zip(names[1:], others, strict=True):
        if spec != param:
            raise ValueError(
                f"Input {name!r} must be {param.dtype} of shape {param.shape}, like "
                f"{names[0]!r}, but is {spec.dtype} of shape {spec.shape}."
            )
