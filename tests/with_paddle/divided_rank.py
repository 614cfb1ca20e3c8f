"""One of two ranks that divide a model. It prints what became of each optimizer, as JSON.

Of these engines only sharding V1 runs on a CPU as it is. For the others, `allow_cpu` answers their
questions about the device, and stands in for the collectives that gloo lacks.
"""

import json
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.sharding import group_sharded_parallel
from paddle_runs import new_process, through_file

import polyopt
import polyopt_paddle
from polyopt_paddle import Optimizer

CLIP = 0.1


def grouped(model):
    params = model.parameters()
    groups = [{"params": params[1::2]}, {"params": params[::2], "lr": 0.05}]
    return Optimizer(groups, polyopt.AdamW(lr=0.01))


def clipping_group(model):
    group = {"params": model.parameters(), "grad_clip": nn.ClipGradByGlobalNorm(CLIP)}
    return Optimizer([group], polyopt.SGD(lr=1.0))


def following(rule, **more):
    return lambda model: Optimizer(model.parameters(), rule, model=model, **more)


OPTIMIZERS = {
    "drop-in": lambda model: polyopt_paddle.AdamW(0.01, parameters=model.parameters()),
    "Lion": following(polyopt.Lion(lr=0.01)),
    "groups": grouped,
    "grad_clip": lambda model: following(
        polyopt.SGD(lr=1.0), grad_clip=nn.ClipGradByGlobalNorm(CLIP)
    )(model),
    "ClipGradByGlobalNorm": clipping_group,
    "max_grad_norm": following(polyopt.SGD(lr=1.0), max_grad_norm=CLIP),
    "Prodigy": following(polyopt.Prodigy()),
    "Adafactor": following(polyopt.Adafactor()),
    "SOAP": following(polyopt.SOAP()),
    "Lamb": lambda model: polyopt_paddle.Lamb(0.01, parameters=model.parameters()),
}


def allow_cpu():
    def reduce_scatter(out, whole, op=dist.ReduceOp.SUM, group=None, sync_op=True):
        return dist.all_reduce(whole, group=group, sync_op=sync_op)  # `out` is a view of it.

    def gather(buffer, *arguments, **keywords):
        pieces, whole = [], buffer.param_storage
        dist.all_gather(pieces, whole.detach().split(2)[dist.get_rank()].clone())
        whole.copy_(paddle.concat(pieces), False)

    fleet.utils.tensor_fusion_helper.FusedCommBuffer.sync_params = gather
    fleet.utils.tensor_fusion_helper.get_current_device_type = lambda: "gpu"
    dist.reduce_scatter = reduce_scatter
    paddle.Tensor.cpu = lambda tensor: tensor.detach().clone()
    dist.ParallelEnv._device_id = 0
    paddle.base.core.get_all_custom_device_type = lambda: ["cpu"]
    paddle.base.core.libpaddle._get_device_min_chunk_size = lambda device: 256
    paddle.get_device, paddle.set_device = lambda: "cpu:0", lambda device: None
    paddle.CustomPlace = type("Place", (), {"__new__": lambda *_: paddle.CPUPlace()})


def network(engine):
    layers = fleet.meta_parallel
    with new_process():
        if engine == "tensor":
            model = layers.ColumnParallelLinear(4, 6, has_bias=True)
        elif engine == "pipeline":
            model = layers.PipelineLayer([layers.LayerDesc(nn.Linear, 4, 4)] * 2, num_stages=2)
        else:
            model = nn.Sequential(nn.Linear(4, 100), nn.Linear(100, 4))
    random = np.random.default_rng(0)
    for param in model.parameters():
        param.set_value(random.normal(size=param.shape).astype("float32") / 4)
    return model


def weights(model):
    if hasattr(model, "get_all_parameters"):
        model.get_all_parameters()
    return np.concatenate([each.numpy().ravel() for each in model.parameters()])


def train(engine, model, optimizer, steps):
    for step in steps:
        batch = np.random.default_rng(step).normal(size=(8, 4)).astype("float32")
        if engine in ("tensor", "pipeline"):  # Their forward passes have no CPU kernels.
            sum((each.sin() * (step + 1)).sum() for each in model.parameters()).backward()
        else:
            model(paddle.to_tensor(batch)).square().mean().backward()
        optimizer.step()
        if engine == "V2":  # On a CPU, clearing would take the gradients out of their buffer.
            for param in model.parameters():
                param.grad.detach().scale_(0.0)
        else:
            optimizer.clear_grad()


def divided(engine, make):
    model = network(engine)
    if engine in ("stage 2", "stage 3"):
        level = "os_g" if engine == "stage 2" else "p_g_os"
        return group_sharded_parallel(model, make(model), level, segment_size=64)[:2]
    return model, fleet.distributed_optimizer(make(model))


def load_in_place(optimizer, saved):
    """V2's slices have no memory yet, so PaddleFormers' Trainer passes tensors of their names."""
    stand_ins = []
    for key in (key for key in saved if key.endswith("_moment1_0")):
        stand_ins.append(paddle.zeros_like(saved[key]))
        stand_ins[-1].name = key.removesuffix("_moment1_0")
    optimizer._create_accumulators(paddle.static.default_main_program().global_block(), stand_ins)
    for key, tensor in optimizer.state_dict().items():
        tensor.set_value(saved[key])


def outcome(engine, name, start, expected):
    """Return the gap from `expected` over the distance moved, or the refusal."""
    model, optimizer = divided(engine, OPTIMIZERS[name])
    try:
        train(engine, model, optimizer, range(2))
    except RuntimeError as refusal:
        assert np.array_equal(weights(model), start)
        return str(refusal)
    if name in ("drop-in", "Lion"):  # These go on in a new optimizer.
        reached, saved = weights(model), through_file(optimizer.state_dict())
        model, optimizer = divided(engine, OPTIMIZERS[name])
        if engine == "stage 3":  # Its weights can only be loaded before they are divided.
            train(engine, model, optimizer, range(2))
        else:
            ends = np.cumsum([each.size for each in model.parameters()])
            for param, value in zip(model.parameters(), np.split(reached, ends), strict=False):
                param.copy_(paddle.to_tensor(value.reshape(param.shape)), False)
        if engine == "V2" and name == "drop-in":
            load_in_place(optimizer, saved)
        else:
            optimizer.set_state_dict(saved)
    train(engine, model, optimizer, range(2, 4))
    return float(np.linalg.norm(weights(model) - expected) / np.linalg.norm(expected - start))


def alone(engine, name):
    model = network(engine)
    start = weights(model)
    train(engine, model, OPTIMIZERS[name](model), range(4))
    return start, weights(model)


def main(engine):
    sliced = engine in ("tensor", "pipeline")
    references = {} if sliced else {name: alone(engine, name) for name in OPTIMIZERS}
    degree = {"tensor": "mp", "pipeline": "pp", "V1": "sharding", "V2": "sharding"}.get(
        engine, "dp"
    )
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1} | {f"{degree}_degree": 2}
    strategy.hybrid_configs["sharding_configs"].split_param = engine == "V2"
    strategy.hybrid_configs["sharding_configs"].use_reduce_avg = False
    fleet.init(is_collective=True, strategy=strategy)
    if engine not in ("V1", "data"):
        allow_cpu()
    results = {}
    for name in OPTIMIZERS:
        if name == "grad_clip" and engine not in ("V1", "V2", "data"):
            continue
        if sliced:  # What is not refused must step this rank's tensors as if they were alone.
            try:
                references[name] = alone(engine, name)
            except RuntimeError:
                references[name] = weights(network(engine)), None
        results[name] = outcome(engine, name, *references[name])
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
