"""Paddle's updates as this project transcribed them: in float64, with its defaults and slot names.

Each takes the state `s`, which it changes, and returns the new parameter.
"""

from collections import defaultdict

import numpy as np

from conformance.problem import keyed, stacked


def sgd(s, p, g, t, lr):
    return p - lr * g


def momentum(s, p, g, t, lr, rescale_grad=1.0):
    s["velocity"] = 0.9 * s["velocity"] + rescale_grad * g
    return p - lr * s["velocity"]


def adagrad(s, p, g, t, lr):
    s["moment"] = s["moment"] + g**2
    return p - lr * g / (np.sqrt(s["moment"]) + 1e-6)


def adadelta(s, p, g, t, lr):
    s["_avg_squared_grad"] = 0.95 * s["_avg_squared_grad"] + 0.05 * g**2
    delta = g * np.sqrt((s["_avg_squared_update"] + 1e-6) / (s["_avg_squared_grad"] + 1e-6))
    s["_avg_squared_update"] = 0.95 * s["_avg_squared_update"] + 0.05 * delta**2
    return p - lr * delta


def _moments(s, g, t, beta1=0.9, beta2=0.999):
    """Return both moments, corrected."""
    s["moment1"] = beta1 * s["moment1"] + (1 - beta1) * g
    s["moment2"] = beta2 * s["moment2"] + (1 - beta2) * g**2
    return s["moment1"] / (1 - beta1**t), s["moment2"] / (1 - beta2**t)


def _adam_direction(s, g, t, epsilon, beta1=0.9, beta2=0.999):
    m, v = _moments(s, g, t, beta1, beta2)
    s["beta1_pow_acc"], s["beta2_pow_acc"] = beta1 ** (t + 1), beta2 ** (t + 1)
    return m / (np.sqrt(v) + epsilon)


def adam(s, p, g, t, lr, **betas):
    return p - lr * _adam_direction(s, g, t, 1e-8, **betas)


def adamw(s, p, g, t, lr, **betas):
    return adam(s, p * (1 - lr * 0.01), g, t, lr, **betas)


def adamax(s, p, g, t, lr):
    s["moment"] = 0.9 * s["moment"] + 0.1 * g
    s["inf_norm"] = np.maximum(np.abs(g), 0.999 * s["inf_norm"] + 1e-8)
    s["beta1_pow_acc"] = 0.9 ** (t + 1)
    return p - lr * s["moment"] / (1 - 0.9**t) / s["inf_norm"]


def rmsprop(s, p, g, t, lr):
    s["mean_square"], s["mean_grad"] = 0.95 * s["mean_square"] + 0.05 * g**2, 0.0
    s["momentum"] = lr * g / np.sqrt(s["mean_square"] + 1e-6)
    return p - s["momentum"]


def lamb(s, p, g, t, lr):
    r = _adam_direction(s, g, t, 1e-6) + 0.01 * p
    return p - lr * np.linalg.norm(p) / np.linalg.norm(r) * r


def nadam(s, p, g, t, lr):
    _, v = _moments(s, g, t)
    now, following = (0.9 * (1 - 0.5 * 0.96 ** (0.004 * each)) for each in (t, t + 1))
    product = s["mu_product"] = s.get("mu_product", 1.0) * now
    s["momentum_decay_pow"], s["beta2_pow"] = 0.96**t, 0.999**t
    m = following * s["moment1"] / (1 - product * following) + (1 - now) * g / (1 - product)
    return p - lr * m / (np.sqrt(v) + 1e-8)


def radam(s, p, g, t, lr):
    m, _ = _moments(s, g, t)
    held = float(np.float32(0.999))  # The kernel carries its state forward with this.
    s["beta1_pow"], s["beta2_pow"], s["rho"] = 0.9**t, 0.999**t, t * held**t / (1 - held**t)
    most = 2 / (1 - 0.999) - 1
    rho = most - 2 * t * 0.999**t / (1 - 0.999**t)
    if rho <= 5:
        return p - lr * m
    k = np.sqrt((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho))
    return p - lr * m * k * np.sqrt(1 - 0.999**t) / (np.sqrt(s["moment2"]) + 1e-8)


def asgd(s, p, g, t, lr):
    s["d"] = s["d"] + g - s["y"]
    s["y"], s["m"] = g, t
    return p - lr * s["d"]


def rprop(s, p, g, t, lr):
    agreement = g * s["prevs"]
    factor = np.select([agreement > 0, agreement < 0], [1.2, 0.5], 1.0)
    s["learning_rates"] = np.clip(s.get("learning_rates", lr) * factor, 1e-5, 50)
    s["prevs"] = np.where(agreement < 0, 0.0, g)
    return p - s["learning_rates"] * np.sign(s["prevs"])


def _steps(name, start, steps, rates, **options):
    params = [each.astype(np.float64) for each in start]
    states = [defaultdict(float) for _ in start]
    for t, (grads, lr) in enumerate(zip(steps, rates, strict=True), 1):
        params = [
            globals()[name.lower()](s, p, g.astype(np.float64), t, lr, **options)
            for s, p, g in zip(states, params, grads, strict=True)
        ]
        yield params, states


def transcribed(name, start, steps, rates, **options):
    """Return the parameters after these steps."""
    *_, (params, _) = _steps(name, start, steps, rates, **options)
    return params


def run(setting, problem):
    rates = [setting.arguments["learning_rate"] * problem.factor(t) for t in range(problem.steps)]
    steps = _steps(setting.native.dialect.name, problem.weights(), problem.gradients(), rates)
    return stacked(keyed(*each) for each in steps)
