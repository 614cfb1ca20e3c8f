"""Pickles and copies of optimizers, of this version and of earlier ones.

tests/support/pickled_runs.py wrote each folder of fixtures, under a checkout of that version.
"""

import copy
import io
import pickle

import pytest
import torch

import polyopt
import polyopt_torch
from pickled_runs import TORCH_RUNS, VERSIONS, TorchRun, fixture, fixture_cases, private_names


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


CLONES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda each: pickle.loads(pickle.dumps(each)),
    "torch.save": through_torch_save,
}
each_clone = pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)


class OwnOptimizer(polyopt_torch.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), polyopt.NAdam(), max_grad_norm=0.25)


class OwnDropIn(polyopt_torch.NAdam):
    def __init__(self, model):
        super().__init__(model.parameters())
        self.note = "kept"

    def __getstate__(self):
        return super().__getstate__() | {"note": self.note}


def started(build, dtype="float32"):
    model = TorchRun.model(dtype)
    run = model, build(model), None
    TorchRun.go_on(run, first=0)
    return run


@pytest.mark.parametrize(("version", "name"), fixture_cases("torch"))
def test_a_stored_run_goes_on_as_it_did_then(version, name):
    data, expected = fixture(version, "torch")[name]
    run = pickle.loads(data)
    again = pickle.dumps(run)
    assert not private_names(again)
    assert TorchRun.go_on(run) == TorchRun.go_on(pickle.loads(again)) == expected


@pytest.mark.parametrize("version", VERSIONS)
def test_every_class_is_where_stored_pickles_look_for_it(version):
    assert not private_names(fixture(version, "classes")["torch"])


def test_a_model_that_was_pickled_during_a_record_runs():
    model = torch.nn.Identity()
    hook = pickle.loads(b"cpolyopt_torch.recording\n_Passes\n)R.")  # as a39e8e0 wrote it
    model.register_forward_pre_hook(hook, with_kwargs=True)
    assert model(3) == 3


@each_clone
@pytest.mark.parametrize("name", TORCH_RUNS)
def test_a_copy_goes_on_like_the_original(name, clone):
    run = TORCH_RUNS[name]()
    assert not private_names(pickle.dumps(run))
    assert TorchRun.go_on(clone(run)) == TorchRun.go_on(run)


@each_clone
@pytest.mark.parametrize("cls", [OwnOptimizer, OwnDropIn])
def test_a_subclass_with_its_own_constructor(cls, clone):
    run = started(cls)
    twin = clone(run)
    assert type(twin[1]) is cls
    assert getattr(twin[1], "note", None) == getattr(run[1], "note", None)
    assert twin[1].grad_norm == run[1].grad_norm
    assert TorchRun.go_on(twin) == TorchRun.go_on(run)


@each_clone
@pytest.mark.parametrize("cls", [OwnOptimizer, OwnDropIn])
def test_edits_to_the_state_are_kept(cls, clone):
    model, optimizer, _ = run = started(cls)
    optimizer.state[model.weight]["step"].fill_(20)
    optimizer.state[model.weight]["exp_avg"] = torch.ones_like(model.weight)
    optimizer.state[model.weight]["mine"] = [torch.tensor(1.0, dtype=torch.float64)]
    optimizer.state["seen"] = 3
    del optimizer.state[model.bias]
    twin = clone(run)
    assert TorchRun.go_on(twin) == TorchRun.go_on(run)
    assert twin[1].state[twin[0].weight]["step"] == 23
    assert twin[1].state[twin[0].weight]["mine"][0].dtype == torch.float64
    assert twin[1].state["seen"] == 3


@each_clone
def test_a_loaded_run_keeps_rounding_to_nearest(clone):
    def build(model, **arguments):
        return polyopt_torch.Optimizer(model.parameters(), polyopt.Adam(lr=2**-11), **arguments)

    saved = started(lambda model: build(model, rounding="nearest"), "bfloat16")
    model = copy.deepcopy(saved[0])
    optimizer = build(model)
    with pytest.warns(Warning, match="nearest"):
        optimizer.load_state_dict(saved[1].state_dict())
    assert TorchRun.go_on(clone((model, optimizer, None))) == TorchRun.go_on(saved)


@each_clone
def test_a_model_that_holds_its_optimizer(clone):
    model, optimizer, _ = run = started(OwnOptimizer)
    model.optimizer = optimizer
    twin = clone(model)
    assert TorchRun.go_on((twin, twin.optimizer, None)) == TorchRun.go_on(run)


def test_a_shallow_copy_shares_the_mode():
    optimizer = TORCH_RUNS["eval mode"]()[1]
    twin = copy.copy(optimizer)
    with pytest.raises(RuntimeError, match="eval mode"):
        twin.step()
    optimizer.train()
    twin.step()


class SavesAttributes(polyopt_torch.NAdam):
    def __getstate__(self):
        return dict(vars(self))


class SavesAPair(polyopt_torch.NAdam):
    def __getstate__(self):
        return super().__getstate__(), "kept"

    def __setstate__(self, state):
        super().__setstate__(state[0] if isinstance(state, tuple) else state)


@pytest.mark.parametrize("cls", [SavesAttributes, SavesAPair])
def test_a_shallow_copy_of_a_subclass_with_its_own_form_of_state(cls):
    model, optimizer, _ = started(lambda model: cls(model.parameters()))
    twin = copy.copy(optimizer)
    expected = started(lambda model: polyopt_torch.NAdam(model.parameters()))
    assert TorchRun.go_on((model, twin, None)) == TorchRun.go_on(expected)
    optimizer.max_grad_norm = 0.5
    assert twin.max_grad_norm == 0.5


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_copy_is_made_by_the_new_of_its_class(clone):
    class Logging(polyopt_torch.SGD):
        def __new__(cls, *arguments):
            self = super().__new__(cls)
            self.log = []
            return self

    assert clone(Logging([torch.zeros(1)])).log == []
