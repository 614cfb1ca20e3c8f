"""For each framework: its tensors, and who races whom."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from tensor_sets import Shapes

import polyopt

Step = Callable[[], object]
# Rules that no framework has a class for. They race the floor alone.
NEWCOMERS = ("Lion", "ScheduleFreeAdamW", "AdEMAMix", "Adan", "AdaBelief", "LARS")


class Contest(NamedTuple):
    """Each entrant is built only when its contest runs, since state is large."""

    name: str
    ours: Callable[[], Step]
    natives: dict[str, Callable[[], Step]]


def _values(shapes: Shapes, scale: float, seed: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(seed)
    return (scale * random.standard_normal(shape, np.float32) for shape in shapes)


class Framework:
    """Parameters with gradients, shared by all entrants."""

    params: list[Any]
    grads: list[Any]
    adapter: Any
    built: Any = None  # the latest entrant

    def tensors(self, shapes: Shapes, scale: float, seed: int) -> list[Any]:
        return [self.tensor(value) for value in _values(shapes, scale, seed)]

    def tensor(self, value: np.ndarray) -> Any:
        raise NotImplementedError

    def stepper(self, cls: Any, **arguments: Any) -> Step:
        raise NotImplementedError

    def entrant(self, cls: Any, **arguments: Any) -> Callable[[], Step]:
        return functools.partial(self.stepper, cls, **arguments)

    def rule_contests(self, adams: dict[str, Any]) -> Iterator[Contest]:
        for name in ("AdamW", *NEWCOMERS):
            rule = getattr(polyopt, name)()
            ours = self.entrant(self.adapter.Optimizer, rule=rule, engine="fused")
            yield Contest(f"Optimizer({name})", ours, adams if name == "AdamW" else {})


class Torch(Framework):
    def __init__(self, shapes: Shapes, dtype: str = "float32") -> None:
        import torch

        import polyopt_torch

        self.torch, self.adapter, self.dtype = torch, polyopt_torch, getattr(torch, dtype)
        self.params = [torch.nn.Parameter(each) for each in self.tensors(shapes, 0.1, 0)]
        self.grads = self.tensors(shapes, 0.01, 1)
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad

    def tensor(self, value: np.ndarray) -> Any:
        return self.torch.tensor(value, dtype=self.dtype)

    def stepper(self, cls: Any, **arguments: Any) -> Step:
        params = self.params
        if cls.__name__ == "Muon":  # Its cost is in matrix products: a few matrices show it.
            params = [param for param in params if param.ndim == 2 and param.numel() < 7e5]
            params = params[:2] if params[0].numel() > 1e5 else params
        if cls.__name__ == "SparseAdam":  # One row in 16 has a gradient.
            params = [
                self.torch.nn.Parameter(param.detach()) for param in params if param.ndim == 2
            ]
            for param in params:
                rows = self.torch.arange(0, len(param), 16)
                values = self.torch.full((len(rows), param.shape[1]), 0.01)
                param.grad = self.torch.sparse_coo_tensor(
                    rows[None], values, param.shape, check_invariants=True
                )
        self.built = cls(params, **arguments)
        step: Step = self.built.step
        return step

    def contests(self) -> Iterator[Contest]:
        optim = self.torch.optim
        adams = {
            f"{name} fused": self.entrant(getattr(optim, name), fused=True)
            for name in ("Adam", "AdamW")
        }
        yield from self.rule_contests(adams)
        for name in self.adapter.__all__:
            native = getattr(optim, name, None)
            if native is None or name == "Optimizer":
                continue
            arguments = {"momentum": 0.9} if name == "SGD" else {}
            accepted = inspect.signature(native).parameters
            flags = (
                ["fused"] if "fused" in accepted else ["foreach"] if "foreach" in accepted else []
            )
            natives = {"default": self.entrant(native, **arguments)}
            natives |= {flag: self.entrant(native, **arguments, **{flag: True}) for flag in flags}
            yield Contest(name, self.entrant(getattr(self.adapter, name), **arguments), natives)
        try:
            from transformers.optimization import Adafactor
        except ImportError:
            return
        ours = self.entrant(self.adapter.transformers.Adafactor)
        yield Contest("transformers.Adafactor", ours, {"default": self.entrant(Adafactor)})


class Paddle(Framework):
    def __init__(self, shapes: Shapes) -> None:
        import paddle

        import polyopt_paddle

        self.paddle, self.adapter = paddle, polyopt_paddle
        self.params = [paddle.create_parameter(list(shape), "float32") for shape in shapes]
        values = zip(_values(shapes, 0.1, 0), _values(shapes, 0.01, 1), strict=True)
        for param, (value, grad) in zip(self.params, values, strict=True):
            param.set_value(value)
            (param * self.tensor(grad)).sum().backward()
        self.grads = [param.grad for param in self.params]

    def tensor(self, value: np.ndarray) -> Any:
        return self.paddle.to_tensor(value)

    def stepper(self, cls: Any, **arguments: Any) -> Step:
        self.built = cls(parameters=self.params, learning_rate=1e-3, **arguments)
        step: Step = self.built.step
        return step

    def contests(self) -> Iterator[Contest]:
        optimizer = self.paddle.optimizer
        adams = {
            "Adam multi-tensor": self.entrant(optimizer.Adam, use_multi_tensor=True),
            "AdamW": self.entrant(optimizer.AdamW),
        }
        yield from self.rule_contests(adams)
        for name in self.adapter.__all__:
            native = getattr(optimizer, name, None)
            if native is None or name == "Optimizer":
                continue
            natives = {"default": self.entrant(native)}
            if "use_multi_tensor" in inspect.signature(native).parameters:
                natives["multi-tensor"] = self.entrant(native, use_multi_tensor=True)
            yield Contest(name, self.entrant(getattr(self.adapter, name)), natives)


class MindSpore(Framework):
    def __init__(self, shapes: Shapes) -> None:
        import mindspore

        import polyopt_mindspore

        self.mindspore, self.adapter = mindspore, polyopt_mindspore
        tensors = self.tensors(shapes, 0.1, 0)
        self.params = [mindspore.Parameter(each, name=f"p{at}") for at, each in enumerate(tensors)]
        self.grads = self.tensors(shapes, 0.01, 1)

    def tensor(self, value: np.ndarray) -> Any:
        return self.mindspore.Tensor(value)

    def stepper(self, cls: Any, **arguments: Any) -> Step:
        # The native classes of these names compile a loop over the tensors, and fail on hundreds.
        count = 16 if cls.__name__ in ("ASGD", "Rprop") else len(self.params)
        optimizer = self.built = cls(self.params[:count], **arguments)
        grads = tuple(self.grads[:count])

        def step() -> None:
            optimizer(grads)
            self.params[-1].data_ptr()  # This waits for the queued operations.

        return step

    def contests(self) -> Iterator[Contest]:
        nn = self.mindspore.nn
        adams = {name: self.entrant(getattr(nn, name)) for name in ("Adam", "AdamWeightDecay")}
        yield from self.rule_contests(adams)
        required = {
            "Momentum": {"learning_rate": 1e-3, "momentum": 0.9},
            "Lamb": {"learning_rate": 1e-3},
        }
        for name in self.adapter.__all__:
            native = getattr(nn, name, None)
            if native is None or name == "Optimizer":
                continue
            arguments = required.get(name, {"momentum": 0.9} if name == "SGD" else {})
            # MindSpore's Lamb has no CPU kernel.
            natives = {} if name == "Lamb" else {"default": self.entrant(native, **arguments)}
            yield Contest(name, self.entrant(getattr(self.adapter, name), **arguments), natives)


FRAMEWORKS: dict[str, Any] = {"torch": Torch, "paddle": Paddle, "mindspore": MindSpore}
