"""Random numbers, `svd`, `solve`, `triu` and `atan2`, compiled by XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyopt
from apollo import Apollo
from galore import GaLore
from problems import drift, gradients, numpy_run, weights
from random_rules import RANDOM, Polar, Solving

OTHERS = [Polar(), Solving(), *(cls(rank=3, update_proj_gap=2) for cls in (Apollo, GaLore))]


@pytest.mark.parametrize("rule", [*RANDOM, *OTHERS], ids=lambda rule: rule.name)
@pytest.mark.slow(keep=3)
def test_a_compiled_step_follows_numpy(rule):
    shapes = [(300, 200)] if rule in RANDOM else [(4, 7)]
    start, steps = weights(shapes), gradients(4, shapes)
    params = list(map(jnp.asarray, start))
    state = jax.jit(functools.partial(polyopt.functional.init, rule))(params)
    update = jax.jit(functools.partial(polyopt.functional.update, rule))
    for grads in steps:
        params, state = update(params, grads, state)
    expected = numpy_run(rule, start, steps, engine="eager")
    assert drift(list(map(np.asarray, params)), expected, start) <= (0 if rule in RANDOM else 2e-5)
