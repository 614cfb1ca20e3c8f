"""A rule as an `optax.GradientTransformation`, on top of `polyopt.functional`."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from polyopt import Rule, functional
from polyopt.schedules import Plateau, Schedule
from polyopt_optax.layouts import Layouts, layouts_for


class TransformState(NamedTuple):
    """The state of `transform`.

    Attributes:
        count: How many steps have been taken, which is the schedule's position.
        param_states: Each parameter's `polyopt.functional.State`, under a name such as
            "Dense_0.kernel". Its arrays have their axes as the rule sees them.

    Examples:
        >>> import jax.numpy as jnp, polyopt, polyopt_optax
        >>> state = polyopt_optax.transform(polyopt.Lion()).init({"bias": jnp.ones(2)})
        >>> int(state.count), list(state.param_states["bias"].values)
        (0, ['gradient_average'])
    """

    count: Any
    param_states: dict[str, functional.State]


def transform(
    rule: Rule,
    learning_rate: Any = None,
    max_grad_norm: Any = None,
    *,
    state_dtype: Literal["float32", "bfloat16", "int8"] = "float32",
    master_weights: bool = False,
    rounding: Literal["stochastic", "nearest"] = "stochastic",
    seed: int | None = None,
    layouts: Layouts = None,
) -> optax.GradientTransformation:
    """Return a rule as a whole optax optimizer. In a chain, it comes last.

    Its `update` needs `params`, and returns the new parameters minus the old ones. For
    half-precision parameters these updates are float32, so that adding them rounds only once.

    Args:
        rule: The algorithm, such as `polyopt.AdamW()`.
        learning_rate: A number or an optax schedule, which takes the place of the rule's `lr`, or
            a `polyopt.schedules` value, which multiplies it. The first step reads position 0.
        max_grad_norm: Clips all gradients by one norm, as `torch.nn.utils.clip_grad_norm_` does.
        state_dtype: "float32", or "bfloat16" or "int8" for compact state.
        master_weights: Whether to keep float32 copies of half-precision parameters.
        rounding: How half-precision parameters without master weights are rounded.
        seed: Chooses the random bits of stochastic rounding and compact state. None is 0.
        layouts: Maps patterns of parameter names to "flax" for (spatial..., in, out), "torch" for
            (out, in, spatial...), or the stored axes in torch's order, where an inner tuple merges
            axes. The first match counts, and one string stands for all parameters. Otherwise
            Flax's names decide. It matters only to a rule that treats axes differently.

    Returns:
        The transformation, whose state is a `TransformState`.

    Raises:
        TypeError: `rule` is not a rule, or `seed` is not an integer.
        ValueError: An argument is out of its range, or `schedule` refuses the learning rate.

    Examples:
        >>> import jax.numpy as jnp, optax, polyopt, polyopt_optax
        >>> optimizer, params = polyopt_optax.transform(polyopt.SGD(lr=0.5)), {"bias": jnp.ones(2)}
        >>> updates, state = optimizer.update({"bias": jnp.ones(2)}, optimizer.init(params), params)
        >>> optax.apply_updates(params, updates)["bias"].tolist()
        [0.5, 0.5]
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"transform takes a rule such as polyopt.AdamW(lr=1e-3), not {rule!r}.")
    if isinstance(seed, jax.Array):
        raise TypeError("seed must be an integer. Give inject_hyperparams static_args='seed'.")
    if isinstance(learning_rate, Schedule):
        learning_rate = schedule(learning_rate, rule.lr)
    elif not (learning_rate is None or callable(learning_rate) or hasattr(learning_rate, "shape")):
        rule, learning_rate = dataclasses.replace(rule, lr=learning_rate), None
    options: dict[str, Any] = {"max_grad_norm": max_grad_norm, "rounding": rounding}
    options["seed"] = 0 if seed is None else seed
    # With no parameters, these only check the arguments.
    functional.update(rule, {}, {}, functional.init(rule, {}, state_dtype=state_dtype), **options)

    def lr_at(count: Any) -> Any:
        return learning_rate(count) if callable(learning_rate) else learning_rate

    def init(params: Any) -> TransformState:
        states: dict[str, functional.State] = {}
        count = jnp.zeros((), jnp.int32)
        lr = lr_at(count)
        for name, param in _Parameters(rule, params, layouts).for_rule(params).items():
            try:
                states |= functional.init(
                    rule,
                    {name: param},
                    learning_rate=lr,
                    state_dtype=state_dtype,
                    master_weights=master_weights,
                )
            except ValueError as error:
                raise ValueError(
                    f"{name!r} does not suit the rule. {error} In optax, optax.partition makes "
                    "such groups."
                ) from None
        return TransformState(count, states)

    def update(grads: Any, state: TransformState, params: Any = None) -> tuple[Any, TransformState]:
        if params is None:
            raise ValueError(
                f"{rule.name} computes new parameters, so it needs the present ones. Call "
                "update(grads, state, params)."
            )
        parameters = _Parameters(rule, params, layouts)
        new, states = functional.update(
            rule,
            parameters.for_rule(params),
            parameters.for_rule(grads),
            state.param_states,
            learning_rate=lr_at(state.count),
            **options,
        )
        updates = jax.tree.map(_difference, parameters.as_tree(new, params), params)
        return updates, TransformState(optax.safe_increment(state.count), states)

    return optax.GradientTransformation(init, update)


def eval_params(rule: Rule, state: Any, params: Any, *, layouts: Layouts = None) -> Any:
    """Return the weights to evaluate with, which a schedule-free rule keeps apart.

    Args:
        rule: The rule that `transform` was given.
        state: Its state, or that of a chain or wrapper around it. Of a partition with several
            rules, pass this rule's part, such as `state.inner_states["weights"]`.
        params: The weights that are trained. Those that the state does not cover stay as they are.
        layouts: What `transform` was given.

    Returns:
        The evaluation weights, nested like `params`.

    Raises:
        ValueError: `state` does not hold the state of exactly one `transform`, or `params` lacks a
            parameter that has state.

    Examples:
        >>> import jax.numpy as jnp, optax, polyopt, polyopt_optax
        >>> rule, params = polyopt.ScheduleFreeSGD(lr=0.5), jnp.ones(1)
        >>> optimizer = polyopt_optax.transform(rule)
        >>> updates, state = optimizer.update(jnp.ones(1), optimizer.init(params), params)
        >>> polyopt_optax.eval_params(rule, state, optax.apply_updates(params, updates)).tolist()
        [0.5]
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, TransformState))
    found = [node.param_states for node in nodes if isinstance(node, TransformState)]
    if len(found) != 1:
        raise ValueError(
            f"state must hold the state of one polyopt_optax.transform, but holds {len(found)}. "
            "Of a partition, pass one part, such as state.inner_states[label]."
        )
    (states,) = found
    if missing := states.keys() - _named(params).keys():
        raise ValueError(f"params lacks {min(missing)!r}, which has state. Pass all parameters.")
    masked = jax.tree.map_with_path(
        lambda path, x: x if _name(path) in states else optax.MaskedNode(), params
    )
    parameters = _Parameters(rule, masked, layouts)
    averaged = functional.eval_params(rule, parameters.for_rule(masked), states)
    return parameters.as_tree(averaged, params)


def schedule(factors: Schedule, base_lr: float) -> optax.Schedule:
    """Return a `polyopt.schedules` value as an optax schedule, which asks the host at each step.

    Args:
        factors: The schedule, counted in steps.
        base_lr: The learning rate that it multiplies.

    Returns:
        A function from the step count to the learning rate, for any optax optimizer.

    Raises:
        ValueError: The schedule counts epochs, cycles momentum, or is a `Plateau`.

    Examples:
        >>> import polyopt, polyopt_optax
        >>> float(polyopt_optax.schedule(polyopt.schedules.Linear(length=10), 0.5)(5))
        0.25
    """
    if isinstance(factors, Plateau):
        raise ValueError("Plateau needs a metric. Use optax.contrib.reduce_on_plateau.")
    if factors.unit == "epoch":
        raise ValueError(
            f"{factors} counts epochs, and optax counts steps. Wrap it in "
            "Rescaled(inner=..., every=steps_per_epoch)."
        )
    if getattr(factors, "momentum", None):
        raise ValueError(f"{factors} cycles momentum, which is fixed here. Leave momentum out.")

    def lr_at(count: Any) -> Any:
        # A callback's thread may not share this one's setting for float64, so bytes go across.
        dtype = jnp.result_type(float)
        data = jax.pure_callback(
            lambda position: np.array([base_lr * factors(position)], dtype).view(np.uint8),
            jax.ShapeDtypeStruct((dtype.itemsize,), np.uint8),
            count,
            vmap_method="sequential",
        )
        return jax.lax.bitcast_convert_type(data, dtype)

    return lr_at


class _Parameters:
    """Takes trees like the parameters to arrays by name, as the rule sees them, and back."""

    def __init__(self, rule: Rule, params: Any, layouts: Layouts) -> None:
        shapes = {name: None if x is None else x.shape for name, x in _named(params).items()}
        self._layouts = layouts_for(rule, shapes, layouts)

    def for_rule(self, tree: Any) -> dict[str, Any]:
        arrays = _named(tree)
        for name, layout in self._layouts.items():
            if name not in arrays:
                raise ValueError(f"The gradients must be nested like params, but lack {name!r}.")
            if arrays[name] is not None and arrays[name].shape != layout.shape:
                raise ValueError(
                    f"The gradient of parameter {name!r} must have shape {layout.shape}, but has "
                    f"{arrays[name].shape}. Check that it belongs there."
                )
        return {
            name: None if arrays[name] is None else layout.to_rule(arrays[name])
            for name, layout in self._layouts.items()
        }

    def as_tree(self, arrays: dict[str, Any], params: Any) -> Any:
        """Return `params` with these arrays in their places."""
        stored = {name: self._layouts[name].to_stored(x) for name, x in arrays.items()}
        return jax.tree.map_with_path(lambda path, x: stored.get(_name(path), x), params)


def _is_absent(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def _named(tree: Any) -> dict[str, Any]:
    """Return each array by name, and None for each one that is absent or masked."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_absent):
        if (name := _name(path)) in arrays:
            raise ValueError(f"Two parameters are called {name!r}. Rename one of their keys.")
        arrays[name] = None if _is_absent(leaf) else jnp.asarray(leaf)
    return arrays


def _name(path: tuple[Any, ...]) -> str:
    # Flax boxes an array as `value`. NNX does so for `init`, but not for `update`.
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return str(jax.tree_util.keystr(path, simple=True, separator=".")) or "params"


def _difference(new: Any, old: Any) -> Any:
    """Return the update that `optax.apply_updates` turns back into `new`."""
    wide, limits = jnp.promote_types(new.dtype, jnp.float32), jnp.finfo(new.dtype)
    if wide == new.dtype:
        return new - old
    # XLA may drop a conversion to half precision and back, but not this rounding. Keeping
    # float32's exponent leaves float16's subnormal numbers alone.
    rounded = jax.lax.reduce_precision(new.astype(wide), 8, limits.nmant)
    return rounded - jnp.asarray(old, wide)
