"""One network in each framework, as `verify --source-model` builds it, and ports that are wrong.

Its three square layers are numbered from 1 in torch, and from 0 elsewhere.
"""

import numpy as np

TOKENS = np.arange(24).reshape(4, 6) % 7


def _forward(net, tokens, tanh, names, stop=None):
    x = net.norm(net.embed(tokens))
    for name in names:
        x = tanh(getattr(net, name)(stop(x) if stop and name == names[1] else x))
    return net.head(x)


def source(padding=None):
    import torch
    from torch import nn

    class Net(nn.Module):
        def forward(self, input_ids):
            return {"logits": _forward(self, input_ids, torch.tanh, ("fc1", "fc2", "fc3"))}

    net = Net()
    net.embed, net.norm = nn.Embedding(7, 8, padding), nn.LayerNorm(8)
    net.fc1, net.fc2, net.fc3 = (nn.Linear(8, 8) for _ in range(3))
    net.head = nn.Linear(8, 5)
    return net


def padded_source():
    return source(padding=3), {"input_ids": TOKENS}


def with_spare_head(build):
    """The batch does not reach it."""
    net = build()
    net.spare = type(net.head)(8, 3)
    return net


def paddle(names=("fc0", "fc1", "fc2"), epsilon=1e-5, stops=False):
    import paddle
    from paddle import nn

    class Net(nn.Layer):
        def forward(self, x):
            return _forward(self, x, paddle.tanh, names, stops and paddle.Tensor.detach)

    net = Net()
    net.embed, net.norm = nn.Embedding(7, 8), nn.LayerNorm(8, epsilon)
    net.fc0, net.fc1, net.fc2 = (nn.Linear(8, 8) for _ in range(3))
    net.head = nn.Linear(8, 5)
    return net


def mindspore(names=("fc0", "fc1", "fc2"), epsilon=1e-5, stops=False):
    from mindspore import nn, ops

    class Net(nn.Cell):
        def construct(self, x):
            return (_forward(self, x, ops.tanh, names, stops and ops.stop_gradient),)

    net = Net()
    net.embed, net.norm = nn.Embedding(7, 8), nn.LayerNorm([8], epsilon=epsilon)
    net.fc0, net.fc1, net.fc2 = (nn.Dense(8, 8) for _ in range(3))
    net.head = nn.Dense(8, 5)
    return net


def save_template(framework, file):
    import importlib

    library = importlib.import_module(framework)
    if framework == "paddle":
        library.save(paddle().state_dict(), file)
    else:
        library.save_checkpoint(mindspore(), file)
