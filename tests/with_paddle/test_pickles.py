"""Pickles and copies of optimizers."""

import copy
import pickle

import numpy as np
import paddle
import pytest
from paddle_runs import GRADS, START, Net, assert_identical, parameters, run, train, values

import polyopt
import polyopt_paddle
from pickled_runs import FIXTURES, private_names
from polyopt_paddle import Optimizer

needs_pickles = pytest.mark.skipif(
    not hasattr(paddle.base.dygraph.math_op_patch, "_rebuild_tensor"),
    reason="this Paddle cannot pickle its parameters",
)


def through_pickle(run):
    stored = pickle.dumps(run)
    assert not private_names(stored)
    return pickle.loads(stored)


each_clone = pytest.mark.parametrize(
    "clone", [copy.deepcopy, pytest.param(through_pickle, marks=needs_pickles)]
)


class Own(polyopt_paddle.Adam):
    def __init__(self, params):
        super().__init__(0.125, parameters=params)
        self.note = "kept"


def grouped(params):
    return [{"params": params[:1], "lr": 0.25}, {"params": params[1:], "learning_rate": 0.5}]


def with_set_options(params):
    optimizer = polyopt_paddle.AdamW(parameters=[{"params": params[:1]}, {"params": params[1:]}])
    optimizer.set(group=1, lr=0.25, eps=0.125)
    return optimizer


RUNS = {
    "drop-in": (None, lambda x: polyopt_paddle.NAdam(parameters=x)),
    "subclass": (None, Own),
    "set": (None, with_set_options),
    "groups": (None, lambda x: Optimizer(grouped(x), polyopt.NAdam(), max_grad_norm=0.25)),
    "shared state": (None, lambda x: Optimizer(x, polyopt.Prodigy())),
    "masters": ("float16", lambda x: Optimizer(x, polyopt.Adam(), master_weights=True)),
    "stochastic": ("float16", lambda x: Optimizer(x, polyopt.Adam(), state_dtype="int8", seed=3)),
}


def started(name):
    dtype, build = RUNS[name]
    params = parameters(START, dtype)
    optimizer = build(params)
    run(optimizer, params, GRADS[:3])
    return optimizer, params


@each_clone
@pytest.mark.parametrize("name", RUNS)
def test_a_copy_goes_on_like_the_original(name, clone):
    original = started(name)
    held = original[0].state_dict()
    twin = clone(original)
    assert type(twin[0]) is type(original[0])
    assert getattr(twin[0], "note", None) == getattr(original[0], "note", None)
    assert_identical(run(*twin, GRADS[3:6]), run(*original, GRADS[3:6]))
    assert twin[0].engines == original[0].engines
    assert len(twin[0].state_dict()) == len(held)


@needs_pickles
@pytest.mark.parametrize("name", ["set", "groups"])
def test_a_stored_pickle_goes_on(name):
    """The fixture is `pickle.dumps({name: started(name) for name in ("set", "groups")}, 4)`."""
    stored = pickle.loads((FIXTURES / "pickles-format-1" / "paddle.pickle").read_bytes())
    assert_identical(run(*stored[name], GRADS[3:6]), run(*started(name), GRADS[3:6]))


@each_clone
@pytest.mark.parametrize("steps", [0, 2])
def test_what_was_written_into_a_state_dict_is_kept(steps, clone):
    params = parameters()
    original = Optimizer(params, polyopt.Adam()), params
    run(*original, GRADS[:steps])
    for key, tensor in original[0].state_dict().items():
        if "moment1" in key:
            tensor.set_value(np.ones(tensor.shape, np.float32))
    assert_identical(run(*clone(original), GRADS[3:6]), run(*original, GRADS[3:6]))


@each_clone
def test_eval_mode_is_kept(clone):
    params = parameters()
    original = Optimizer(params, polyopt.ScheduleFreeAdamW(lr=0.125)), params
    run(*original, GRADS[:3])
    original[0].eval()
    twin = clone(original)
    for optimizer, _ in (original, twin):
        optimizer.train()
    assert_identical(values(twin[1]), values(params))


def test_a_model_that_holds_its_optimizer():
    model = Net()
    model.optimizer = Optimizer(model.parameters(), polyopt.Adafactor(), model=model)
    train(model, model.optimizer, range(2))
    twin = copy.deepcopy(model)
    assert_identical(
        train(twin, twin.optimizer, range(2, 4)), train(model, model.optimizer, range(2, 4))
    )


def test_a_copy_that_is_made_in_static_mode_stays_dynamic():
    original = started("groups")
    paddle.enable_static()
    try:
        state = original[0].__getstate__()
        twin = object.__new__(Optimizer)
        twin.__setstate__(state)
    finally:
        paddle.disable_static()
    assert twin.state_dict().keys() == original[0].state_dict().keys()


def test_a_shallow_copy_knows_of_a_step_in_backward():
    model = paddle.nn.Linear(4, 3)
    optimizer = polyopt_paddle.AdamW(parameters=model.parameters())
    twin = copy.copy(optimizer)
    with polyopt_paddle.step_in_backward(optimizer):
        model(paddle.ones([1, 4])).sum().backward()
    with pytest.raises(RuntimeError, match="already taken this step"):
        twin.step()
