"""State that a script frees or offloads leaves memory at once, as with torch's classes."""

import copy
import gc
import pickle
import weakref
from collections import defaultdict

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch_runs import assert_same_runs, copies, parameters, parameters_of, train

import polyopt
import polyopt_torch

MAKERS = {
    "drop-in": polyopt_torch.AdamW,
    "foreach": lambda x: polyopt_torch.Optimizer(x, polyopt.AdamW(), engine="foreach"),
    "clipped": lambda x: polyopt_torch.Optimizer(x, polyopt.Lamb(), max_grad_norm=1.0),
    "shared state": lambda x: polyopt_torch.Optimizer(x, polyopt.Prodigy()),
    "products": lambda x: polyopt_torch.Optimizer(x, polyopt.SOAP()),
    "masters": lambda x: polyopt_torch.Optimizer(x, polyopt.AdamW(), master_weights=True),
}


def by_key(optimizer):
    for entry in optimizer.state.values():
        for key, value in entry.items():
            entry[key] = copy.deepcopy(value)


def by_entry(optimizer):
    for param, entry in optimizer.state.items():
        optimizer.state[param] = copy.deepcopy(entry)


def by_update(optimizer):
    for entry in optimizer.state.values():
        entry.update(tree_map_only(torch.Tensor, torch.clone, entry))


def at_once(optimizer):
    optimizer.state = tree_map_only(torch.Tensor, torch.clone, optimizer.state)
    assert type(optimizer.state) is defaultdict


def by_loading(optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def by_deleting(optimizer):
    for param in parameters_of(optimizer):
        del optimizer.state[param]


def by_clearing(optimizer):
    optimizer.state.clear()


def by_resetting(optimizer):
    optimizer.state = defaultdict(dict)


def started(make):
    dtype = torch.bfloat16 if make is MAKERS["masters"] else torch.float32
    return train(make(parameters([(6, 6), (4, 7), (5,)], dtype)), 3, schedule=False)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def left_in_memory(optimizer, edit):
    values = [x for entry in optimizer.state.values() for x in entry.values()]
    references = [weakref.ref(x.untyped_storage()) for x in values if getattr(x, "ndim", 0)]
    del values
    assert all(each() is not None for each in references)
    edit(optimizer)
    return [each for each in references if each() is not None]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("edit", [by_key, by_entry, by_update, at_once, by_loading])
def test_offloaded_state_is_freed_and_its_copy_goes_on(make, edit):
    optimizer = started(make)
    assert not left_in_memory(optimizer, edit)
    assert_same_runs(train(optimizer, 5, 3), train(started(make), 5, 3))


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("edit", [by_deleting, by_clearing, by_resetting])
def test_removed_state_is_freed_and_starts_anew(make, edit):
    optimizer = started(make)
    assert not left_in_memory(optimizer, edit)
    new = make(copies(parameters_of(optimizer)))
    assert_same_runs(train(optimizer, 5, 3), train(new, 5, 3))


def test_a_copy_of_the_state_is_made_of_plain_dictionaries():
    state = pickle.loads(pickle.dumps(started(polyopt_torch.AdamW).state))
    assert (type(state), state.default_factory) == (defaultdict, dict)
    assert {type(each) for each in state.values()} == {dict}


def test_state_that_a_cast_replaces_is_freed_after_steps_of_another_kind():
    model = torch.nn.Linear(3, 2)
    optimizer = polyopt_torch.Optimizer(model.parameters(), polyopt.Adam(), max_grad_norm=1.0)

    def step(dtype):
        model(torch.ones(3, dtype=dtype)).sum().backward()
        optimizer.step()

    step(torch.float32)
    before = weakref.ref(optimizer.state[model.weight]["exp_avg"])
    optimizer.max_grad_norm = None
    model.double()
    step(torch.float64)
    gc.collect()
    assert before() is None
