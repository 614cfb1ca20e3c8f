"""One convolutional network in each framework, with the ways in which a port goes wrong."""

import importlib

import numpy as np

import polyopt

BATCH = np.random.default_rng(0).normal(size=(3, 2, 6, 6)).astype(np.float32) / 20


def _forward(net, x, functional):
    x = net.mix(net.pool(net.norm(net.conv(x))).reshape((3, 36)))
    return net.head(net.drop(functional(x) if functional else net.act(x)))


def _torch(eps=1e-5, functional=False, **others):
    import torch
    from torch import nn

    class Net(nn.Module):
        def forward(self, x):
            return _forward(self, x, functional and nn.functional.gelu)

    torch.manual_seed(0)
    net = Net()
    net.conv, net.norm = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4, eps)
    net.pool, net.mix, net.act = nn.MaxPool2d(3, 2, 1), nn.Linear(36, 36), nn.GELU()
    net.drop, net.head = nn.Dropout(), nn.Linear(36, 5)
    net.norm.running_var.fill_(1e-3)
    return net, torch.optim.SGD(net.parameters(), 0.1, 0.9)


def _paddle(eps=1e-5, tanh=False, functional=False, **others):
    import paddle
    from paddle import nn

    class Net(nn.Layer):
        def forward(self, x):
            return _forward(self, x, functional and (lambda x: nn.functional.gelu(x, tanh)))

    net = Net()
    net.conv, net.norm = (
        nn.Conv2D(2, 4, 3, padding=1, bias_attr=False),
        nn.BatchNorm2D(4, epsilon=eps),
    )
    net.pool, net.mix, net.act = nn.MaxPool2D(3, 2, 1), nn.Linear(36, 36), nn.GELU(tanh)
    net.drop, net.head = nn.Dropout(), nn.Linear(36, 5)
    return net, paddle.optimizer.Momentum(0.1, 0.9, net.parameters())


def _mindspore(eps=1e-5, tanh=False, same=False, compiled=False):
    import mindspore
    from mindspore import nn

    import polyopt_mindspore

    polyopt_mindspore.SGD([mindspore.Parameter([1.0], name="x")])  # for NumPy 2

    class Net(nn.Cell):
        def construct(self, x):
            return _forward(self, x, None)

    class Compiled(nn.Cell):
        @mindspore.jit
        def construct(self, x):
            return self.head(
                self.act(self.mix(self.pool(self.norm(self.conv(x))).reshape((3, 36))))
            )

    net = Compiled() if compiled else Net()
    net.conv, net.norm = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4, eps)
    net.pool = nn.MaxPool2d(3, 2, "same") if same else nn.MaxPool2d(3, 2, "pad", 1)
    net.mix, net.act = nn.Dense(36, 36), nn.GELU(tanh)
    net.drop, net.head = nn.Dropout(p=0.5), nn.Dense(36, 5)
    net.set_train()
    return net, nn.Momentum(net.trainable_params(), 0.1, 0.9)


def _build(framework, options):
    adapter = importlib.import_module(f"polyopt_{framework}")
    net, optimizer = globals()[f"_{framework}"](**options)
    return adapter, adapter.transfer.TRANSFER.live_model(net), net, optimizer


def _all_of(live, net):
    modes = [net.training, *(each.training for _, each in live.layers())]
    return modes, {x.keys[0]: live.backend.read(x.tensor) for x in live.weights()}


def save(framework, file, **options):
    adapter, live, net, optimizer = _build(framework, options)
    before, batch = (
        _all_of(live, net),
        live.backend.upload(BATCH, live.weights()[0].tensor),
    )
    adapter.export(net, optimizer, probe=(batch,)).save(file)
    np.testing.assert_equal(_all_of(live, net), before)


def refusal(framework, file, given=(), **options):
    """Return why `restore` refuses, or None. A refusal must leave the model as it was."""
    adapter, live, net, optimizer = _build(framework, options)
    before = _all_of(live, net)
    try:
        adapter.restore(polyopt.load(file), net, optimizer, **dict(given))
    except polyopt.CheckpointError as error:
        np.testing.assert_equal(_all_of(live, net), before)
        return str(error)
    assert _all_of(live, net)[0] == before[0]
    return None
