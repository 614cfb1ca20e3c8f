"""One process of a data-parallel run: `ms_worker.py FOLDER`. The environment gives its role."""

import sys

import mindspore
import numpy as np
from mindspore import Tensor, communication, nn
from ms_runs import RULES, batches, values

import problems
from polyopt_mindspore import Optimizer


def train(share):
    """Return the weights after training on a share of each batch."""
    model = nn.SequentialCell(nn.Flatten(), nn.Dense(16, 5), nn.Tanh(), nn.Dense(5, 3))
    params = model.trainable_params()
    start = problems.weights([each.shape for each in params])
    for param, array in zip(params, start, strict=True):
        param.set_data(Tensor(array))
    optimizer = Optimizer(params, RULES["Lamb"])
    cell = nn.TrainOneStepCell(nn.WithLossCell(model, nn.MSELoss()), optimizer)
    for x, y in batches(5):
        cell(Tensor(x[share]), Tensor(y[share]))
    return start, values(params)


if __name__ == "__main__":
    communication.init()
    rank = communication.get_rank()
    mindspore.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    for name, mode in [("pynative", mindspore.PYNATIVE_MODE), ("graph", mindspore.GRAPH_MODE)]:
        mindspore.set_context(mode=mode)
        np.savez(f"{sys.argv[1]}/{name}{rank}.npz", *train(slice(rank, None, 2))[1])
