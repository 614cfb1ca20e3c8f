"""Sparse gradients, as embeddings give them."""

import copy
import sys

import pytest
import torch
from torch_runs import (
    assert_close_runs,
    assert_same,
    assert_same_runs,
    copies,
    give_gradients,
    parameters,
    parameters_of,
    through_a_file,
    train,
)

import polyopt
import polyopt_torch
import problems
from polyopt_torch import Optimizer
from polyopt_torch.backend import TorchBackend

every_engine = pytest.mark.parametrize("engine", ["fused", "eager"])


def lazy(params, rule, **arguments):
    return Optimizer([{"params": params, "sparse": "lazy"}], rule, **arguments)


def look_up(optimizer, sparse, steps=6):
    """Train the first parameter as an embedding table. Rows repeat, and one batch is empty."""
    table = parameters_of(optimizer)[0]
    for step in range(steps):
        rows = torch.tensor([step, step, 7, 2 * step][: 4 * (step != 3)], dtype=torch.long)
        optimizer.zero_grad()
        torch.nn.functional.embedding(rows, table, sparse=sparse).sin().sum().backward()
        optimizer.step()
    return optimizer


@every_engine
@pytest.mark.parametrize("rule", [polyopt.AdamW(lr=0.05), polyopt.Adafactor(), polyopt.Adagrad()])
def test_by_default_a_sparse_gradient_counts_as_the_dense_one(engine, rule):
    sparse, dense = (
        look_up(Optimizer(parameters()[:1], rule, engine=engine), flag) for flag in (True, False)
    )
    assert_same_runs(sparse, dense)


@every_engine
def test_lazy_adam_is_sparse_adam_and_shares_its_checkpoints(engine):
    rule = polyopt.Adam(lr=0.05, eps_before_correction=True)
    ours = look_up(lazy(parameters()[:1], rule, engine=engine), True)
    native = look_up(torch.optim.SparseAdam(parameters()[:1], lr=0.05), True)
    assert_close_runs(ours, native, parameters()[:1])
    saved = [through_a_file(each.state_dict()) for each in (ours, native)]
    ours.load_state_dict(saved[1])
    native.load_state_dict(saved[0])
    assert_close_runs(look_up(ours, True), look_up(native, True), parameters()[:1])


def test_loading_never_changes_lazy_updates_to_dense_or_back():
    was_lazy = look_up(lazy(parameters()[:1], polyopt.Adam()), True)
    was_dense = look_up(Optimizer(parameters()[:1], polyopt.Adam()), True)
    for saved, other in [(was_lazy, was_dense), (was_dense, was_lazy)]:
        resumed = copy.deepcopy(other)
        resumed.load_state_dict(saved.state_dict())
        assert resumed.param_groups[0].get("sparse") == saved.param_groups[0].get("sparse")
    with pytest.raises(polyopt.CheckpointError, match="updated only the rows"):
        polyopt_torch.Adam(parameters()[:1]).load_state_dict(was_lazy.state_dict())


@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"eps": 0.0})]
)
def test_drop_ins_take_sparse_gradients_as_the_native_classes_do(name, settings):
    start = parameters()[:1]
    native = look_up(getattr(torch.optim, name)(copies(start), lr=0.05, **settings), True, 3)
    ours = getattr(polyopt_torch, name)(copies(parameters_of(native)))
    ours.load_state_dict(through_a_file(native.state_dict()))
    assert_close_runs(look_up(ours, True), look_up(native, True), start)


@pytest.mark.parametrize(
    "build",
    [
        lambda params: lazy(params, polyopt.AdamW()),
        polyopt_torch.SparseAdam,
        polyopt_torch.Adagrad,
        polyopt_torch.SGD,
    ],
)
def test_a_step_allocates_for_the_rows_seen_and_leaves_the_others(build):
    table = torch.nn.Parameter(torch.ones(100_000, 4))
    optimizer = look_up(build([table]), True, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1000
    assert (table != 1).any(1).nonzero().flatten().tolist() == [0, 1, 2, 7]


def test_lazy_rows_have_master_weights():
    start = parameters(dtype=torch.bfloat16)[:1]
    ours = train(lazy(copies(start), polyopt.Lion(), master_weights=True), 6, sparse=True)
    wide = train(lazy([start[0].detach().float()], polyopt.Lion()), 6, sparse=True)
    assert_same(ours.state[parameters_of(ours)[0]]["master_param"], parameters_of(wide)[0])


@every_engine
def test_many_small_tables_step_as_each_would_alone(engine):
    def tables():
        return parameters([(9, 4), (5, 4), (6, 3)]) + parameters([(7, 4)] * 3, torch.bfloat16)

    def build(params):
        return lazy(params, polyopt.NAdam(lr=0.05), master_weights=True, engine=engine)

    together, alone = build(tables()), [build([table]) for table in tables()]
    for step, grads in enumerate(problems.gradients(4, [table.shape for table in tables()])):
        for params in (parameters_of(together), [parameters_of(each)[0] for each in alone]):
            give_gradients(params, grads, step, sparse=True)
            params[-1].grad = params[-1].grad if step else None  # It stays one step behind.
        for optimizer in (together, *alone):
            optimizer.step()
    for table, other in zip(parameters_of(together), alone, strict=True):
        (twin,) = parameters_of(other)
        assert_same((table, together.state[table]), (twin, other.state[twin]))


def test_single_elements_may_be_sparse():
    ours, native = polyopt_torch.SparseAdam(parameters()), torch.optim.SparseAdam(parameters())
    for optimizer in (ours, native):
        for param in parameters_of(optimizer):
            param.grad = param.detach().relu().to_sparse()
        optimizer.param_groups[0]["lr"] = 0.1
        optimizer.step()
    assert_close_runs(ours, native, parameters())


def test_a_rule_that_relates_rows_cannot_be_lazy():
    with pytest.raises(ValueError, match="needs an elementwise rule"):
        look_up(lazy(parameters()[:1], polyopt.Lamb()), True)


def ragged_tables(dtype=torch.float32):
    return parameters([(9, 4), (50, 37), (6,), (7, 2, 3), (5, 1), (300, 1100)], dtype)


def give_rows(params, step):
    """Rows repeat and are not sorted. Some gradients are empty, and some absent."""
    random = torch.Generator().manual_seed(step)
    for number, param in enumerate(params):
        rows = torch.randint(
            len(param), (1, (step + number) % 4 * len(param) // 2), generator=random
        )
        values = torch.randn(rows.numel(), *param.shape[1:], generator=random).to(param.dtype)
        grad = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=True)
        param.grad = None if (step + number) % 5 == 0 else grad


@pytest.mark.parametrize(
    ("dtype", "master_weights"),
    [
        (torch.float32, False),
        (torch.float64, False),
        (torch.bfloat16, False),
        (torch.float16, True),
    ],
)
def test_rows_updated_in_place_have_the_bits_of_rows_copied_out(dtype, master_weights, monkeypatch):
    def run(threads):
        params = ragged_tables(dtype) + parameters([(8, 4)])
        groups = [
            {"params": params[:2], "sparse": "lazy", "lr": 0.01},
            {"params": params[2:], "sparse": "lazy"},
        ]
        settings = {"master_weights": master_weights, "rounding": "nearest"}
        optimizer = Optimizer(groups, polyopt.NAdam(lr=0.05), threads=threads, **settings)
        for step in range(7):
            give_rows(params, step)
            if step == 4:
                params[0].grad = params[0].grad.to_dense()
            optimizer.param_groups[1]["lr"] *= 0.9
            optimizer.step()
        return optimizer

    with monkeypatch.context() as patch:
        patch.delattr("polyopt.runtime.sparse._excerpt")
        in_place = run(threads=3)
    monkeypatch.setattr(TorchBackend, "host_rows", lambda self, grads: None)
    assert_same_runs(in_place, run(threads=1))


@pytest.mark.parametrize("cls", ["SparseAdam", "SGD", "Adagrad"])
def test_a_table_costs_two_operations_and_no_python_call(cls):
    def cost(count):
        params = parameters([(9, 4)] * count)
        optimizer = getattr(polyopt_torch, cls)(params)
        for param in params:
            torch.nn.functional.embedding(
                torch.tensor([3, 1, 3]), param, sparse=True
            ).sum().backward()
        for _ in range(3):
            optimizer.step()
        calls = []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        optimizer.step()
        sys.setprofile(None)
        with torch.profiler.profile() as profile:
            optimizer.step()
        names = [event.name for event in profile.events()]
        engines = [code for code in calls if "engines" in code.co_filename]
        return len(engines), sum(name.startswith("aten::") for name in names)

    (few_calls, few), (many_calls, many) = cost(4), cost(44)
    assert many_calls == few_calls
    assert many - few <= 2 * 40


@pytest.mark.parametrize("row", [9, -1, 2**40])
def test_a_row_outside_its_table_stops_the_whole_step(row):
    params = parameters([(9, 4)] * 3)
    optimizer = polyopt_torch.SparseAdam(params, lr=0.1)
    for step in range(3):
        give_rows(params, step)
        optimizer.step()
    before = copy.deepcopy(optimizer)
    params[1].grad._indices()[0, -1] = row
    with pytest.raises(IndexError, match=f"parameter '1' has row {row},"):
        optimizer.step()
    assert_same_runs(optimizer, before)


def transposed(param):
    param.data = param.data.T.contiguous().T


def moved(param):
    param.data = param.data.clone()


def upcast(param):
    param.data, param.grad = param.data.double(), param.grad.double()


def with_strided_values(param):
    values = param.grad._values().T.contiguous().T
    param.grad = torch.sparse_coo_tensor(
        param.grad._indices(), values, param.shape, check_invariants=True
    )


def with_its_own_rows_as_gradient(param):
    rows = torch.tensor([[1, 2, 3]])
    param.grad = torch.sparse_coo_tensor(rows, param.data[:3], param.shape, check_invariants=True)


@pytest.mark.parametrize(
    "change", [transposed, moved, upcast, with_strided_values, with_its_own_rows_as_gradient]
)
def test_a_table_may_change_between_steps(change):
    runs = []
    for engine in ("fused", "eager"):
        params = parameters([(9, 4)] * 2)
        runs.append(lazy(params, polyopt.SGD(lr=0.5, momentum=0.5), engine=engine))
        for step in (1, 2, 1):
            give_rows(params, step)
            if step == 2:
                change(params[0])
            runs[-1].step()
    assert_same_runs(*runs)


def test_a_copy_of_the_optimizer_writes_its_own_tables():
    original = look_up(polyopt_torch.SparseAdam(parameters()[:1]), True)
    first, second = copy.deepcopy(original), copy.deepcopy(original)
    look_up(first, True)
    assert_same_runs(original, second)
    assert_same_runs(look_up(original, True), first)
