"""One of two ranks under an engine that divides the model. `ENGINE RANK FOLDER` runs it.

Each outcome is a refusal's text, or else the gap from one process over the distance moved.
"""

import contextlib
import datetime
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import polyopt
import polyopt_torch

STEPS = 3
X, Y = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(1))


def general(rule, **settings):
    return lambda params: polyopt_torch.Optimizer(params, rule, **settings)


def clipped_drop_in(params):
    optimizer = polyopt_torch.SGD(params, lr=0.1)
    optimizer.max_grad_norm = 0.01
    return optimizer


OPTIMIZERS = {
    "AdamW": general(polyopt.AdamW(lr=0.01, eps=1e-4)),
    "Lamb": general(polyopt.Lamb(lr=0.01)),
    "SOAP": general(polyopt.SOAP()),
    "Adafactor drop-in": polyopt_torch.Adafactor,
    "Prodigy": general(polyopt.Prodigy()),
    "clipped": general(polyopt.SGD(lr=0.1), max_grad_norm=0.01),
    "clipped drop-in": clipped_drop_in,
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def alone(make):
    model = network()
    optimizer = make(list(model.parameters()))
    for _ in range(STEPS):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(X), Y).backward()
        optimizer.step()
    return model


def outcome(step, read, expected):
    start = read()
    try:
        for _ in range(STEPS):
            step()
    except RuntimeError as refusal:
        assert torch.equal(read(), start)
        return str(refusal)
    return ((read() - expected).norm() / (expected - start).norm()).item()


def under_pipelining(make):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank = dist.get_rank()
    part = network()[rank]
    optimizer = make(list(part.parameters()))
    stage = PipelineStage(part, rank, 2, torch.device("cpu"))

    def loss(found, expected):  # Since torch 2.7, the microbatches are averaged.
        return nn.functional.mse_loss(found, expected) / (2 if torch.__version__ < "2.7" else 1)

    schedule = ScheduleGPipe(stage, 2, loss_fn=loss)

    def step():
        optimizer.zero_grad()
        schedule.step(target=Y) if rank else schedule.step(X)
        optimizer.step()

    # This also shows that a model outside the pipeline is not refused.
    return outcome(step, lambda: flat(part), flat(alone(make)[rank]))


def under_zero(make, stage):
    import deepspeed

    # It would compile an extension, and wait for ever on the lock of an interrupted build.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    expected, model = flat(alone(make)), network()
    config = {
        "train_micro_batch_size_per_gpu": len(X),
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
    }
    optimizer = make(list(model.parameters()))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step():
        engine.backward(nn.functional.mse_loss(engine(X), Y))
        engine.step()

    def read():
        gathered = deepspeed.zero.GatheredParameters(list(model.parameters()))
        with gathered if stage == 3 else contextlib.nullcontext():
            return flat(model)

    return outcome(step, read, expected)


def main(engine, rank, folder):
    torch.set_num_threads(1)
    store, patience = f"file://{folder}/store", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    if engine == "pipelining":
        found = {name: under_pipelining(make) for name, make in OPTIMIZERS.items()}
    else:
        stage = int(engine.removeprefix("ZeRO "))
        found = {name: under_zero(make, stage) for name, make in OPTIMIZERS.items()}
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
