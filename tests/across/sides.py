"""One network and one training loop in each framework. Arrays go in and out in torch's layout."""

import functools
import itertools
import pkgutil
import warnings

import numpy as np

import polyopt
from polyopt.frameworks.catalogue import CLASSES
from polyopt.rules import BUILT_IN
from problems import RowNormalized, drift, gradients, rate_factor, weights

FRAMEWORKS = ("torch", "paddle", "mindspore")
SHAPES = {
    "table.weight": (8, 8),
    "conv.weight": (8, 8, 3),
    "conv.bias": (8,),
    "batch.weight": (8,),
    "batch.bias": (8,),
    "norm.weight": (8,),
    "norm.bias": (8,),
    "square.weight": (8, 8),
    "square.bias": (8,),
    "head.weight": (5, 8),
    "head.bias": (5,),
}
STATISTICS = {"batch.running_mean": (8,), "batch.running_var": (8,)}
START = dict(zip(SHAPES, weights(SHAPES.values()), strict=True)) | {
    name: 0.5 + abs(value) for name, value in zip(STATISTICS, weights([(8,)] * 2), strict=True)
}
GRADIENTS = [dict(zip(SHAPES, each, strict=True)) for each in gradients(40, SHAPES.values())]
MATRICES = [name for name, shape in SHAPES.items() if len(shape) == 2]
DIRECTIONS = list(itertools.permutations(FRAMEWORKS, 2))
TOKENS = np.arange(24).reshape(4, 6) * 5 % 8


def on_matrices(rule):
    return dict.fromkeys(MATRICES, rule) | {...: polyopt.AdamW(lr=0.02, weight_decay=0)}


ORIENTED = [
    polyopt.Adafactor(beta1=0.9),
    polyopt.Muon(lr=0.02),
    polyopt.NorMuon(lr=0.02),
    RowNormalized(),
]
SETUPS = {cls.name: {...: cls()} for cls in BUILT_IN}
SETUPS |= {"SGD": {...: polyopt.SGD(momentum=0.9)}, "SAG": {...: polyopt.SAG(batches=3)}}
SETUPS |= {"Prodigy": {...: polyopt.Prodigy(d0=1e-2)}}
# No basis is renewed and no root is of a small eigenvalue, so that libraries stay together.
_PRECONDITIONED = [polyopt.SOAP(precondition_frequency=99), polyopt.Shampoo(lr=0.1, eps=1.0)]
SETUPS |= {rule.name: on_matrices(rule) for rule in (*ORIENTED, *_PRECONDITIONED)}
SETUPS |= {"split NorMuon": on_matrices(polyopt.NorMuon(lr=0.02, input_split=4))}
# Their products are each framework's own.
MULTIPLYING = ("Muon", "NorMuon", "split NorMuon", "SOAP", "Shampoo")


class Side:
    """`spelling` and `to_native` restate, apart from the product, how a framework stores things."""

    spelling = ()

    def tensor(self, model, name):
        for old, new in self.spelling:
            name = name.replace(old, new)
        return functools.reduce(getattr, name.split("."), model)

    def to_native(self, name, array):
        return array

    def from_native(self, name, array):
        return self.to_native(name, array)

    def follow(self, rule, start, grads, threads):
        """Step bare tensors, and return them."""
        params = [self.parameter(each, f"p{at}") for at, each in enumerate(start)]
        optimizer = self.optimizer(params, rule, engine="fused", threads=threads)
        for at, given in enumerate(grads):
            optimizer.set(lr=rule.lr * rate_factor(at))
            self.step(optimizer, params, given)
        return [self.read(param) for param in params]

    def build(self, model, rules, native):
        params = {name: self.tensor(model, name) for name in SHAPES}
        if native:
            name, arguments, *chosen = native
            return self.native([params[key] for key in (chosen or params)], name, arguments)
        groups = {}
        for name, param in params.items():
            groups.setdefault(rules.get(name, rules[...]), []).append(param)
        groups = [{"params": members, "rule": rule} for rule, members in groups.items()]
        return self.optimizer(groups, rules[...], model=model)

    def train(
        self,
        steps,
        *,
        source=None,
        target=None,
        rules=None,
        native=None,
        code=None,
        files=None,
        save_at=None,
    ):
        """Take recorded steps with polyopt's `rules`, a `native` class, or what `code` builds.

        `source` and `target` are checkpoints. `files` is a folder for the framework's own files,
        saved at the end or before the step `save_at`.
        """
        model, scope = self.model(), {}
        if files:
            files.mkdir()
        optimizer = self.build(model, rules, native) if rules or native else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Only torch counts a BatchNorm's batches")
            if code:
                exec(code, scope := {"model": model, "RowNormalized": RowNormalized})
                optimizer = scope["optimizer"]
            elif source is None:
                for name, value in START.items():
                    self.write(self.tensor(model, name), self.to_native(name, value))
            else:
                checkpoint = (
                    source if isinstance(source, polyopt.Checkpoint) else polyopt.load(source)
                )
                if optimizer is None:
                    optimizer = self.adapter.resume(checkpoint, model, rules=[RowNormalized])
                else:
                    self.adapter.restore(checkpoint, model, optimizer)
        for step in steps:
            if step == save_at:
                self.save(files, model, optimizer)
            given = [self.to_native(name, grad) for name, grad in GRADIENTS[step].items()]
            self.step(optimizer, [self.tensor(model, name) for name in SHAPES], given)
            if hasattr(scope.get("scheduler"), "step"):
                scope["scheduler"].step()
        if target:
            self.adapter.export(model, optimizer).save(target)
        if files and save_at is None:
            self.save(files, model, optimizer)
        found = {
            name: self.from_native(name, self.read(self.tensor(model, name))) for name in START
        }
        return found, self.read(self.forward(model))


class Torch(Side):
    def __init__(self):
        import torch

        import polyopt_torch

        self.torch, self.adapter = torch, polyopt_torch

    def model(self):
        nn = self.torch.nn
        layers = {"table": nn.Embedding(8, 8), "conv": nn.Conv1d(8, 8, 3)}
        layers |= {"batch": nn.BatchNorm1d(8), "norm": nn.LayerNorm(8)}
        return nn.ModuleDict(layers | {"square": nn.Linear(8, 8), "head": nn.Linear(8, 5)}).eval()

    def forward(self, model):
        x = model.conv(model.table(self.torch.tensor(TOKENS)).transpose(1, 2)).mean(2)
        return model.head(model.square(model.norm(model.batch(x))))

    def parameter(self, array, name):
        return self.torch.nn.Parameter(self.torch.tensor(array))

    def optimizer(self, params, rule, model=None, **options):
        return self.adapter.Optimizer(params, rule, **options)

    def native(self, params, name, arguments):
        family = self.adapter.transformers if "." in name else self.torch.optim
        return getattr(family, name.rpartition(".")[2])(params, **arguments)

    def step(self, optimizer, params, grads):
        for param, grad in zip(params, grads, strict=True):
            param.grad = self.torch.tensor(grad)
        optimizer.step()

    def read(self, tensor):
        return tensor.detach().numpy().copy()

    def write(self, tensor, array):
        tensor.data.copy_(self.torch.tensor(array))

    def save(self, folder, model, optimizer):
        self.torch.save(model.state_dict(), folder / "model.pt")
        if optimizer:
            self.torch.save(optimizer.state_dict(), folder / "optimizer.pt")


class Paddle(Side):
    spelling = (("running_mean", "_mean"), ("running_var", "_variance"))

    def __init__(self):
        import paddle

        import polyopt_paddle

        self.paddle, self.adapter = paddle, polyopt_paddle

    def to_native(self, name, array):
        return array.T.copy() if name in ("square.weight", "head.weight") else array

    def model(self):
        nn = self.paddle.nn
        self.paddle.utils.unique_name.switch()  # as in a new process
        layers = {"table": nn.Embedding(8, 8), "conv": nn.Conv1D(8, 8, 3)}
        layers |= {"batch": nn.BatchNorm1D(8), "norm": nn.LayerNorm(8)}
        model = nn.LayerDict(layers | {"square": nn.Linear(8, 8), "head": nn.Linear(8, 5)})
        model.eval()
        return model

    def forward(self, model):
        x = model.conv(model.table(self.paddle.to_tensor(TOKENS)).transpose([0, 2, 1])).mean(2)
        return model.head(model.square(model.norm(model.batch(x))))

    def parameter(self, array, name):
        param = self.paddle.create_parameter(list(array.shape), array.dtype.name)
        param.set_value(array)
        return param

    def optimizer(self, params, rule, **options):
        groups = params if "model" in options else [{"params": params, "transposed": False}]
        return self.adapter.Optimizer(groups, rule, **options)

    def native(self, params, name, arguments):
        return getattr(self.paddle.optimizer, name)(parameters=params, **arguments)

    def step(self, optimizer, params, grads):
        optimizer.clear_grad(set_to_zero=False)
        for param, grad in zip(params, grads, strict=True):
            param.backward(self.paddle.to_tensor(grad))
        optimizer.step()

    def read(self, tensor):
        return tensor.numpy().copy()

    def write(self, tensor, array):
        tensor.set_value(array)

    def save(self, folder, model, optimizer):
        self.paddle.save(model.state_dict(), str(folder / "model.pdparams"))
        if optimizer:
            self.paddle.save(optimizer.state_dict(), str(folder / "optimizer.pdopt"))


class MindSpore(Side):
    spelling = (
        ("table.weight", "table.embedding_table"),
        ("running_mean", "moving_mean"),
        ("running_var", "moving_variance"),
        *((f"{layer}.weight", f"{layer}.gamma") for layer in ("batch", "norm")),
        *((f"{layer}.bias", f"{layer}.beta") for layer in ("batch", "norm")),
    )

    def __init__(self):
        import mindspore

        import polyopt_mindspore

        self.mindspore, self.adapter = mindspore, polyopt_mindspore
        polyopt_mindspore.backend.device()  # It absorbs the first operation's error.

    def to_native(self, name, array):
        return array[:, :, None] if name == "conv.weight" else array

    def from_native(self, name, array):
        return array[:, :, 0] if name == "conv.weight" else array

    def model(self):
        nn = self.mindspore.nn
        model = nn.Cell()
        model.table = nn.Embedding(8, 8)
        model.conv = nn.Conv1d(8, 8, 3, pad_mode="valid", has_bias=True)
        model.batch, model.norm = nn.BatchNorm1d(8), nn.LayerNorm((8,), epsilon=1e-5)
        model.square, model.head = nn.Dense(8, 8), nn.Dense(8, 5)
        return model.set_train(False)

    def forward(self, model):
        ops = self.mindspore.ops
        x = ops.transpose(model.table(self.mindspore.Tensor(TOKENS.astype(np.int32))), (0, 2, 1))
        return model.head(model.square(model.norm(model.batch(ops.mean(model.conv(x), 2)))))

    def parameter(self, array, name):
        return self.mindspore.Parameter(self.mindspore.Tensor(array), name=name)

    def optimizer(self, params, rule, model=None, **options):
        return self.adapter.Optimizer(params, rule, **options)

    def native(self, params, name, arguments):
        return pkgutil.resolve_name(CLASSES[f"mindspore.{name}"].path)(params, **arguments)

    def step(self, optimizer, params, grads):
        given = {id(param): grad for param, grad in zip(params, grads, strict=True)}
        optimizer(tuple(self.mindspore.Tensor(given[id(each)]) for each in optimizer.parameters))

    def read(self, tensor):
        return tensor.asnumpy().copy()

    def write(self, tensor, array):
        tensor.set_data(self.mindspore.Tensor(array))

    def save(self, folder, model, optimizer):
        self.mindspore.save_checkpoint(model, str(folder / "model.ckpt"))
        if optimizer:
            self.mindspore.save_checkpoint(optimizer, str(folder / "optimizer.ckpt"))


@functools.cache
def side_of(framework):
    return dict(zip(FRAMEWORKS, (Torch, Paddle, MindSpore), strict=True))[framework]()


def distance(found, expected):
    """Return how far apart two models are, as a fraction of the way that `expected` has come."""
    return drift(*([each[name] for name in START] for each in (found, expected, START)))


def call(framework, method, *arguments, **keywords):
    return getattr(side_of(framework), method)(*arguments, **keywords)
