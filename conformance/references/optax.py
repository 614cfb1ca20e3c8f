"""LARS from optax's own pieces. Without weight decay, they add epsilon where ours does."""

import jax
import numpy as np
import optax

from conformance.problem import keyed, stacked


def run_lars(rule, problem):
    jax.config.update("jax_enable_x64", True)
    scale = optax.scale_by_trust_ratio(trust_coefficient=rule.trust_coefficient, eps=rule.eps)
    chain = optax.chain(scale, optax.trace(rule.momentum, rule.nesterov))
    update = jax.jit(chain.update)

    def snapshots():
        state = chain.init(weights := problem.weights())
        for step, grads in enumerate(problem.gradients()):
            weights = problem.weights() if problem.restarts else weights
            moves, state = update(grads, state, weights)
            rate = rule.lr * problem.factor(step)
            weights = [x - rate * np.asarray(y) for x, y in zip(weights, moves, strict=True)]
            yield keyed(weights, [{"scaled_gradient_trace": each} for each in state[1].trace])

    return stacked(snapshots())
