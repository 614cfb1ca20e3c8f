"""SelectedRows gradients, from `Embedding(sparse=True)`."""

import tracemalloc

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle_runs import Net, assert_follows, assert_identical, tensor, train, values

import polyopt
import polyopt_paddle
from conformance.references.paddle_transcriptions import adam
from polyopt.frameworks.paddle.optimizers import DIALECTS
from polyopt_paddle import Optimizer
from problems import weights

every_engine = pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
(TABLE,) = weights([(10, 4)])
LOOKUPS = [[1, 2, 2, 7], [2, 3], [7, 7, 7, 1], [9], [1, 2]]


def embedding(sparse=True, dtype="float32"):
    layer = nn.Embedding(10, 4, sparse=sparse)
    layer.weight.set_value(TABLE)
    layer.to(dtype=dtype)
    return layer


def look_up(layer, optimizer):
    """Each row's gradient is the number of times that it was looked up, times (1, 2, 3, 4)."""
    for rows in LOOKUPS:
        (layer(tensor(rows)).astype("float32") * paddle.arange(1.0, 5.0)).sum().backward()
        assert layer.weight.grad.is_selected_rows() == layer._sparse
        optimizer.step()
        optimizer.clear_grad()
    return values(layer.parameters())


@pytest.mark.parametrize("name", DIALECTS)
def test_a_sparse_gradient_acts_as_the_dense_one_does_on_the_native_class(name):
    sparse, dense = embedding(), embedding(sparse=False)
    lr = 1.0 if name == "Adadelta" else 0.1
    found = look_up(sparse, getattr(polyopt_paddle, name)(lr, parameters=sparse.parameters()))
    expected = look_up(dense, getattr(paddle.optimizer, name)(lr, parameters=dense.parameters()))
    assert_follows(found, expected, [TABLE], 2e-5)


@every_engine
@pytest.mark.parametrize(
    "clip",
    [nn.ClipGradByGlobalNorm(0.1), nn.ClipGradByNorm(0.1), nn.ClipGradByValue(0.01)],
    ids=lambda clip: type(clip).__name__,
)
def test_with_clipping_and_decay(clip, engine):
    results = []
    for sparse in (True, False):
        model, rule = Net(sparse=sparse), polyopt.Lamb(lr=0.05, eps=1e-3)
        optimizer = Optimizer(model.parameters(), rule, grad_clip=clip, engine=engine)
        results.append(train(model, optimizer, range(5)))
    assert_follows(*results, model.first_weights())


def lazy_adam(table):
    table = table.astype(np.float64)
    state = {"moment1": np.zeros_like(table), "moment2": np.zeros_like(table)}
    for t, lookups in enumerate(LOOKUPS, 1):
        rows, counts = np.unique(lookups, return_counts=True)
        seen = {key: value[rows] for key, value in state.items()}
        table[rows] = adam(seen, table[rows], np.outer(counts, [1, 2, 3, 4]), t, 0.1)
        for key, value in state.items():
            value[rows] = seen[key]
    return table


def lazily(layer, rule, **options):
    return Optimizer([{"params": layer.parameters(), "sparse": "lazy"}], rule, **options)


@pytest.mark.parametrize(
    "build",
    [
        lambda layer: polyopt_paddle.Adam(0.1, parameters=layer.parameters(), lazy_mode=True),
        lambda layer: polyopt_paddle.AdamW(
            0.1, parameters=[{"params": layer.parameters(), "lazy_mode": True}], weight_decay=0
        ),
        lambda layer: lazily(layer, polyopt.Adam(lr=0.1)),
        lambda layer: lazily(layer, polyopt.Adam(lr=0.1), engine="eager"),
    ],
)
def test_lazy_mode_updates_only_the_rows_seen(build):
    layer = embedding()
    assert_follows(look_up(layer, build(layer)), [lazy_adam(TABLE)], [TABLE])


def test_lazy_mode_with_master_weights():
    layer = embedding(dtype="bfloat16")
    (start,) = values(layer.parameters())
    optimizer = lazily(layer, polyopt.Adam(lr=0.1), master_weights=True)
    found = look_up(layer, optimizer)
    masters = values(optimizer.state_dict()["master_weights"].values())
    assert_follows(masters, [lazy_adam(start)], [start.astype(np.float64)])
    assert_identical(found, [masters[0].astype(start.dtype)])


def test_a_lazy_step_makes_nothing_the_size_of_the_table(monkeypatch):
    layer = nn.Embedding(100_000, 8, sparse=True)
    optimizer = lazily(layer, polyopt.AdamW())
    look = tensor([5, 99_999, 5])
    layer(look).sum().backward()
    optimizer.step()
    # Decay and momentum would change every row that a dense step visited.
    before = layer.weight.numpy()
    optimizer.clear_grad()
    layer(look).sum().backward()
    shapes, empty = [], paddle.empty
    monkeypatch.setattr(
        paddle, "empty", lambda shape, *a, **k: shapes.append(shape) or empty(shape, *a, **k)
    )
    tracemalloc.start()
    optimizer.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < before.nbytes / 20
    assert [100_000, 8] not in shapes
    assert np.flatnonzero((layer.weight.numpy() != before).any(axis=1)).tolist() == [5, 99_999]


def test_lazy_mode_needs_an_elementwise_rule():
    layer = embedding()
    with pytest.raises(ValueError, match="elementwise"):
        look_up(layer, lazily(layer, polyopt.Lamb()))
    assert_identical(values(layer.parameters()), [TABLE])
