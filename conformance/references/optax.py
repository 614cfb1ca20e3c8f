"""Rules as optax has them."""

import jax
import numpy as np
import optax

from conformance.problem import keyed, stacked


def run_lars(rule, problem):
    """It is made of optax's pieces. Without weight decay, they add epsilon where ours does."""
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


def run_muon(rule, problem):
    """It takes matrices as (in, out), and scales to a root mean square that the caller chooses."""
    jax.config.update("jax_enable_x64", True)
    matches = rule.adjust_lr_fn == "match_rms_adamw"
    muon = optax.contrib.muon(
        1.0,
        rule.ns_coefficients,
        rule.ns_steps,
        rule.momentum,
        rule.eps,
        rule.weight_decay,
        nesterov=rule.nesterov,
        consistent_rms=0.2 * rule.extra_scale if matches else None,
    )
    update = jax.jit(muon.update)

    def snapshots():
        state = muon.init(weights := problem.weights())
        for step, grads in enumerate(problem.gradients()):
            weights = problem.weights() if problem.restarts else weights
            moves, state = update(grads, state, weights)
            rate = rule.lr * problem.factor(step)
            weights = [x + rate * np.asarray(y) for x, y in zip(weights, moves, strict=True)]
            averages = state.inner_states["muon"].inner_state[0].mu
            yield keyed(weights, [{"gradient_average": each} for each in averages])

    return stacked(snapshots())
