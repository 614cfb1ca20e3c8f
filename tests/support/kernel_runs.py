"""Runs that can be made on the CPU engine, the emulated GPU and Triton's interpreter alike."""

import numpy as np

import polyopt
from polyopt.compiler.ir import GRAD, HALF, PARAM, Operand
from polyopt.compiler.loops import loop_nest
from polyopt.compiler.step import Update
from polyopt.compiler.trace import trace
from polyopt.model.arrays import Spec, numpy_dtype
from polyopt.model.groups import ParamGroup
from polyopt.model.layout import state_layout
from polyopt.model.state import ParamState
from polyopt.rule import with_options
from polyopt.runtime.arrays import ArrayBackend
from polyopt.runtime.operands import Operands
from polyopt.runtime.stepper import Stepper
from problems import STEADY, drift, gradients, rate_factor, weights

DTYPES = ["float32", "float64", "float16", "bfloat16"]
# Muon's matrix products run in the framework, between two kernels.
RULES = [cls() for cls in STEADY if not issubclass(cls, polyopt.Muon)]


class EveryOperation(polyopt.Rule):
    """Uses the exactly rounded operations that built-in rules seldom do."""

    def init(self, xp, param):
        return {"low": xp.zeros_like(param), "high": xp.zeros_like(param)}

    def update(self, xp, param, grad, state, step):
        flag = ((grad <= param) & ~(grad == 0)) | (grad != grad)
        wide = xp.sqrt(xp.abs(xp.astype(grad, xp.float64))) / 3
        chosen = xp.where(flag, -grad, xp.astype(xp.astype(wide, xp.float32), param.dtype))
        chosen = xp.where(grad < -1, xp.astype(xp.astype(param, xp.bool), param.dtype), chosen)
        low, high = xp.minimum(grad, param), xp.maximum(xp.sign(grad), param / grad)
        return chosen, {"low": low, "high": high}


class Run:
    """Steps arrays in place: on the CPU engine, or on `gpu` if there is one."""

    def __init__(self, rule, params, gpu=None, engine=None, **settings):
        self.rule, self.params, self.gpu = rule, params, gpu
        backend = gpu.backend() if gpu else ArrayBackend(params[0])
        self.stepper = Stepper(backend, engine or (gpu.engine if gpu else "fused"))
        vars(self.stepper).update(settings)
        self.states = [ParamState(param, str(at)) for at, param in enumerate(params)]
        self.stepper.set_precision([({}, self.states)])
        self._given = []

    def step(self, grads, scaling=None, factor=1.0, **group):
        self._given.append(grads)  # A framework would not reuse their memory ahead of the stream.
        rule = with_options(self.rule, {"lr": factor * self.rule.lr})
        self.stepper.step([(ParamGroup(rule, self.states, **group), grads)], scaling)

    def arrays(self):
        if self.gpu:
            self.gpu.synchronize()
        masters = [state.master for state in self.states if state.master is not None]
        state = [array for state in self.states for array in state.arrays.values()]
        return [each.copy() for each in (*self.params, *masters, *state)]

    def progress(self):
        self.stepper.synchronize()
        self.stepper.read_counters(self.states)
        return [(state.step, state.scalars) for state in self.states]


def kernel_inputs(backend, rule, params, grads, shape=None, master=False):
    """Return the loops, their numbers, the operands and their state, without a stepper.

    The rule is traced for `shape`. With `master`, the gradients stand in for the half weights.
    """
    spec, grad_dtype = Spec(shape or params[0].shape, params[0].dtype.name), grads[0].dtype.name
    layout, half = state_layout(rule, spec), grad_dtype if master else None
    update = Update(rule, 100, dict.fromkeys(layout.scalars, 0.5))
    traced = trace(update, spec, grad_dtype, layout.arrays, half)
    operands, states = [], []
    for at, (param, grad) in enumerate(zip(params, grads, strict=True)):
        states.append({key: np.zeros(*each) for key, each in layout.arrays.items()})
        others = {HALF: grad} if master else {}
        operands.append(operands_of(backend, at, param, grad, states[-1], others))
    return loop_nest(traced.program), list(traced.evaluate(update)[0]), operands, states


def operands_of(backend, position, param, grad, state, others):
    arrays = {PARAM: param, GRAD: grad} | {Operand("state", k): x for k, x in state.items()}
    views = {operand: backend.view(x) for operand, x in (arrays | others).items()}
    return Operands(position, ParamState(param), views)


def plan_of(gpu, rule, params, grads, shape=None):
    """Return a plan on the emulated GPU or else on the CPU, its numbers and its state."""
    from polyopt.runtime.executors.cpu import launcher as cpu
    from polyopt.runtime.executors.cuda import launcher as cuda

    backend = gpu.backend() if gpu else ArrayBackend(params[0])
    sweeps, numbers, operands, states = kernel_inputs(backend, rule, params, grads, shape)
    if gpu:
        return cuda.CudaLauncher(sweeps, operands, False, backend, params[0], 0), numbers, states
    return cpu.CpuLauncher(sweeps, operands, False), numbers, states


def unchanged(array):
    return array


def train(rule, shapes, gpu=None, dtype="float32", lay=(unchanged, unchanged), **settings):
    """Return the arrays after three steps. `lay` places the parameters and the gradients."""
    kind = numpy_dtype(dtype)
    run = Run(rule, list(map(lay[0], weights(shapes, kind))), gpu, **settings)
    for step, grads in enumerate(gradients(3, shapes, kind)):
        run.step(list(map(lay[1], grads)), factor=rate_factor(step))
    assert [step for step, _ in run.progress()] == [3] * len(shapes)
    return run.arrays()


def assert_same_bits(found, expected):
    """A GPU has one NaN, so any two count as the same."""
    for one, other in zip(found, expected, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        bits = (np.where(x != x, np.nan, x.astype(np.float64)) for x in (one, other))
        np.testing.assert_array_equal(*(each.view(np.uint64) for each in bits))


def assert_close(found, expected, start, dtype="float32"):
    """Sums are added in another order than on the CPU, and nothing else differs."""
    origins = [*start, *[0.0] * (len(expected) - len(start))]
    for one, other, origin in zip(found, expected, origins, strict=True):
        assert drift([one], [other], [origin]) < (1e-12 if dtype == "float64" else 1e-5)
