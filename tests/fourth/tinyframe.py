"""A whole framework in one page. It knows nothing of polyopt.

A model is a dictionary of tensors. A dense layer's matrix is its "kernel", stored as (in, out).
"""

import json
from pathlib import Path

import numpy as np

SIGNATURE = b"TINYFRAME"


class Tensor(np.ndarray):
    name = ""


def tensor(name, values):
    made = np.array(values).view(Tensor)
    made.name = name
    return made


def dumps(tree):
    rows = {key: (x.dtype.name, x.shape, x.ravel().tolist()) for key, x in tree.items()}
    return SIGNATURE + json.dumps(rows).encode()


def loads(data):
    rows = json.loads(data[len(SIGNATURE) :]).items()
    return {key: np.array(values, dtype).reshape(shape) for key, (dtype, shape, values) in rows}


def save(tree, path):
    Path(path).write_bytes(dumps(tree))


def load(path):
    return loads(Path(path).read_bytes())


class Adam:
    """Its epsilon comes before the bias correction, unlike torch's."""

    def __init__(self, params, lr=0.01, decays=(0.9, 0.99), floor=1e-6):
        self.params = [x for each in params for x in each["params"]]
        self.lr, self.decays, self.floor = lr, decays, floor
        self.state = {f"{x.name}:{key}": np.zeros_like(x) for x in self.params for key in "mv"}
        self.state |= {f"{x.name}:t": np.array(0) for x in self.params}

    def step(self, grads):
        for param, grad in zip(self.params, grads, strict=True):
            m, v, t = (self.state[f"{param.name}:{key}"] for key in "mvt")
            t += 1
            m += (1 - self.decays[0]) * (grad - m)
            v += (1 - self.decays[1]) * (grad * grad - v)
            first, second = (1 - decay ** int(t) for decay in self.decays)
            param -= self.lr * second**0.5 / first * m / (np.sqrt(v) + self.floor)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        for key, array in self.state.items():
            array[...] = state[key]
