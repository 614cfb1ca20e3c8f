"""For each framework: its tensors, and who races whom."""

import copy
import functools
import gc
import importlib.util
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from tensor_sets import COLUMN_COUNTS, COLUMN_LENGTH, TENSORS_AN_EXPERT, TINY_STEPS, Shapes

import polyopt

Step = Callable[[], object]
# Rules that no framework has a class for. They race the floor alone.
NEWCOMERS = ("Lion", "ScheduleFreeAdamW", "AdEMAMix", "Adan", "AdaBelief", "LARS")
_DISTINCT_VALUES = 2**18 + 1  # Drawing every number would take longer than timing the steps.
_STEPS_TO_DIVERGE = 10
_ONE_ROW_IN = 16


class Contest(NamedTuple):
    """Each entrant is built only when its contest runs, since state is large."""

    name: str
    ours: Callable[[], Step]
    natives: dict[str, Callable[[], Step]]


class Prepared(NamedTuple):
    """A step with work that must come before it, and is not timed."""

    prepare: Step
    step: Step

    def __call__(self) -> None:
        self.prepare()
        self.step()


def _values(shapes: Shapes, scale: float, seed: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(seed)
    for shape in shapes:
        drawn = random.standard_normal(min(math.prod(shape), _DISTINCT_VALUES), np.float32)
        yield np.resize(scale * drawn, shape)


class Framework:
    """Parameters with gradients, shared by all entrants.

    A `stepper` method builds an entrant from a class and its arguments.
    """

    params: list[Any]
    grads: list[Any]
    adapter: Any
    native: Any  # the module of the framework's own classes
    built: Any = None  # the latest entrant
    # By class, the names and arguments of its rows. Other classes race with their defaults.
    variants: dict[str, dict[str, dict[str, Any]]]
    flags: tuple[str, ...] = ()  # the arguments that choose another native implementation
    rate_key: str
    adamw, load_method = "AdamW", "load_state_dict"

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes

    def tensors(self, shapes: Shapes, scale: float, seed: int) -> list[Any]:
        return [self.tensor(value) for value in _values(shapes, scale, seed)]

    def tensor(self, value: np.ndarray) -> Any:
        raise NotImplementedError

    def build(self, cls: Any, params: list[Any], grads: list[Any], **arguments: Any) -> Step:
        raise NotImplementedError

    def table(self, number: int, rows: np.ndarray, values: np.ndarray) -> tuple[Any, Any]:
        """Return a parameter like the one so numbered, and a sparse gradient of it."""
        raise NotImplementedError

    def give_gradients(self, present: list[bool]) -> None:
        """Give these parameters new gradient tensors, and the others none."""
        raise NotImplementedError

    def _build_on(self, numbers: list[int], cls: Any, **arguments: Any) -> Step:
        params, grads = ([each[at] for at in numbers] for each in (self.params, self.grads))
        return self.build(cls, params, grads, **arguments)

    def stepper(self, cls: Any, **arguments: Any) -> Step:
        return self.build(cls, self.params, self.grads, **arguments)

    def sparse_stepper(self, cls: Any, **arguments: Any) -> Step:
        tables = []
        for number, shape in enumerate(self.shapes):
            if len(shape) == 2:
                rows = np.random.default_rng(number).permutation(shape[0])[::_ONE_ROW_IN].copy()
                (values,) = _values([(len(rows), shape[1])], 0.01, number)
                tables.append(self.table(number, rows, values))
        return self.build(cls, *map(list, zip(*tables, strict=True)), **arguments)

    def expert_stepper(self, cls: Any, **arguments: Any) -> Step:
        """Every entrant meets the same sequence of experts, about half of them at each step."""
        random, experts = np.random.default_rng(0), len(self.params) // TENSORS_AN_EXPERT

        def route() -> None:
            self.give_gradients(np.repeat(random.random(experts) < 0.5, TENSORS_AN_EXPERT).tolist())

        self.give_gradients([True] * len(self.params))
        routed = Prepared(route, self.stepper(cls, **arguments))
        routed.step()
        for _ in range(_STEPS_TO_DIVERGE):
            routed()
        return routed

    def group_stepper(self, cls: Any, **arguments: Any) -> Step:
        """A weight and its bias are a group, at a learning rate of its own."""
        groups = [
            {"params": self.params[at : at + 2], self.rate_key: 1e-3 * 0.999**at}
            for at in range(0, len(self.params), 2)
        ]
        return self.build(cls, groups, self.grads, **arguments)

    def tiny_stepper(self, cls: Any, **arguments: Any) -> Step:
        step = self.stepper(cls, **arguments)

        def steps() -> None:
            for _ in range(TINY_STEPS):
                step()

        return steps

    def _saver(self, cls: Any, **arguments: Any) -> Step:
        """Each state dict follows a step, as in training."""
        return Prepared(self.stepper(cls, **arguments), self.built.state_dict)

    def _loader(self, cls: Any, **arguments: Any) -> Step:
        """Each load gets a copy, since a native class takes over the tensors."""
        step, optimizer = self.stepper(cls, **arguments), self.built
        saved: list[Any] = []

        def save() -> None:
            saved[:] = [copy.deepcopy(optimizer.state_dict())]

        def load() -> None:
            getattr(optimizer, self.load_method)(saved[0])
            step()

        step()
        return Prepared(save, load)

    def _starter(self, cls: Any, **arguments: Any) -> Step:
        """The last optimizer is freed before the clock starts."""

        def free() -> None:
            self.built = None
            gc.collect(1)

        return Prepared(free, lambda: self.stepper(cls, **arguments)())

    def tiny_contests(self) -> Iterator[Contest]:
        return self.drop_ins([self.adamw, "SGD"], self.tiny_stepper)

    def state_contests(self) -> Iterator[Contest]:
        rows = {
            "saving its state dict": self._saver,
            "loading it, and a step": self._loader,
            "built, and a first step": self._starter,
        }
        for row, stepper in rows.items():
            yield self.contest(f"{self.adamw} {row}", self.adamw, stepper)

    def entrant(self, cls: Any, **arguments: Any) -> Callable[[], Step]:
        return functools.partial(self.stepper, cls, **arguments)

    def natives(
        self, name: str, stepper: Any, without: tuple[str, ...] = (), **arguments: Any
    ) -> dict[str, Callable[[], Step]]:
        """Return every implementation of a native class, except those that cannot do the job."""
        cls = getattr(self.native, name)
        accepted = inspect.signature(cls).parameters
        choices = {"default": {}} | {
            flag.removeprefix("use_").replace("_", "-"): {flag: True}
            for flag in self.flags
            if flag in accepted
        }
        return {
            label: functools.partial(stepper, cls, **arguments, **choice)
            for label, choice in choices.items()
            if label not in without
        }

    def contest(
        self, row: str, name: str, stepper: Any, without: tuple[str, ...] = (), **arguments: Any
    ) -> Contest:
        ours = functools.partial(stepper, getattr(self.adapter, name), **arguments)
        return Contest(row, ours, self.natives(name, stepper, without, **arguments))

    def drop_ins(
        self, names: list[str], stepper: Any, without: tuple[str, ...] = ()
    ) -> Iterator[Contest]:
        for name in names:
            for row, arguments in self.variants.get(name, {name: {}}).items():
                yield self.contest(row, name, stepper, without, **arguments)

    def drop_in_names(self, *but: str) -> list[str]:
        names = [name for name in self.adapter.__all__ if hasattr(self.native, name)]
        return [name for name in names if name not in ("Optimizer", *but)]

    def rule_contests(self, *adams: str) -> Iterator[Contest]:
        natives = {
            f"{name} {label}".removesuffix(" default"): entrant
            for name in adams
            for label, entrant in self.natives(name, self.stepper).items()
        }
        for name in ("AdamW", *NEWCOMERS):
            rule = getattr(polyopt, name)()
            ours = self.entrant(self.adapter.Optimizer, rule=rule, engine="fused")
            yield Contest(f"Optimizer({name})", ours, natives if name == "AdamW" else {})

    def contests(self) -> Iterator[Contest]:
        raise NotImplementedError

    def expert_contests(self) -> Iterator[Contest]:
        raise NotImplementedError

    def group_contests(self) -> Iterator[Contest]:
        raise NotImplementedError


_SGDS = {"SGD": {"SGD": {}, "SGD with momentum": {"momentum": 0.9}}}


class Torch(Framework):
    variants, flags, rate_key = _SGDS, ("foreach", "fused"), "lr"

    def __init__(self, shapes: Shapes, dtype: str = "float32") -> None:
        import torch

        import polyopt_torch

        super().__init__(shapes)
        self.torch, self.adapter, self.dtype = torch, polyopt_torch, getattr(torch, dtype)
        self.native = torch.optim
        torch.sparse.check_sparse_tensor_invariants.disable()  # the default, without its warning
        self.params = [torch.nn.Parameter(each) for each in self.tensors(shapes, 0.1, 0)]
        self.grads = self.tensors(shapes, 0.01, 1)
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad

    def tensor(self, value: np.ndarray) -> Any:
        return self.torch.tensor(value, dtype=self.dtype)

    def build(self, cls: Any, params: list[Any], grads: list[Any], **arguments: Any) -> Step:
        self.built = cls(params, **arguments)
        step: Step = self.built.step
        return step

    def table(self, number: int, rows: np.ndarray, values: np.ndarray) -> tuple[Any, Any]:
        param = self.torch.nn.Parameter(self.params[number].detach())
        param.grad = self.torch.sparse_coo_tensor(rows[None], self.tensor(values), param.shape)
        return param, param.grad

    def give_gradients(self, present: list[bool]) -> None:
        for param, grad, chosen in zip(self.params, self.grads, present, strict=True):
            param.grad = grad.clone() if chosen else None

    def contests(self) -> Iterator[Contest]:
        yield from self.rule_contests("Adam", "AdamW")
        yield from self.drop_ins(self.drop_in_names("Muon", "SparseAdam"), self.stepper)
        if importlib.util.find_spec("transformers"):
            ours, native = (
                functools.partial(self._adafactor, package)
                for package in ("polyopt_torch.transformers", "transformers.optimization")
            )
            yield Contest("transformers.Adafactor", ours, {"default": native})
        if hasattr(self.native, "Muon"):
            yield from self._muon_contests()
        yield self.contest("SparseAdam", "SparseAdam", self.sparse_stepper)
        for name in ("SGD", "Adagrad"):  # The fused kernels refuse sparse gradients.
            yield self.contest(f"{name} on sparse gradients", name, self.sparse_stepper, ("fused",))

    def _matrix_stepper(self, cls: Any, **arguments: Any) -> Step:
        """Muon's cost is in matrix products: of large matrices, a few show it."""
        sizes = {at: math.prod(shape) for at, shape in enumerate(self.shapes) if len(shape) == 2}
        numbers = [at for at, size in sizes.items() if size < 7e5]
        return self._build_on(numbers[:2] if sizes[numbers[0]] > 1e5 else numbers, cls, **arguments)

    def _muon_contests(self) -> Iterator[Contest]:
        """torch iterates in bfloat16, so float32 has no peer."""
        drop_in = self.contest("Muon", "Muon", self._matrix_stepper)
        yield drop_in
        for dtype, natives in (("bfloat16", drop_in.natives), ("float32", {})):
            rule = polyopt.Muon(ns_dtype=dtype)
            ours = functools.partial(self._matrix_stepper, self.adapter.Optimizer, rule=rule)
            yield Contest(f"Optimizer(Muon) in {dtype}", ours, natives)

    def _adafactor(self, package: str) -> Step:
        return self.stepper(importlib.import_module(package).Adafactor)

    def expert_contests(self) -> Iterator[Contest]:
        return self.drop_ins(["AdamW", "SGD"], self.expert_stepper)

    def group_contests(self) -> Iterator[Contest]:
        return self.drop_ins(["AdamW", "SGD"], self.group_stepper)

    def _first_stepper(self, count: int, cls: Any, **arguments: Any) -> Step:
        weights, grads = self.tensors([(COLUMN_LENGTH, count)] * 2, 0.1, 0)
        params = [self.torch.nn.Parameter(column) for column in weights.T]
        for param, grad in zip(params, grads.T, strict=True):
            param.grad = grad
        latest: list[Step] = []

        def rebuild() -> None:
            latest[:] = [self.build(cls, params, [], **arguments)]

        return Prepared(rebuild, lambda: latest[0]())

    def column_contests(self) -> Iterator[Contest]:
        for count in COLUMN_COUNTS:
            stepper = functools.partial(self._first_stepper, count)
            # The fused kernel ignores strides, and would write to the wrong elements.
            yield self.contest(f"AdamW on {count:,} columns", "AdamW", stepper, ("fused",))


class Paddle(Framework):
    variants, flags, rate_key = {}, ("use_multi_tensor",), "learning_rate"
    load_method = "set_state_dict"

    def __init__(self, shapes: Shapes) -> None:
        import paddle

        import polyopt_paddle

        super().__init__(shapes)
        self.paddle, self.adapter, self.native = paddle, polyopt_paddle, paddle.optimizer
        self.params = list(map(self._parameter, _values(shapes, 0.1, 0)))
        paddle.autograd.backward(self.params, self.tensors(shapes, 0.01, 1))
        self.grads = [param.grad for param in self.params]

    def tensor(self, value: np.ndarray) -> Any:
        return self.paddle.to_tensor(value)

    def _parameter(self, value: Any) -> Any:
        zeros = self.paddle.nn.initializer.Constant()
        param = self.paddle.create_parameter(value.shape, "float32", default_initializer=zeros)
        param.set_value(value)
        return param

    def build(self, cls: Any, params: list[Any], grads: list[Any], **arguments: Any) -> Step:
        self.built = cls(parameters=params, learning_rate=1e-3, **arguments)
        step: Step = self.built.step
        return step

    def table(self, number: int, rows: np.ndarray, values: np.ndarray) -> tuple[Any, Any]:
        param = self._parameter(self.params[number])
        found = self.paddle.nn.functional.embedding(self.tensor(rows), param, sparse=True)
        found.backward(self.tensor(values))
        return param, param.grad

    @functools.cached_property
    def _kept_gradients(self) -> list[Any]:
        return [grad.clone() for grad in self.grads]

    def give_gradients(self, present: list[bool]) -> None:
        grads = [grad.clone() for grad in itertools.compress(self._kept_gradients, present)]
        for param in self.params:
            param.clear_gradient(False)
        self.paddle.autograd.backward(list(itertools.compress(self.params, present)), grads)

    def contests(self) -> Iterator[Contest]:
        yield from self.rule_contests("Adam", "AdamW")
        yield from self.drop_ins(self.drop_in_names(), self.stepper)
        stepper, dense_only = self.sparse_stepper, ("multi-tensor",)
        yield self.contest("Adam on sparse gradients", "Adam", stepper, dense_only, lazy_mode=True)
        yield self.contest("SGD on sparse gradients", "SGD", stepper)

    def expert_contests(self) -> Iterator[Contest]:
        # Multi-tensor steps keep the list of parameters of their first step.
        return self.drop_ins(["AdamW", "Adam", "SGD"], self.expert_stepper, ("multi-tensor",))

    def group_contests(self) -> Iterator[Contest]:
        return self.drop_ins(["AdamW", "Adam", "SGD"], self.group_stepper)


class MindSpore(Framework):
    variants = _SGDS | {
        "Momentum": {"Momentum": {"learning_rate": 1e-3, "momentum": 0.9}},
        "Lamb": {"Lamb": {"learning_rate": 1e-3}},
    }
    rate_key, adamw = "lr", "AdamWeightDecay"

    def __init__(self, shapes: Shapes) -> None:
        import mindspore

        import polyopt_mindspore

        super().__init__(shapes)
        self.mindspore, self.adapter, self.native = mindspore, polyopt_mindspore, mindspore.nn
        tensors = self.tensors(shapes, 0.1, 0)
        self.params = [mindspore.Parameter(each, name=f"p{at}") for at, each in enumerate(tensors)]
        self.grads = self.tensors(shapes, 0.01, 1)

    def tensor(self, value: np.ndarray) -> Any:
        return self.mindspore.Tensor(value)

    def build(self, cls: Any, params: list[Any], grads: list[Any], **arguments: Any) -> Step:
        optimizer = self.built = cls(params, **arguments)
        given = tuple(grads)

        def step() -> None:
            optimizer(given)
            self.params[-1].data_ptr()  # This waits for the queued operations.

        return step

    def contests(self) -> Iterator[Contest]:
        yield from self.rule_contests("Adam", "AdamWeightDecay")
        yield from self.drop_ins(self.drop_in_names("ASGD", "Rprop", "Lamb"), self.stepper)
        # These native classes compile a loop over the tensors, and fail on hundreds.
        few = functools.partial(self._build_on, list(range(16)))
        yield from self.drop_ins(["ASGD", "Rprop"], few)
        yield from self.drop_ins(["Lamb"], self.stepper, ("default",))  # It has no CPU kernel.

    def group_contests(self) -> Iterator[Contest]:
        return self.drop_ins(["AdamWeightDecay", "Adam", "SGD"], self.group_stepper)


FRAMEWORKS: dict[str, Any] = {"torch": Torch, "paddle": Paddle, "mindspore": MindSpore}
