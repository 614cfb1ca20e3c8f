"""The updates of `mindspore.nn`, as this project transcribed them in float64.

Each takes the class's arguments `a`, the rate, the step, a weight, its gradient and its state `s`
under the native keys. It changes `s` and returns the new weight.
"""

from types import SimpleNamespace

import numpy as np

from conformance.drop_in_cases import with_rate_list
from conformance.natives import defaults_by_name
from conformance.problem import keyed, stacked


def _average(s, key, value, beta, first=0.0):
    s[key] = beta * s.get(key, first) + (1 - beta) * value
    return s[key]


def _rms(x):
    return np.sqrt(np.mean(x * x))


def sgd(a, lr, t, p, g, s):
    if not a.momentum:
        return p - lr * g
    s["accum."] = g if t == 1 else a.momentum * s["accum."] + (1 - a.dampening) * g
    return p - lr * (g + a.momentum * s["accum."] if a.nesterov else s["accum."])


def momentum(a, lr, t, p, g, s):
    s["moments."] = a.momentum * s.get("moments.", 0) + g
    return p - lr * (g + a.momentum * s["moments."] if a.use_nesterov else s["moments."])


def adagrad(a, lr, t, p, g, s):
    s["accum."] = s.get("accum.", a.accum) + g * g
    return p - lr * g / np.sqrt(s["accum."] + 1e-8)


def adadelta(a, lr, t, p, g, s):
    squares = _average(s, "accum.", g * g, a.rho)
    delta = g * np.sqrt(s.get("accum_update.", 0) + a.epsilon) / np.sqrt(squares + a.epsilon)
    _average(s, "accum_update.", delta * delta, a.rho)
    return p - lr * delta


def adam(a, lr, t, p, g, s):
    m, v = _average(s, "moment1.", g, a.beta1), _average(s, "moment2.", g * g, a.beta2)
    if getattr(a, "use_amsgrad", False):
        v = s["vhat."] = np.maximum(s.get("vhat.", 0), v)
    if a.use_nesterov:
        m = a.beta1 * m + (1 - a.beta1) * g
    return p - lr * np.sqrt(1 - a.beta2**t) / (1 - a.beta1**t) * m / (np.sqrt(v) + a.eps)


def adam_weight_decay(a, lr, t, p, g, s):
    m, v = _average(s, "adam_m.", g, a.beta1), _average(s, "adam_v.", g * g, a.beta2)
    return p - lr * (m / (np.sqrt(v) + a.eps) + a.weight_decay * p)


def adamax(a, lr, t, p, g, s):
    m = _average(s, "moment1.", g, a.beta1)
    s["moment2."] = np.maximum(a.beta2 * s.get("moment2.", 0), abs(g))
    return p - lr / (1 - a.beta1**t) * m / (s["moment2."] + a.eps)


def rmsprop(a, lr, t, p, g, s):
    spread = _average(s, "mean_square.", g * g, a.decay, first=1.0)
    if a.centered:
        spread = spread - _average(s, "mean_grad.", g, a.decay) ** 2
    s["moment."] = a.momentum * s.get("moment.", 0) + lr * g / np.sqrt(spread + a.epsilon)
    return p - s["moment."]


def lamb(a, lr, t, p, g, s):
    m = _average(s, "lamb_m.", g, a.beta1) / (1 - a.beta1**t)
    v = _average(s, "lamb_v.", g * g, a.beta2) / (1 - a.beta2**t)
    direction = m / (np.sqrt(v) + a.eps) + a.weight_decay * p
    return p - lr * direction * _rms(p) / _rms(direction)


def adafactor(a, lr, t, p, g, s):
    beta2, squares = 1 - t**-a.decay_rate, g * g + a.eps[0]
    if a.relative_step:
        lr = min(1e-6 * t if a.warmup_init else 1e-2, t**-0.5)
    if a.scale_parameter:
        lr *= max(a.eps[1], _rms(p))
    if p.ndim > 1:
        rows = _average(s, "exp_avg_sq_row_", squares.mean(-1), beta2)
        columns = _average(s, "exp_avg_sq_col_", squares.mean(-2), beta2)
        variance = (rows / rows.mean(-1, keepdims=True))[..., None] * columns[..., None, :]
    else:
        variance = _average(s, "exp_avg_sq_", squares, beta2)
    update = g / np.sqrt(variance)
    update = lr * update / max(1, _rms(update) / a.clip_threshold)
    if a.beta1:
        update = _average(s, "exp_avg.", update, a.beta1)
    return p - update - lr * a.weight_decay * p


def ftrl(a, lr, t, p, g, s):
    before = s.get("moments.", a.initial_accum)
    after = s["moments."] = before + g * g
    growth = after**-a.lr_power - before**-a.lr_power
    z = s["linear."] = s.get("linear.", 0) + g - p * growth / lr
    return (abs(z) > a.l1) * (np.sign(z) * a.l1 - z) / (after**-a.lr_power / lr + 2 * a.l2)


def asgd(a, lr, t, p, g, s):
    eta, mu = s.get("eta_", lr), s.get("mu_", 1.0)
    p = p * (1 - a.lambd * eta) - eta * g
    s["ax_."] = p if mu == 1 else s["ax_."] + mu * (p - s["ax_."])
    s["eta_"], s["mu_"] = lr / (1 + a.lambd * lr * t) ** a.alpha, 1 / max(1, t - a.t0)
    return p


def rprop(a, lr, t, p, g, s):
    agreement = np.sign(g * s.get("prev.", 0))
    factor = np.select([agreement < 0, agreement > 0], a.etas, 1.0)
    s["step_size."] = np.clip(s.get("step_size.", lr) * factor, *a.step_sizes)
    s["prev."] = g * (agreement >= 0)
    return p - np.sign(s["prev."]) * s["step_size."]


def proximal_adagrad(a, lr, t, p, g, s):
    s["accum."] = s.get("accum.", a.accum) + g * g
    rate = lr / np.sqrt(s["accum."])
    p = p - rate * g
    return np.sign(p) * np.maximum(abs(p) - rate * a.l1, 0) / (1 + rate * a.l2)


UPDATES = {
    "SGD": sgd,
    "Momentum": momentum,
    "Adagrad": adagrad,
    "Adadelta": adadelta,
    "Adam": adam,
    "LazyAdam": adam,
    "AdamWeightDecay": adam_weight_decay,
    "AdaMax": adamax,
    "RMSProp": rmsprop,
    "Lamb": lamb,
    "AdaFactor": adafactor,
    "FTRL": ftrl,
    "ASGD": asgd,
    "Rprop": rprop,
    "ProximalAdagrad": proximal_adagrad,
}
_DECOUPLED = ("AdamWeightDecay", "Lamb", "AdaFactor")


def _steps(name, arguments, weights, gradients, centralize=False, restarts=False):
    a = SimpleNamespace(**{"loss_scale": 1.0} | defaults_by_name(f"mindspore.{name}") | arguments)
    start = [each.astype(float) for each in weights]
    weights, states = list(start), [{} for _ in start]
    for t, grads in enumerate(gradients, 1):
        lr = a.learning_rate[t - 1] if isinstance(a.learning_rate, list) else a.learning_rate
        for at, p in enumerate(start if restarts else weights):
            g = grads[at].astype(float) / a.loss_scale
            g = g if name in _DECOUPLED else g + a.weight_decay * p
            if centralize and g.ndim > 1 and g.shape[1] % 16 == 0:
                g = g - g.mean(tuple(range(1, g.ndim)), keepdims=True)
            weights[at] = UPDATES[name](a, lr, t, p, g, states[at])
        yield weights, states


def transcribe(name, arguments, weights, gradients, centralize=False):
    """Return the weights and state after all steps, under the keys of parameters w0, w1, ..."""
    *_, (weights, states) = _steps(name, arguments, weights, gradients, centralize)
    found = keyed([], [state | {"": p} for state, p in zip(states, weights, strict=True)])
    return {f"{key}w{at}": np.asarray(value) for (key, at), value in found.items()}


def run(setting, problem):
    name, arguments = setting.native.dialect.name, with_rate_list(setting, problem)
    steps = _steps(name, arguments, problem.weights(), problem.gradients(), False, problem.restarts)
    return stacked(keyed(*each) for each in steps)
