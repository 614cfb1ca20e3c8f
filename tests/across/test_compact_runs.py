"""Runs with compact state have the same bits in every framework, and keep them when they move."""

import functools

import numpy as np
import pytest
from compact_runs import GRADIENTS, RATE, RULE, SHAPES, START, opened, train
from sides import FRAMEWORKS

import polyopt
from command_line import verify
from polyopt.model.arrays import numpy_dtype
from problems import drift, rate_factor

FIRST, SECOND, WHOLE = range(4), range(4, 8), range(8)
FORMS = [("float32", "int8"), ("float32", "bfloat16"), ("bfloat16", "int8")]
each_form = pytest.mark.parametrize(("dtype", "state_dtype"), FORMS)
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def settings(state_dtype):
    return {"state_dtype": state_dtype, "rounding": "stochastic", "seed": 7}


@functools.cache
def under_numpy(dtype, state_dtype, rule=RULE):
    params = [each.astype(numpy_dtype(dtype)) for each in START.values()]
    optimizer = polyopt.Optimizer(params, rule, **settings(state_dtype))
    for step in WHOLE:
        optimizer.set(lr=RATE * rate_factor(step))
        optimizer.step([each.astype(numpy_dtype(dtype)) for each in GRADIENTS[step]])
    return {name: x.astype(np.float32) for name, x in zip(SHAPES, params, strict=True)}


def assert_same(found, expected, names=SHAPES):
    for name in names:
        np.testing.assert_array_equal(found[name], expected[name], name)


def distance(found, expected):
    return drift(*([each[name] for name in SHAPES] for each in (found, expected, START)))


@pytest.fixture(scope="module")
def halfway(workers, tmp_path_factory):
    @functools.cache
    def saved(framework, dtype, state_dtype):
        folder = tmp_path_factory.mktemp("halfway")
        how = settings(state_dtype) if state_dtype else {}
        workers[framework].call(train, framework, FIRST, dtype, save=folder, **how)
        return folder

    return saved


@each_form
@each_framework
@pytest.mark.parametrize("engine", ["fused", "foreach"])
@pytest.mark.slow(keep=5)
def test_a_fresh_run_has_the_same_bits(workers, framework, engine, dtype, state_dtype):
    # A framework's own square root may be off in its last bit. Adamax takes none.
    rule = RULE if engine == "fused" else polyopt.Adamax()
    how = settings(state_dtype) | {"engine": engine, "rule": rule}
    found = workers[framework].call(train, framework, WHOLE, dtype, **how)
    # Tensors that are not rounded take torch's list operations, which join products and sums.
    plain = engine == "foreach" and dtype == "float32"
    names = [name for name, shape in SHAPES.items() if len(shape) > plain]
    assert_same(found, under_numpy(dtype, state_dtype, rule), names)


@each_framework
@pytest.mark.parametrize(
    "rule", [polyopt.Adafactor(beta1=0.9), polyopt.Lamb()], ids=lambda x: x.name
)
@pytest.mark.slow(keep=2)
def test_int8_under_a_rule_with_sums_stays_fused_with_the_same_bits(workers, framework, rule):
    how = settings("int8") | {"engine": "fused", "rule": rule, "with_model": framework == "paddle"}
    found = workers[framework].call(train, framework, WHOLE, "float32", **how)
    assert_same(found, under_numpy("float32", "int8", rule))


@each_form
@each_framework
def test_a_state_dict_continues_bit_for_bit(workers, halfway, framework, dtype, state_dtype):
    how = settings(state_dtype) | {"seed": 8, "load": halfway(framework, dtype, state_dtype)}
    found = workers[framework].call(train, framework, SECOND, dtype, **how)
    assert_same(found, under_numpy(dtype, state_dtype))


@each_form
@pytest.mark.parametrize(
    ("source", "target"), list(zip(FRAMEWORKS, np.roll(FRAMEWORKS, 1).tolist(), strict=True))
)
def test_a_moved_run_continues_bit_for_bit(
    workers, halfway, tmp_path, source, target, dtype, state_dtype
):
    folder, expected = halfway(source, dtype, state_dtype), under_numpy(dtype, state_dtype)
    assert_same(
        workers[target].call(train, target, SECOND, dtype, source=folder / "run.safetensors"),
        expected,
    )
    template = min((halfway(target, dtype, state_dtype) / "files").iterdir())
    report = polyopt.convert(opened(folder / "files"), target, tmp_path / "out", template=template)
    assert report["target"]["optimizer"] == f"polyopt_{target}.Optimizer"
    assert_same(workers[target].call(train, target, SECOND, dtype, code=report["code"]), expected)
    if (dtype, state_dtype) == FORMS[0]:
        assert verify(tmp_path / "out")["verdict"] == "equivalent"


@each_framework
def test_files_keep_the_compact_form(halfway, framework):
    def sizes(state_dtype):
        folder = halfway(framework, "float32", state_dtype)
        return np.array(
            [
                x.stat().st_size
                for x in (folder / "run.safetensors", max((folder / "files").iterdir()))
            ]
        )

    elements = sum(np.prod(shape) for shape in SHAPES.values() if len(shape) == 2)
    np.testing.assert_allclose((sizes(None) - sizes("int8")) / elements, 8 - 2.125, atol=0.1)
    np.testing.assert_allclose((sizes(None) - sizes("bfloat16")) / elements, 4, atol=0.1)


@each_framework
@pytest.mark.parametrize(
    ("saved", "wanted"),
    [(None, "int8"), (None, "bfloat16"), ("int8", "float32"), ("int8", "bfloat16")],
)
def test_a_state_dict_of_one_form_loads_into_another(workers, halfway, framework, saved, wanted):
    how = {"state_dtype": wanted, "load": halfway(framework, "float32", saved)}
    found = workers[framework].call(train, framework, SECOND, "float32", **how)
    assert 1e-5 < distance(found, under_numpy("float32", "float32")) < 0.05


def test_resume_makes_an_ordinary_run_compact_and_says_so(halfway):
    with pytest.warns(polyopt.MigrationWarning, match="float32 state of .* is rounded to int8"):
        found = train(
            "torch",
            SECOND,
            "float32",
            source=halfway("paddle", "float32", None) / "files",
            state_dtype="int8",
        )
    assert 1e-5 < distance(found, under_numpy("float32", "float32")) < 0.05


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_a_native_class_gets_upcast_state_and_the_report_says_so(
    workers, halfway, tmp_path, state_dtype
):
    run = opened(halfway("paddle", "float32", state_dtype) / "files")
    template = halfway("torch", "float32", None) / "files" / "model.pt"
    report = polyopt.convert(
        run, "torch", tmp_path / "out", template=template, target_optimizer="torch.AdamW"
    )
    assert any(f"{state_dtype} state of" in x and "upcast to float32" in x for x in report["notes"])
    back = polyopt.load(tmp_path / "out")
    for name, state in run.state.items():
        for key, array in state.arrays.items():
            assert back.state[name].arrays[key].dtype == np.float32
            np.testing.assert_array_equal(
                back.state[name].arrays[key], np.asarray(array, np.float32)
            )
    if state_dtype == "int8":
        assert verify(tmp_path / "out")["verdict"] == "equivalent"


def test_a_native_class_takes_stochastic_weights_only_on_request(halfway, tmp_path):
    run = opened(halfway("torch", "bfloat16", "int8") / "files")
    with pytest.raises(polyopt.CheckpointError, match=r"rounds to nearest.*approximate=True"):
        polyopt.convert(run, "torch", tmp_path / "out", target_optimizer="torch.AdamW")
    report = polyopt.convert(
        run, "torch", tmp_path / "out", target_optimizer="torch.AdamW", approximate=True
    )
    assert "stochastically" in report["inexact"][0]
