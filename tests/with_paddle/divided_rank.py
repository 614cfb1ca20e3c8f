"""One rank of a job under fleet's engines. `ENGINES OPTIMIZERS` runs it, and it prints JSON.

Each case trains, is saved halfway, and goes on from each kind of checkpoint too. All ranks see all
the data, so that averaging changes no gradient and only the optimizer can differ from one process.

Only sharding V1 runs on a CPU as it is. For the other kinds of sharding, `allow_cpu` answers their
questions about the device, and stands in for the collectives that gloo lacks.
"""

import dataclasses
import functools
import json
import logging
import sys
import warnings
import zlib

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.sharding import group_sharded_parallel
from paddle_runs import array, new_process, tensor, through_file, wave

import polyopt
import polyopt_paddle
import problems
from polyopt_paddle import Optimizer

HALFWAY, STEPS, CLIP = 3, 6, 0.05
# The first is too small to divide, and the square one straddles the ranks in V2's buffer.
TABLE, LINEARS = (10, 3), {"a": (3, 66), "b": (66, 128), "c": (128, 128), "d": (128, 1)}
SHAPES = {"table.w": TABLE}
for _name, _shape in LINEARS.items():
    SHAPES |= {f"{_name}.w": _shape, f"{_name}.b": _shape[1:]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByExtremes(polyopt.Rule):
    """Its reductions are no sums."""

    lr: float = 0.01

    def update(self, xp, param, grad, state, step):
        spread = xp.max(grad) - xp.min(grad) + xp.mean(xp.abs(grad)) + 1e-6
        return param - self.lr * grad / spread, state


def following(rule, **more):
    def make(model, **given):
        lr = wave(rule.lr)
        return Optimizer(model.parameters(), rule, learning_rate=lr, model=model, **more, **given)

    return make


def split(rule, other, **more):
    """Give the vectors a group with another rule."""

    def make(model, **given):
        matrices = [each for each in model.parameters() if each.ndim == 2]
        vectors = [each for each in model.parameters() if each.ndim == 1]
        groups = [{"params": matrices}, {"params": vectors, "rule": other, "learning_rate": 0.5}]
        return Optimizer(groups, rule, learning_rate=wave(rule.lr), model=model, **more, **given)

    return make


def lonely_prodigy(model, **given):
    """Under V1 one rank has no parameter for the rule whose sums it must join."""
    first, *others = model.parameters()
    groups = [{"params": [first], "rule": polyopt.Prodigy(d0=1e-3), "lr": 1.0}, {"params": others}]
    return Optimizer(groups, polyopt.Lion(), learning_rate=wave(), **given)


def drop_in(name, max_grad_norm=None, **more):
    def make(model):
        optimizer = getattr(polyopt_paddle, name)(wave(), parameters=model.parameters(), **more)
        optimizer.max_grad_norm = max_grad_norm
        return optimizer

    return make


def as_in_paddlenlp(cls):
    def make(model):
        decayed = {name for name in SHAPES if name.endswith(".w")}
        return cls(
            learning_rate=wave(),
            parameters=model.parameters(),
            weight_decay=3.0,
            apply_decay_param_fun=lambda name: name in decayed,
            grad_clip=nn.ClipGradByGlobalNorm(CLIP),
        )

    return make


def clipping_group(model, **given):
    group = {"params": model.parameters(), "grad_clip": nn.ClipGradByGlobalNorm(CLIP)}
    return Optimizer([group], polyopt.SGD(lr=1.0), learning_rate=wave(1.0), **given)


ADAMW, MUON = polyopt.AdamW(lr=0.01, eps=1e-4), polyopt.Muon(lr=0.02)
OPTIMIZERS = {
    "AdamW drop-in": drop_in("AdamW"),
    "clipped drop-in": drop_in("Momentum", CLIP),
    "Lamb drop-in": drop_in("Lamb"),
    "int8 drop-in": drop_in("AdamW", epsilon=1e-4, state_dtype="int8"),
    "half drop-in with masters": drop_in("Momentum", CLIP, master_weights=True),
    "half drop-in": drop_in("AdamW", epsilon=1e-4, rounding="stochastic"),
    "Muon class": as_in_paddlenlp(polyopt_paddle.MuonWithAdamW),
    "Adafactor class": as_in_paddlenlp(polyopt_paddle.Adafactor),
    "Lion": following(polyopt.Lion(lr=0.01)),
    "grad_clip": lambda model: following(
        polyopt.SGD(lr=1.0), grad_clip=nn.ClipGradByGlobalNorm(CLIP)
    )(model),
    "ClipGradByGlobalNorm": clipping_group,
    "max_grad_norm": following(polyopt.SGD(lr=1.0, momentum=0.9), max_grad_norm=CLIP),
    "Muon": split(MUON, ADAMW),
    "clipped Muon": split(MUON, ADAMW, max_grad_norm=CLIP),
    "int8 Muon": split(MUON, ADAMW, state_dtype="int8"),
    "SOAP": following(polyopt.SOAP(lr=0.01, precondition_frequency=2)),
    "Shampoo": following(polyopt.Shampoo(lr=0.1, eps=0.1)),
    "Adafactor": following(polyopt.Adafactor(lr=0.05)),
    "Lamb foreach": following(polyopt.Lamb(lr=0.02), engine="foreach"),
    "Prodigy": following(polyopt.Prodigy(d0=1e-3)),
    "Prodigy foreach": following(polyopt.Prodigy(d0=1e-3), engine="foreach"),
    "clipped Prodigy": following(polyopt.Prodigy(d0=1e-3), max_grad_norm=CLIP),
    "lonely Prodigy": lonely_prodigy,
    "schedule-free": following(polyopt.ScheduleFreeAdamW(lr=0.01)),
    "schedule-free bfloat16 state": following(
        polyopt.ScheduleFreeAdamW(lr=0.01), state_dtype="bfloat16"
    ),
    "int8": following(ADAMW, state_dtype="int8"),
    "int8 foreach": following(ADAMW, state_dtype="int8", engine="foreach"),
    "rows": following(problems.RowNormalized()),
    "extremes": following(ByExtremes()),
    "half": following(ADAMW, rounding="stochastic"),
    "half Lamb with masters": following(polyopt.Lamb(lr=0.02), master_weights=True),
    "half SOAP with masters": following(polyopt.SOAP(lr=0.01), master_weights=True),
}


def allow_cpu():
    def reduce_scatter(out, whole, op=dist.ReduceOp.SUM, group=None, sync_op=True):
        return dist.all_reduce(whole, group=group, sync_op=sync_op)  # `out` is a view of it.

    def gather(buffer, *arguments, **keywords):
        pieces, whole, group = [], buffer.param_storage, buffer._comm_group
        dist.all_gather(pieces, whole.detach().split(group.nranks)[group.rank].clone(), group)
        whole.copy_(paddle.concat(pieces), False)

    fleet.utils.tensor_fusion_helper.FusedCommBuffer.sync_params = gather
    fleet.utils.tensor_fusion_helper.get_current_device_type = lambda: "cpu"
    fleet.utils.tensor_fusion_helper.alignment["cpu"] = 256
    dist.reduce_scatter = reduce_scatter
    paddle.Tensor.cpu = lambda tensor: tensor.detach().clone()
    paddle.base.core.get_all_custom_device_type = lambda: ["cpu"]
    paddle.base.core.libpaddle._get_device_min_chunk_size = lambda device: 256
    paddle.get_device, paddle.set_device = lambda: "cpu:0", lambda device: None
    paddle.CustomPlace = type("Place", (), {"__new__": lambda *_: paddle.CPUPlace()})


@functools.cache
def group_of(*ranks):
    """Paddle's gloo now and then fails to connect a group, so each is made once, by all at once."""
    dist.barrier()
    return dist.collective.new_group(list(ranks))


def start_fleet(engine):
    dist.new_group = lambda ranks, **settings: group_of(*ranks)
    degrees = {"dp_degree": 1}
    for degree, kinds in {
        "mp": {"tensor"},
        "pp": {"pipeline"},
        "sharding": {"V1", "V2", "fusion"},
        "dp": {"data", "stage 2", "stage 3", "by hand"},
    }.items():
        degrees |= {f"{degree}_degree": 2} if kinds & engine else {}
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = degrees
    sharding = strategy.hybrid_configs["sharding_configs"]
    sharding.split_param, sharding.tensor_fusion = "V2" in engine, "fusion" in engine
    sharding.use_reduce_avg = False
    fleet.base.topology._HYBRID_PARALLEL_GROUP = None  # It would keep the last engine's.
    fleet.init(is_collective=True, strategy=strategy)
    paddle.Tensor.cuda = lambda tensor: tensor  # The flex loader sends from a GPU alone.
    dist.ParallelEnv._device_id = 0
    if engine & {"V2", "fusion", "stage 2", "stage 3"}:
        allow_cpu()


class Linear(nn.Linear):
    """A CPU has no kernels for half precision, so this and the next compute in float32."""

    def forward(self, x):
        return x @ self.weight.astype("float32") + self.bias.astype("float32")


class Embedding(nn.Embedding):
    def forward(self, rows):
        return nn.functional.embedding(rows, self.weight.astype("float32"))


def network(engine):
    layers, sliced = fleet.meta_parallel, "tensor" in engine

    def named(name):
        return paddle.ParamAttr(name)

    def table():
        kind = layers.VocabParallelEmbedding if sliced else Embedding
        return kind(*TABLE, weight_attr=named("table.w"))

    def linear(name):
        kinds = {"a": layers.ColumnParallelLinear, "b": layers.RowParallelLinear}
        if sliced and name != "d":
            kind = kinds.get(name, layers.ColumnParallelLinear)
            layer = kind(*LINEARS[name], named(f"{name}.w"), has_bias=True)
            layer.bias.name = f"{name}.b"
            return layer
        return Linear(*LINEARS[name], named(f"{name}.w"), named(f"{name}.b"))

    class Built(nn.Layer):
        def __new__(cls, make, *arguments):
            return make(*arguments)

    if "pipeline" in engine:
        tied = layers.SharedLayerDesc("table", Built, None, "weight", table)
        middle = [layers.LayerDesc(Built, linear, name) for name in LINEARS]
        topology = fleet.get_hybrid_communicate_group().topology()
        return layers.PipelineLayer([tied, *middle, tied], topology=topology)
    built = [table(), *map(linear, LINEARS)]
    if "by hand" in engine:
        built = built[:3] if dist.get_rank() == 0 else built[3:]
    return nn.Sequential(*built)


def own_part(param, whole):
    """Cut from an array of a parameter's whole shape what this rank has of it."""
    if not param.is_distributed:
        return whole
    rank = fleet.get_hybrid_communicate_group().get_model_parallel_rank()
    return np.split(whole, 2, vars(param).get("split_axis", vars(param).get("axis")))[rank]


def noise(name, step):
    random = np.random.default_rng([zlib.crc32(name.encode()), step + 1])
    return random.normal(size=SHAPES[name]).astype("float32")


class Run:
    """A model and its optimizer. Without an engine they are those of one process."""

    def __init__(self, engine, name, weights=None, forward=True, **more):
        self.engine, self.forward = engine, forward
        self.measures, self.update_norm = False, None
        with new_process():
            self.model = self.layers = network(engine)
        self.params = self.model.parameters()
        for param in self.params:
            first = own_part(param, noise(param.name, -1) / 8)
            param.set_value(weights[param.name] if weights else first)
        if name.startswith("half"):
            self.model.to(dtype="bfloat16")
        self.start = self.weights()
        more |= {"process_group": group_of(0, 1)} if "by hand" in engine else {}
        self.optimizer = self.inner = OPTIMIZERS[name](self.model, **more)
        if engine & {"stage 2", "stage 3"}:
            level = "os_g" if "stage 2" in engine else "p_g_os"
            self.model, self.optimizer, _ = group_sharded_parallel(
                self.model, self.inner, level, group=group_of(0, 1), segment_size=16
            )
        elif engine - {"by hand"}:
            self.optimizer = fleet.distributed_optimizer(self.inner)

    def backward(self, step):
        if self.forward:
            rows = np.random.default_rng(step).integers(TABLE[0], size=8)
            self.model(paddle.to_tensor(rows)).sin().mean().backward()
            return
        terms = (
            x.astype("float32").sin() * tensor(own_part(x, noise(x.name, step)))
            for x in self.params
        )
        sum(each.sum() for each in terms).backward()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.inner.track_update_norm = self.measures and step == STEPS - 2
            self.optimizer.step()
            self.update_norm = self.inner.update_norm or self.update_norm
            self.inner._learning_rate.step()
            if self.engine & {"V2", "fusion"}:
                # On a CPU, clearing would take the gradients out of their buffer.
                for param in self.params:
                    param.grad.detach().copy_(paddle.zeros_like(param.grad), False)
            else:
                self.optimizer.clear_grad()

    def finish(self):
        self.train(range(HALFWAY, STEPS))
        self.inner.eval()
        return self.weights()

    def weights(self):
        found = {}
        for param in self.params:
            value = param
            if getattr(param, "fw_storage", None) is not None:
                dist.all_gather(pieces := [], param.fw_storage.detach())
                value = paddle.concat(pieces)[: int(np.prod(param.shape))].reshape(param.shape)
            found[param.name] = array(value).astype("float32")
        return found

    def flex(self):
        """Stage 2's wrapper knows only the native keys."""
        weights = {x.local_tensor.name: x for x in self.layers.sharded_state_dict().values()}
        saver = self.inner if "stage 2" in self.engine else self.optimizer
        return saver.sharded_state_dict(weights)

    def create_state(self):
        """PaddleFormers' Trainer does this before it loads in place."""
        own = [x for group in self.inner.groups for x in group.parameters]
        if "stage 2" in self.engine:
            own = [x for x in own if self.optimizer.param2rank[x.name] == dist.get_rank()]
        elif "V2" in self.engine:  # Its slices have no memory, so tensors of their names stand in.
            buffers, own = self.optimizer._comm_buffer_list, []
            for view in (x for each in buffers for x in each._sharding_param_grad_view.values()):
                if view.has_effective_slice_param:
                    own.append(paddle.zeros([view._param_end - view._param_begin]))
                    own[-1].name = view._param.name
        self.inner._create_accumulators(paddle.static.default_main_program().global_block(), own)


def values_of(sharded):
    return {key: array(each.local_tensor) for key, each in sharded.items()}


def alone(name, forward):
    run = Run(set(), name, forward=forward)
    run.train(range(HALFWAY))
    state = values_of(run.flex())
    run.measures = True
    return run.finish(), state, run.update_norm


def state_gap(sharded, expected):
    """Compare each piece of state with the place in one process's at which it claims to lie."""
    gaps = []
    for key, each in sharded.items():
        assert tuple(each.global_shape) == expected[key].shape, key
        ends = zip(each.global_offset, each.local_shape, strict=True)
        wanted = expected[key][tuple(slice(start, start + size) for start, size in ends)]
        wanted = wanted.ravel()[each.flattened_range] if each.is_flattened else wanted
        found = array(each.local_tensor).astype("float64").reshape(wanted.shape)
        scale = np.linalg.norm(expected[key].astype("float64"))
        gaps.append(np.linalg.norm(found - wanted.astype("float64")) / (scale or 1.0))
    return float(np.max(gaps, initial=0.0))


def are_equal(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


def outcome(engine, name, forward, expected, expected_state, update_norm):
    """Return the gaps from one process and whether resuming is exact, or else the refusal."""
    run = Run(engine, name, forward=forward)
    try:
        run.train(range(HALFWAY))
    except RuntimeError as refusal:
        if "Nothing was updated" not in str(refusal):
            raise
        assert are_equal(run.weights(), run.start)
        return str(refusal)
    if run.forward:  # Under stage 3 this replaces the slices.
        with paddle.no_grad():
            run.model(paddle.to_tensor([0]))
    halfway, saved = run.weights(), through_file(run.optimizer.state_dict())
    # A drop-in has the native class's state for the fusion's buffers, which no saver can place.
    has_flex = not ("fusion" in engine and name in ("AdamW drop-in", "clipped drop-in"))
    result, folder = {}, f"{sorted(engine)} {name}"
    if has_flex:
        result["state"] = state_gap(run.flex(), expected_state)
        dist.save_state_dict(run.flex(), folder)
    run.measures = True  # The resumed runs do not measure, and must give the same bits.
    found = run.finish()
    result["update norm"] = abs(run.update_norm / update_norm - 1)
    gaps = [(found[x.name] - own_part(x, expected[x.name])).ravel() for x in run.params]
    moved = [(found[x.name] - run.start[x.name]).ravel() for x in run.params]
    result["weights"] = float(
        np.linalg.norm(np.concatenate(gaps)) / np.linalg.norm(np.concatenate(moved))
    )
    result["tied"] = zlib.crc32(found["table.w"].tobytes()) if "pipeline" in engine else None

    run = Run(engine, name, halfway, forward)
    schedule = dict(saved["LR_Scheduler"])
    (run.optimizer if has_flex else run.inner).set_state_dict(saved)
    result["resumes"] = are_equal(run.finish(), found)
    if has_flex:
        run = Run(engine, name, halfway, forward)
        if "drop-in" in name:
            run.create_state()
        dist.barrier()
        dist.load_state_dict(run.flex(), folder)
        run.inner._learning_rate.set_state_dict(schedule)
        result["resumes from flex"] = are_equal(run.finish(), found)
    return result


def has_forward(engine):
    """The forward passes of the others have no CPU kernels."""
    return not engine & {"tensor", "pipeline", "by hand"}


def main(cases):
    """`cases` has the names of the optimizers for each engine, such as "tensor+V1"."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("error", polyopt.MigrationWarning)
    engines = {label: set(label.split("+")) for label in cases}
    wanted = {(name, has_forward(engines[label])) for label in cases for name in cases[label]}
    references, results = {each: alone(*each) for each in sorted(wanted)}, {}
    for label, engine in engines.items():
        start_fleet(engine)
        forward = has_forward(engine)
        results[label] = {
            name: outcome(engine, name, forward, *references[name, forward])
            for name in cases[label]
        }
    print(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
