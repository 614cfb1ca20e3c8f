"""One process of `test_data_parallel.py`. It saves its weights to the file that it is given."""

import sys

import numpy as np
import paddle
from paddle_runs import Net, batch, tensor, values

import polyopt
from polyopt_paddle import Optimizer, export, resume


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


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    np.savez(sys.argv[1], *trained(paddle.distributed.get_rank(), 2))
    paddle.distributed.barrier()
