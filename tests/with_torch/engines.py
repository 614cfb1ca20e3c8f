"""One small model, trained, saved and loaded by one process and under each sharding engine."""

import contextlib
import functools
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from engine_optimizers import ADAMW
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch_runs import through_a_file

import polyopt_torch

HALFWAY, STEPS, BATCH = 3, 6, 8


def network(seed=0):
    """It has odd rows, whole blocks, a square matrix, and a last layer too small to divide."""
    torch.manual_seed(seed)
    first = nn.Sequential(nn.Conv1d(3, 7, 3), nn.Flatten(), nn.Linear(70, 65), nn.Tanh())
    second = nn.Sequential(nn.Linear(65, 128), nn.Tanh(), nn.Linear(128, 128), nn.Linear(128, 1))
    return nn.Sequential(first, second)


def grouped(model, shapes=None):
    """`shapes` are those of the parameters before an engine flattened them."""
    params = list(model.parameters())
    ranks = [len(each) for each in shapes or [each.shape for each in params]]
    return [
        {"params": [x for x, rank in zip(params, ranks, strict=True) if (rank > 1) == matrices]}
        for matrices in (True, False)
    ]


def batch(step, dtype=torch.float32):
    x = torch.randn(BATCH, 3, 12, generator=torch.Generator().manual_seed(step)).to(dtype)
    return x, x[:, :1, 0]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Alone:
    """One process. The engines below change what they must."""

    dtype, masters = torch.float32, False

    def __init__(self, make, folder, seed=0):
        self.model, self.folder = network(seed).to(self.dtype), folder
        self.shapes = [each.shape for each in self.model.parameters()]
        self.start(make)
        self.first_lrs = [group["lr"] for group in self.optimizer.param_groups]

    def start(self, make):
        self.optimizer = make(self.groups())

    def groups(self):
        return grouped(self.model, self.shapes)

    def trains(self, step):
        """Return whether the first half of the model gets gradients."""
        return True

    def train(self, steps):
        for step in steps:
            for group, lr in zip(self.optimizer.param_groups, self.first_lrs, strict=True):
                group["lr"] = lr * (1 - step / 10)
            if not self.trains(step) or not self.trains(step - 1):
                self.model[0].requires_grad_(self.trains(step))
            self.step(*batch(step, self.dtype))

    def step(self, x, y):
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(x), y).backward()
        self.optimizer.step()

    def eval(self):
        self.optimizer.eval()

    def weights(self):
        return list(map(whole, self.model.parameters()))

    def state(self):
        """Return each parameter's state arrays, as far as the engine can show them whole."""
        entries = (self.optimizer.state.get(each, {}) for each in self.model.parameters())
        return [{key: whole(x) for key, x in each.items() if x.ndim} for each in entries]

    def save(self):
        self.saved = through_a_file([self.model.state_dict(), self.optimizer.state_dict()])

    def load(self, other):
        self.model.load_state_dict(other.saved[0])
        self.optimizer.load_state_dict(other.saved[1])

    def reference(self, make):
        """Return the run of one process."""
        alike = {name: getattr(type(self), name) for name in ("dtype", "groups", "trains")}
        return type("Reference", (Masters if self.masters else Alone,), alike)(make, self.folder)


class Masters(Alone):
    """One process that steps float32 copies, as DeepSpeed does."""

    def start(self, make):
        self.copy = network().to(self.dtype).float()
        self.optimizer = make(grouped(self.copy))

    def step(self, x, y):
        self.model.zero_grad()
        nn.functional.mse_loss(self.model(x), y).backward()
        for master, param in zip(self.copy.parameters(), self.model.parameters(), strict=True):
            master.grad = param.grad.float()
        self.optimizer.step()
        self.model.load_state_dict(self.copy.state_dict())

    def eval(self):
        self.optimizer.eval()
        self.model.load_state_dict(self.copy.state_dict())

    def state(self):
        entries = (self.optimizer.state[each] for each in self.copy.parameters())
        return [{key: x for key, x in each.items() if x.ndim} for each in entries]


class Fsdp2(Alone):
    def shard(self):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (self.model[0], self.model):
            fsdp.fully_shard(module, mesh=mesh)

    def start(self, make):
        self.shard()
        super().start(make)

    def _state_dicts(self):
        weights, state = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optimizer": state}

    def save(self):
        dcp.save(self._state_dicts(), checkpoint_id=self.folder)

    def load(self, other):
        found = self._state_dicts()
        dcp.load(found, checkpoint_id=self.folder)
        arguments = {"model_state_dict": found["model"], "optim_state_dict": found["optimizer"]}
        set_state_dict(self.model, self.optimizer, **arguments)


class Fsdp2InBfloat16(Fsdp2):
    dtype = torch.bfloat16


class Fsdp2Offloaded(Fsdp2):
    def shard(self):
        mesh, policy = init_device_mesh("cpu", (2,)), fsdp.CPUOffloadPolicy(pin_memory=False)
        fsdp.fully_shard(self.model, mesh=mesh, offload_policy=policy)


class Hsdp(Fsdp2):
    def shard(self):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        fsdp.fully_shard(self.model, mesh=mesh)


class Columns(Fsdp2):
    """Slices as tensor parallelism makes them, with the very gradients of one process."""

    mesh_shape = (2,)

    def placements(self, param):
        return [Shard(1) if param.ndim > 1 else Replicate()]

    def shard(self):
        self.plain, self.mesh = network().to(self.dtype), init_device_mesh("cpu", self.mesh_shape)
        for module in self.model.modules():
            for name, param in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(self._placed(param.detach())))

    def _placed(self, tensor):
        return distribute_tensor(tensor, self.mesh, self.placements(tensor))

    def step(self, x, y):
        self.plain.zero_grad()
        self.plain.load_state_dict(dict(zip(self.plain.state_dict(), self.weights(), strict=True)))
        nn.functional.mse_loss(self.plain(x), y).backward()
        for param, plain in zip(self.model.parameters(), self.plain.parameters(), strict=True):
            param.grad = self._placed(plain.grad)
        self.optimizer.step()


class ColumnsInBfloat16(Columns):
    dtype = torch.bfloat16


class RowsAndColumns(Columns):
    mesh_shape = (2, 2)

    def placements(self, param):
        return [Shard(0), Shard(1) if param.ndim > 1 else Shard(0)]


class Fsdp2OverTensorParallel(Fsdp2):
    """In float64, since the layers' own sums are divided too."""

    dtype = torch.float64

    def shard(self):
        from torch.distributed.tensor import parallel

        shape = (dist.get_world_size() // 2, 2)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(self.model[1], mesh["tensor"], plan)
        if shape[0] > 1:
            fsdp.fully_shard(self.model, mesh=mesh["data"])


class Fsdp1(Alone):
    strategy = fsdp.ShardingStrategy.FULL_SHARD

    def start(self, make):
        wrap = {"device_id": torch.device("cpu"), "use_orig_params": True}
        wrap["sharding_strategy"] = self.strategy
        self.model[0] = fsdp.FullyShardedDataParallel(self.model[0], **wrap)
        self.model = fsdp.FullyShardedDataParallel(self.model, **wrap)
        self.optimizer = make(self.groups())

    def weights(self):
        with fsdp.FullyShardedDataParallel.summon_full_params(self.model):
            return super().weights()

    def _gathered(self):
        # Offloading from the CPU copies nothing, and FSDP1 would give all keys one buffer.
        config = fsdp.FullOptimStateDictConfig(offload_to_cpu=False)
        fsdp.FullyShardedDataParallel.set_state_dict_type(
            self.model, fsdp.StateDictType.FULL_STATE_DICT, optim_state_dict_config=config
        )
        try:
            return fsdp.FullyShardedDataParallel.optim_state_dict(self.model, self.optimizer)
        except RuntimeError as refusal:
            if "each rank's own" not in str(refusal):
                raise
        return None

    def state(self):
        saved = self._gathered() or {"state": {}}
        entries = (saved["state"].get(name, {}) for name, _ in network().named_parameters())
        return [{key: x for key, x in each.items() if x.ndim and x.any()} for each in entries]

    def save(self):
        state = self._gathered()
        self.is_own = state is None
        self.saved = through_a_file([self.model.state_dict(), state or self.optimizer.state_dict()])

    def load(self, other):
        weights, state = other.saved
        if not other.is_own:
            flatten = fsdp.FullyShardedDataParallel.optim_state_dict_to_load
            state = flatten(self.model, self.optimizer, state)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)


class Fsdp1Unsharded(Fsdp1):
    strategy = fsdp.ShardingStrategy.NO_SHARD


class Fsdp1Thawed(Fsdp1):
    def trains(self, step):
        return step > 0


class Fsdp1Flat(Fsdp1):
    """Without `use_orig_params` there is one group, and it has one flat parameter."""

    def start(self, make):
        self.model = fsdp.FullyShardedDataParallel(self.model, device_id=torch.device("cpu"))
        self.optimizer = make(self.groups())

    def groups(self):
        return [{"params": list(self.model.parameters())}]


class Redundancy(Alone):
    def start(self, make):
        if isinstance(make, functools.partial):
            self.optimizer = ZeroRedundancyOptimizer(self.groups(), make.func, **make.keywords)
            return
        given = make(self.groups())
        groups = [{"params": x["params"], "rule": x["rule"]} for x in given.param_groups]
        arguments = {"rule": groups[0]["rule"], "max_grad_norm": given.max_grad_norm}
        groups = [group | {"lr": group["rule"].lr} for group in groups]
        self.optimizer = ZeroRedundancyOptimizer(groups, polyopt_torch.Optimizer, **arguments)

    def state(self):
        return [{} for _ in self.shapes]

    def save(self):
        for rank in range(2):
            self.optimizer.consolidate_state_dict(rank)
            if rank == dist.get_rank():
                super().save()


class Pipeline(Alone):
    """Each rank's optimizer has its own stage, in one microbatch for each."""

    def start(self, make):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        self.own = self.model[dist.get_rank()]
        self.optimizer = make(grouped(self.own))
        stage = PipelineStage(self.own, dist.get_rank(), 2, torch.device("cpu"))

        def loss(found, expected):  # Since torch 2.7, the microbatches are averaged.
            return nn.functional.mse_loss(found, expected) / (2 if torch.__version__ < "2.7" else 1)

        self.schedule = ScheduleGPipe(stage, 2, loss_fn=loss)

    def step(self, x, y):
        self.optimizer.zero_grad()
        x, y = torch.cat([x, x]), torch.cat([y, y])
        self.schedule.step(target=y) if dist.get_rank() else self.schedule.step(x)
        self.optimizer.step()

    def weights(self):
        for rank, stage in enumerate(self.model):
            for param in stage.parameters():
                dist.broadcast(param.data, rank)
        return super().weights()


class ByHand(Pipeline):
    """Nothing shows how it is divided. The first rank sits one step out."""

    def start(self, make):
        self.optimizer = make(grouped(self.model[dist.get_rank()]))
        self.optimizer.process_group = dist.group.WORLD

    def step(self, x, y):
        self.weights()
        self.model.zero_grad()
        Alone.step(self, x, y)

    def trains(self, step):
        return step != 1


def import_deepspeed():
    import deepspeed

    # It would compile an extension, and wait for ever on the lock of an interrupted build.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    return deepspeed


class Zero(Alone):
    settings = None

    def start(self, make):
        self.library = import_deepspeed()
        config = {
            "train_micro_batch_size_per_gpu": BATCH,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "gradient_clipping": 0.0,
            "bf16": {"enabled": self.dtype == torch.bfloat16},
        }
        self.optimizer = make(self.groups())
        self.engine, *_ = self.library.initialize(
            model=self.model, optimizer=self.optimizer, config=config | self.settings
        )

    def step(self, x, y):
        self.engine.backward(nn.functional.mse_loss(self.engine(x), y))
        self.engine.step()

    def weights(self):
        params = list(self.model.parameters())
        is_empty = self.engine.zero_optimization_stage() == 3
        with self.library.zero.GatheredParameters(params) if is_empty else contextlib.nullcontext():
            return super().weights()

    def state(self):
        keys = [
            {k for k, x in each.items() if torch.is_tensor(x) and x.ndim}
            for each in self.optimizer.state.values()
        ]
        read, keys = (
            self.library.utils.safe_get_full_optimizer_state,
            sorted(set.intersection(*keys)),
        )
        pairs = zip(self.model.parameters(), self.shapes, strict=True)
        # Whatever the optimizer, stages 1 and 2 may show only the first group's.
        return [{key: read(x, key) for key in keys if len(shape) > 1} for x, shape in pairs]

    def save(self):
        self.engine.save_checkpoint(self.folder)

    def load(self, other):
        self.engine.load_checkpoint(self.folder)


class EvaluatedFirst(Zero):
    settings = {"zero_optimization": {"stage": 2}}  # noqa: RUF012

    def start(self, make):
        super().start(make)
        self.optimizer.eval()
        self.optimizer.train()


class UnderAccelerate(Zero):
    """The model is built empty, as a large one is under stage 3, and `muon_groups` divides it."""

    def groups(self):
        return polyopt_torch.muon_groups(self.model, adamw=ADAMW)

    def start(self, make):
        import accelerate

        self.library = import_deepspeed()
        config = {
            "train_micro_batch_size_per_gpu": BATCH,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 0.0,
            "zero_optimization": {"stage": 3},
        }
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
        self.accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
        self.library.zero.Init(self.model, config_dict_or_path=config, dtype=torch.float32)
        assert not any(each.numel() for each in self.model.parameters())
        self.optimizer = make(self.groups())
        self.engine, self.wrapped = self.accelerator.prepare(self.model, self.optimizer)

    def step(self, x, y):
        self.accelerator.backward(nn.functional.mse_loss(self.engine(x), y))
        self.wrapped.step()

    def save(self):
        self.accelerator.save_state(self.folder)

    def load(self, other):
        self.accelerator.load_state(self.folder)


class UnderTheTrainer(Zero):
    """Hugging Face's Trainer runs the loop, so it takes all steps when it is asked for the last."""

    resumes = False

    def start(self, make):
        self.library, self.optimizer = import_deepspeed(), make(self.groups())

    def train(self, steps):
        if STEPS - 1 not in steps:
            return
        import accelerate
        import transformers

        optimizer = self.optimizer
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)

        class Trainer(transformers.Trainer):  # Under DeepSpeed it drops its `optimizers=`.
            def create_optimizer(self, *_):
                self.optimizer = optimizer
                return optimizer

            def create_scheduler(self, *_, **__):
                self.lr_scheduler = schedule
                return schedule

            def compute_loss(self, model, inputs, **_):
                x, y = batch(self.state.global_step)
                return nn.functional.mse_loss(model(x), y)

        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        config = {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_clipping": "auto",
            "zero_optimization": {"stage": 2},
        }
        arguments = transformers.TrainingArguments(
            str(self.folder),
            deepspeed=config,
            max_steps=STEPS,
            save_steps=HALFWAY,
            max_grad_norm=0.0,
            remove_unused_columns=False,
            disable_tqdm=True,
        )
        trainer = Trainer(self.model, arguments, train_dataset=[{"x": 0.0}] * 200)
        trainer.train(self.resumes and str(self.folder / f"checkpoint-{HALFWAY}"))
        self.engine = trainer.deepspeed

    def save(self):
        pass

    def load(self, other):
        self.resumes = True


def zero(stage, dtype=torch.float32, others=None, **settings):
    settings = {"zero_optimization": {"stage": stage} | settings} | (others or {})
    masters = dtype != torch.float32
    return type("Zero", (Zero,), {"settings": settings, "dtype": dtype, "masters": masters})


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ENGINES = {
    "ZeRO 1": zero(1),
    "ZeRO 2": zero(2),
    "ZeRO 3": zero(3, sub_group_size=6000, stage3_param_persistence_threshold=200),
    "ZeRO 1 in bfloat16": zero(1, torch.bfloat16, {"data_types": {"grad_accum_dtype": "fp32"}}),
    "ZeRO 2 offloaded": zero(
        2, torch.bfloat16, round_robin_gradients=True, parameter_alignment=True, **OFFLOAD
    ),
    "ZeRO 3 offloaded": zero(3, torch.bfloat16, **OFFLOAD),
    "ZeRO 2 evaluated first": EvaluatedFirst,
    "Accelerate": UnderAccelerate,
    "Trainer": UnderTheTrainer,
    "FSDP1": Fsdp1,
    "unsharded FSDP1": Fsdp1Unsharded,
    "FSDP1 thawed": Fsdp1Thawed,
    "FSDP1 flat": Fsdp1Flat,
    "FSDP2": Fsdp2,
    "FSDP2 in bfloat16": Fsdp2InBfloat16,
    "FSDP2 offloaded": Fsdp2Offloaded,
    "HSDP": Hsdp,
    "columns": Columns,
    "columns in bfloat16": ColumnsInBfloat16,
    "rows and columns": RowsAndColumns,
    "tensor parallel": Fsdp2OverTensorParallel,
    "ZeroRedundancyOptimizer": Redundancy,
    "pipelining": Pipeline,
    "by hand": ByHand,
}
