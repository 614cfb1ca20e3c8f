"""A lazy run goes on lazily, or is refused where the new model's gradients are of another kind."""

import warnings

import numpy as np
import pytest
import stock_layers
from sides import side_of

import polyopt
from command_line import polyopt as command
from command_line import verify
from polyopt import CheckpointError
from polyopt.frameworks.files import write
from problems import drift

START = np.random.default_rng(0).standard_normal((16, 4), np.float32)
SPARSE, DENSE = "nn.Embedding(16, 4, sparse=True)", "nn.Embedding(16, 4)"
LOOKUP = "a cell of the user's own"  # Only a step shows what kind of gradients it gives.
LAZY_ADAM = {"optimizer": "paddle.Adam", "set": {"lazy_mode": True}}


def build(framework, layer):
    if layer != LOOKUP:
        return stock_layers.build(framework, layer)
    mindspore, model = side_of(framework).mindspore, stock_layers.build(framework, "None")

    class Lookup(mindspore.nn.Cell):
        def construct(self, words):
            return mindspore.ops.gather(self.weight, words, 0)

    lookup = Lookup()
    lookup.weight = mindspore.Parameter(mindspore.Tensor(START))
    del model.it
    model.it = lookup
    return model


def step_on_rows(framework, model, optimizer, step):
    library, rows = getattr(side_of(framework), framework), np.arange(3) * 5 + step % 4
    if framework == "mindspore":
        words = library.Tensor(rows.astype(np.int32))
        optimizer(library.grad(lambda: (model.it(words) ** 2).sum(), None, optimizer.parameters)())
        return
    (optimizer.zero_grad if framework == "torch" else optimizer.clear_grad)()
    (model.it(library.tensor(rows)) ** 2).sum().backward()
    optimizer.step()


def run(framework, layer, steps, source=None, folder=None, native=False, **options):
    """Return the table after the steps. `source` is a checkpoint, or a conversion's code."""
    side, model = side_of(framework), build(framework, layer)
    (table,) = params = stock_layers.trained(framework, model)
    if isinstance(source, str):
        exec(source, scope := {"model": model})
        optimizer = scope["optimizer"]
    elif source and not native:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", polyopt.MigrationWarning)
            optimizer = side.adapter.resume(source, model, **options)
    elif native and framework == "paddle":
        # For a sparse gradient, the bias correction of Paddle's own class is one step ahead.
        family = side.adapter if layer == SPARSE else side.paddle.optimizer
        optimizer = family.Adam(parameters=params, lazy_mode=True)
    elif native:
        name = {"torch": "SparseAdam", "mindspore": "LazyAdam"}[framework]
        optimizer = side.native(params, name, {})
    else:
        optimizer = side.adapter.Optimizer([{"params": params, "sparse": "lazy"}], polyopt.Adam())
    if source is None:
        side.write(table, START)
    elif native:
        side.adapter.restore(source, model, optimizer)
    for step in steps:
        step_on_rows(framework, model, optimizer, step)
    if folder:
        side.save(folder, model, optimizer)
        side.adapter.export(model, optimizer).save(folder.with_suffix(".safetensors"))
    return side.read(table)


@pytest.fixture(scope="module")
def saved(workers, tmp_path_factory):
    """For each source and route: the checkpoint after 4 steps, the table then, and after 8."""
    found = {}
    for name in ("torch", "paddle"):
        folder, native = tmp_path_factory.mktemp(name), name == "torch"
        middle = workers[name].call(run, name, SPARSE, range(4), folder=folder, native=native)
        end = workers[name].call(run, name, SPARSE, range(8), native=native)
        told = {"set": {"learning_rate": 1e-3}, "sparse_gradients": "it"}
        told = {"layer": {"it": "embedding"}} if native else told
        found[name, "files"] = polyopt.load(folder, **told), middle, end
        found[name, "live"] = polyopt.load(folder.with_suffix(".safetensors")), middle, end
    return found


@pytest.mark.parametrize("route", ["live", "files"])
@pytest.mark.parametrize(("source", "target"), [("torch", "paddle"), ("paddle", "torch")])
def test_sparse_gradients_go_on_and_dense_ones_are_refused(
    workers, saved, tmp_path, source, target, route
):
    checkpoint, middle, end = saved[source, route]
    code = polyopt.convert(checkpoint, target, tmp_path / "out")["code"]
    for given, refusal in ((checkpoint, CheckpointError), (code, AssertionError)):
        found = workers[target].call(run, target, SPARSE, range(4, 8), given)
        assert drift([found], [end], [middle]) < 1e-4
        with pytest.raises(refusal, match=r"it\.weight.*sparse"):
            workers[target].call(run, target, DENSE, range(4, 8), given)
    found = workers[target].call(run, target, DENSE, range(4, 8), checkpoint, without=["lazy_rows"])
    assert drift([found], [end], [middle]) > 0.1


@pytest.mark.parametrize("route", ["live", "files"])
@pytest.mark.parametrize("source", ["torch", "paddle"])
def test_mindspore_gives_dense_gradients(workers, saved, tmp_path, source, route):
    checkpoint, go_on = saved[source, route][0], workers["mindspore"].call
    with pytest.raises(CheckpointError, match=r"gives dense ones.*without=\['lazy_rows'\]"):
        go_on(run, "mindspore", DENSE, (), checkpoint)
    with pytest.raises(ValueError, match=r"this gradient is dense.*without=\['lazy_rows'\]"):
        go_on(run, "mindspore", LOOKUP, range(4, 5), checkpoint)
    go_on(run, "mindspore", LOOKUP, range(4, 5), checkpoint, without=["lazy_rows"])
    with pytest.raises(CheckpointError, match=r"dense gradients.*without=\['lazy_rows'\]"):
        polyopt.convert(checkpoint, "mindspore", tmp_path / "out")
    report = polyopt.convert(checkpoint, "mindspore", tmp_path / "out", without=["lazy_rows"])
    assert report["verdict"] == "approximate"


def test_mindspores_files_say_that_a_group_is_lazy(workers, tmp_path):
    (folder := tmp_path / "run").mkdir()
    workers["mindspore"].call(run, "mindspore", LOOKUP, range(1), folder=folder)
    assert polyopt.load(folder).groups[0].lazy


def test_a_native_class_does_not_check_its_gradients(workers, saved):
    with pytest.raises(CheckpointError, match="nothing shows that this model gives sparse"):
        workers["mindspore"].call(
            run, "mindspore", LOOKUP, (), saved["torch", "live"][0], native=True
        )


def test_a_lazy_class_that_had_dense_gradients_needs_dense_ones(workers, tmp_path):
    (folder := tmp_path / "run").mkdir()
    train = workers["mindspore"].call
    middle = train(run, "mindspore", DENSE, range(4), folder=folder, native=True)
    end = train(run, "mindspore", DENSE, range(8), native=True)
    checkpoint = polyopt.load(tmp_path / "run.safetensors")
    found = workers["torch"].call(run, "torch", DENSE, range(4, 8), checkpoint)
    assert drift([found], [end], [middle]) < 1e-4
    with pytest.raises(CheckpointError, match="had dense gradients and this model gives sparse"):
        workers["torch"].call(run, "torch", SPARSE, (), checkpoint)


@pytest.mark.parametrize(
    ("source", "layer", "answer"),
    [("paddle", SPARSE, "it"), ("paddle", DENSE, "none"), ("mindspore", DENSE, "none")],
)
def test_the_user_says_what_the_files_do_not(workers, tmp_path, source, layer, answer):
    (folder := tmp_path / "run").mkdir()
    middle = workers[source].call(run, source, layer, range(4), folder=folder, native=True)
    end = workers[source].call(run, source, layer, range(8), native=True)
    told = LAZY_ADAM if source == "paddle" else {"optimizer": "mindspore.LazyAdam"}
    silent, go_on = polyopt.load(folder, **told), workers["torch"].call
    asks = r"it\.weight.*polyopt\.load\(\.\.\., sparse_gradients='none'\)"
    with pytest.raises(CheckpointError, match=asks):
        polyopt.convert(silent, "torch", tmp_path / "out")
    with pytest.raises(CheckpointError, match=asks):
        go_on(run, "torch", layer, (), silent)
    assert polyopt.convert(silent, source, tmp_path / "same")["verdict"] == "equivalent"
    silent.save(tmp_path / "silent.safetensors")

    stated = polyopt.load(folder, **told, sparse_gradients=answer)
    for given, refusal in (
        (stated, CheckpointError),
        (polyopt.convert(stated, "torch", tmp_path / "out")["code"], AssertionError),
        (polyopt.load(tmp_path / "silent.safetensors", sparse_gradients=answer), CheckpointError),
        (polyopt.load(tmp_path / "run.safetensors"), CheckpointError),  # `export` wrote this.
    ):
        assert drift([go_on(run, "torch", layer, range(4, 8), given)], [end], [middle]) < 1e-4
        with pytest.raises(refusal, match=r"it\.weight.*sparse"):
            go_on(run, "torch", DENSE if layer == SPARSE else SPARSE, (), given)
    # The report remembers the answer for the way back.
    back = polyopt.convert(polyopt.load(tmp_path / "out"), source, tmp_path / "back")["code"]
    found = workers[source].call(run, source, layer, range(4, 8), back)
    assert drift([found], [end], [middle]) < 1e-4


@pytest.mark.slow
def test_the_command_takes_the_answer(workers, tmp_path):
    (folder := tmp_path / "run").mkdir()
    workers["paddle"].call(run, "paddle", DENSE, range(4), folder=folder, native=True)
    words = "convert", folder, "--to", "torch", "-o", tmp_path / "out", "--optimizer", "paddle.Adam"
    refusal = command(*words, "--sparse-gradients", "none", status=2)
    assert "without lazy updates" in refusal
    words += "--set", "lazy_mode=True"
    assert "--sparse-gradients 'none'" in command(*words, status=2)
    assert "matches no tensor" in command(*words, "--sparse-gradients", "other", status=2)
    command(*words, "--sparse-gradients", "none")
    assert verify(tmp_path / "out")["verdict"] == "equivalent"


def test_an_answer_must_agree_with_what_was_saved(saved, tmp_path):
    saved["torch", "live"][0].save(tmp_path / "run.safetensors")
    with pytest.raises(CheckpointError, match=r"'it\.weight' had sparse gradients, but"):
        polyopt.load(tmp_path / "run.safetensors", sparse_gradients="none")


def test_files_may_hide_an_embedding_and_a_live_model_does_not(workers, tmp_path):
    (folder := tmp_path / "run").mkdir()
    named = "nn.Embedding(16, 4, weight_attr='words')"  # Only a generated name shows the layer.
    workers["paddle"].call(run, "paddle", named, range(1), folder=folder, native=True)
    write("torch", fresh := tmp_path / "fresh.pt", {"it.weight": START}, None, None)
    with pytest.raises(CheckpointError, match="sparse_gradients="):
        polyopt.convert(polyopt.load(folder, **LAZY_ADAM), "torch", tmp_path / "a", template=fresh)

    workers["paddle"].call(export_lazy_rnn, tmp_path / "rnn.safetensors")
    report = polyopt.convert(polyopt.load(tmp_path / "rnn.safetensors"), "torch", tmp_path / "b")
    assert report["verdict"] == "equivalent"


def export_lazy_rnn(path):
    side, model = side_of("paddle"), stock_layers.build("paddle", "nn.SimpleRNNCell(3, 4)")
    optimizer = side.native(model.parameters(), "Adam", {"lazy_mode": True})
    side.adapter.export(model, optimizer).save(path)


def test_mindspores_lookup_tells_only_that_it_is_dense(workers, tmp_path):
    (folder := tmp_path / "run").mkdir()
    dense = "nn.EmbeddingLookup(16, 4, target='DEVICE', sparse=False)"
    for layer, known in (("nn.EmbeddingLookup(16, 4)", {}), (dense, {"it.weight": False})):
        workers["mindspore"].call(run, "mindspore", layer, (), folder=folder)
        assert polyopt.load(tmp_path / "run.safetensors").sparse_gradients == known
