"""Runs of an optax optimizer, and of `polyopt.Optimizer` to compare them with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import polyopt
import problems

STEPS = 6


def lr_schedule(rule):
    return lambda count: rule.lr * (0.6 + 0.4 * jnp.cos(count / 2))


def stepper(optimizer, **jit_options):
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, **jit_options)


def run(optimizer, params, steps):
    params = jax.tree.map(jnp.asarray, params)
    step, state = stepper(optimizer), optimizer.init(params)
    for grads in steps:
        params, state = step(params, state, grads)
    return params, state


def reference(rule, start, steps, scheduled=True, **options):
    """Return the weights and each one's state, at the learning rates of `lr_schedule`."""
    params = [np.array(each) for each in start]
    optimizer = polyopt.Optimizer(params, rule, engine="eager", **options)
    for count, grads in enumerate(steps):
        if scheduled:
            optimizer.set(lr=rule.lr * (0.6 + 0.4 * float(np.cos(count / 2))))
        optimizer.step(grads)
    return params, optimizer.state


def assert_close(found, expected, start, tolerance=1e-5):
    for one, other, first in zip(found, expected, start, strict=True):
        assert problems.drift([one], [other], [first]) < tolerance


def assert_same_state(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert problems.drift([found[key]], [value]) < tolerance, key
