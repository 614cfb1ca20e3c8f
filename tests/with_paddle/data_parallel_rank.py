"""One process of `test_data_parallel.py`. It saves its weights to the file that it is given."""

import copy
import sys

import numpy as np
import paddle
import pytest
from paddle_runs import Net, batch, tensor, values

import polyopt
from polyopt_paddle import Optimizer, export, muon_groups, resume


def trained(rank=0, ranks=1):
    def wrapped(model):
        return paddle.DataParallel(model) if ranks > 1 else model

    model = wrapped(Net(seed=rank))  # DataParallel must hand rank 0's weights to the others.
    rule, clip = polyopt.Adafactor(eps=(1e-3, 1e-3)), paddle.nn.ClipGradByGlobalNorm(0.5)
    optimizer = Optimizer(model.parameters(), rule, model=model, grad_clip=clip, engine="fused")
    for step in range(8):
        if step == 4:
            checkpoint, model = export(model, optimizer), wrapped(Net(seed=5))
            optimizer = resume(checkpoint, model)
        tokens, targets = (tensor(each[rank::ranks].copy()) for each in batch(step))
        paddle.nn.functional.mse_loss(model(tokens), targets).backward()
        optimizer.step()
        optimizer.clear_grad()
    return values(model.parameters())


def sharing_matrices(rank, group):
    """Return the weights and the state of a run that is loaded again halfway."""
    model = paddle.DataParallel(Net(seed=rank))

    def build():
        groups = muon_groups(model, adamw=polyopt.Shampoo(eps=0.1))
        rule = polyopt.Muon(lr=0.02)
        return Optimizer(groups, rule, model=model, max_grad_norm=0.5, replica_group=group)

    optimizer = build()
    for step in range(6):
        if step == 3:
            saved, optimizer = optimizer.state_dict(), build()
            optimizer.set_state_dict(saved)
        tokens, targets = (tensor(each[rank::2].copy()) for each in batch(step))
        paddle.nn.functional.mse_loss(model(tokens), targets).backward()
        optimizer.step()
        optimizer.clear_grad()
    if group:
        with pytest.raises(TypeError, match="replica_group cannot be pickled"):
            copy.deepcopy(optimizer)
        with model.no_sync():
            paddle.nn.functional.mse_loss(model(tokens), targets).backward()
        with pytest.raises(ValueError, match="must have equal gradients"):
            optimizer.step()
    return values([*model.parameters(), *optimizer.state_dict().values()])


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    np.savez(sys.argv[1], *trained(rank, 2))
    for name, group in {"shared": paddle.distributed.new_group([0, 1]), "alone": None}.items():
        np.savez(f"{name}{rank}", *sharing_matrices(rank, group))
    paddle.distributed.barrier()
