"""What a record sees of unusual models, and that it leaves them as they are."""

import copy
import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import polyopt_torch
from command_line import diff, polyopt
from polyopt.checkpoint import run_record
from polyopt.testing import assert_same_run

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
FIXTURE = Path(__file__).parents[1] / "fixtures/record-format-2"


def network(*middle):
    """Its numbers come from no random generator, so that it can be the fixture."""
    model = nn.Sequential(nn.Linear(3, 8, bias=False), *middle, nn.Linear(8, 4))
    for param in model.parameters():
        param.data = torch.arange(1.0, param.numel() + 1).square().sin().view(param.shape)
    return model


def usual(momentum=0.1, approximate="none"):
    return network(nn.BatchNorm1d(8, momentum=momentum), nn.GELU(approximate))


def recorded(folder, model, call=None, between=lambda: None, scale=1, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with polyopt_torch.record(model, optimizer, folder):
        for step in range(2):
            between()
            optimizer.zero_grad()
            logits = (call or model)((torch.arange(18.0) + step).square().cos().view(6, 3))
            loss = nn.functional.cross_entropy(logits, torch.arange(6) % 4, **options)
            (scale * loss).backward()
            optimizer.step()
    return folder


def kinds(*paths):
    return [each["kind"] for each in diff(*paths)["causes"]]


def trained(folder, model, loss, steps=2):
    """`loss` is given the model and the step's batch."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with polyopt_torch.record(model, optimizer, folder):
        for step in range(steps):
            optimizer.zero_grad()
            loss(model, (torch.arange(18.0) + step).square().cos().view(6, 3)).backward()
            optimizer.step()
    return folder


def test_the_last_activation_may_be_in_the_loss():
    def run(folder, last, loss):
        wanted = torch.eye(6, 4)
        return trained(folder, nn.Sequential(*network(), last), lambda m, x: loss(m(x), wanted))

    sigmoid = run("a", nn.Sigmoid(), nn.functional.binary_cross_entropy)
    assert_same_run(sigmoid, run("b", nn.Identity(), nn.BCEWithLogitsLoss()))
    assert kinds("b", run("c", nn.Sigmoid(), nn.BCEWithLogitsLoss())) == ["activation"]


def test_a_momentum_in_float32_is_the_same():
    assert_same_run(FIXTURE, recorded("a", usual(momentum=float(np.float32(0.1)))))


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"ignore_index": 0}, "ignore_index"), ({"label_smoothing": 0.1}, "label_smoothing")],
)
def test_a_cross_entropy_over_the_channels(options, kind):
    def run(folder, **options):
        torch.manual_seed(0)
        labels, loss = torch.arange(6).view(2, 3, 1) % 4, nn.CrossEntropyLoss(**options)
        return trained(folder, nn.Conv2d(3, 4, 1), lambda m, x: loss(m(x.view(2, 3, 3, 1)), labels))

    assert kinds(run("a"), run("b", **options)) == [kind]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.one, self.other = nn.Linear(3, 8), nn.Linear(8, 4), nn.Linear(8, 5)

    def forward(self, x):
        x = self.body(x).tanh()
        return self.one(x), self.other(x)


def test_the_head_whose_loss_has_another_weight_is_the_one_that_is_blamed():
    def run(folder, *weights):
        def loss(model, x):
            return sum(a * y.square().mean() for a, y in zip(weights, model(x), strict=True))

        return trained(folder, TwoHeads(), loss)

    for weights, found in (((0.5, 1), ("loss", None)), ((1, 0.5), ("auxiliary_loss", "other"))):
        causes = diff(run("a", 1, 1), run("b", *weights))["causes"]
        assert [(x["kind"], x["layer"]) for x in causes] == [found]


def test_one_round_norm_after_the_runs_have_diverged_is_no_clipping():
    def loss(model, x):
        found = model(x).square().mean()
        grads = torch.autograd.grad(found, list(model.parameters()), retain_graph=True)
        size = float(torch.cat([each.ravel() for each in grads]).norm())
        return found * next(norms) / size

    norms = iter([0.0123, 0.0234, 0.0345, 0.0456, 0.0123, 0.0234, 0.0345, 0.02 * 2])
    runs = [trained(x, network(f), loss, 4) for x, f in (("a", nn.Tanh()), ("b", nn.ReLU()))]
    assert kinds(*runs) == ["activation"]


def test_the_verdict_names_a_padding_idx_that_no_batch_had():
    def run(folder, index):
        torch.manual_seed(0)
        model = nn.Embedding(7, 3, index)
        model.weight.data[0] = 0
        return trained(folder, model, lambda m, x: (m(torch.arange(1, 7)) - x).square().sum())

    found = diff(run("a", 0), run("b", None))
    assert (found["verdict"], "padding_idx differs" in found["scope"]) == ("equivalent", True)


def test_the_second_format_opens():
    assert_same_run(FIXTURE, recorded("a", usual()))
    assert kinds(FIXTURE, recorded("a", usual(momentum=0.9))) == ["batch_norm_momentum"]
    assert kinds(FIXTURE, recorded("a", usual(approximate="tanh"))) == ["activation"]
    assert kinds(FIXTURE, recorded("a", usual(), label_smoothing=0.1)) == ["label_smoothing"]


def edited_fixture(edit):
    """The first version of a checkpoint's file has no checksums."""
    folder = shutil.copytree(FIXTURE, Path("edited"))
    for path in folder.iterdir():
        with safetensors.safe_open(path, "numpy") as file:
            saved = json.loads(file.metadata()["polyopt_record"]) | {"format": 1}
        arrays = {key: x.copy() for key, x in safetensors.numpy.load_file(path).items()}
        edit(saved["record"], arrays)
        safetensors.numpy.save_file(arrays, path, {"polyopt_record": json.dumps(saved)})
    return folder


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda call, arrays: call["output"].update(shape=[10**30]), "do not fit their shapes"),
        (lambda call, arrays: call["output"].update(shape=[0]), "shape"),
        (lambda call, arrays: call.update(layer=3), "layer must be"),
        (lambda call, arrays: arrays.pop("activations"), "which the file lacks"),
    ],
)
def test_damaged_activations_are_refused(edit, words):
    folder = edited_fixture(lambda x, arrays: [edit(y, arrays) for y in x["model"]["calls"][:1]])
    assert words in polyopt("diff", folder, FIXTURE, status=2)


def test_buffers_beside_the_first_format_are_inconclusive():
    found = diff(edited_fixture(lambda record, arrays: record.update(format=1)), FIXTURE)
    assert (found["verdict"], "has buffers" in found["notes"][0]) == ("inconclusive", True)


class Average(nn.Module):
    def __init__(self, rate=0.1, start=0.0):
        super().__init__()
        self.rate, self.mean = rate, nn.Buffer(torch.full((8,), start))
        self.seen = nn.Buffer(torch.zeros(0))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0), self.rate)
        if self.rate > 0.5:
            self.seen = torch.cat([self.seen, x.detach()[0]])
        return x


def test_a_buffer_that_no_loss_reads():
    first = recorded("a", network(Average()))
    assert_same_run(first, recorded("b", network(Average())))
    for layer, stage in ((Average(rate=0.101), "forward"), (Average(start=1e-3), "start")):
        (cause,) = diff(first, recorded("b", network(layer)))["causes"]
        assert (cause["kind"], cause["stage"], cause["tensors"]) == ("buffers", stage, ["1.mean"])


def test_a_buffer_that_grows_is_left_out():
    assert run_record.read(recorded("a", network(Average(rate=0.9)))).count == 2
    assert kinds("a", "a") == []


def test_a_factor_is_advised_only_where_it_closes_the_gap():
    def blank():
        model = usual()
        model[-1].weight.data.zero_()
        model[-1].bias.data.zero_()
        return model

    (cause,) = diff(recorded("a", blank()), recorded("b", blank(), label_smoothing=0.1))["causes"]
    assert ("smoothing" in cause["fix"], "Divide" in cause["fix"]) == (True, False)
    (cause,) = diff(FIXTURE, recorded("b", usual(), scale=1.11))["causes"]
    assert "Divide B's loss by 1.11:" in cause["fix"]
    weights = torch.tensor([1, 1, 1, 1.1])
    assert kinds(FIXTURE, recorded("b", usual(), scale=1.11, weight=weights)) == ["loss"]


def test_a_factor_on_a_branch_that_starts_at_zero():
    class Adapter(nn.Linear):
        def forward(self, x):
            return x + self.alpha * self.up(super().forward(x))

    def run(folder, alpha):
        adapter = Adapter(8, 2, bias=False)
        adapter.up, adapter.alpha = nn.Linear(2, 8, bias=False), alpha
        model = network(adapter).requires_grad_(False)
        adapter.requires_grad_().up.weight.data.zero_()
        return recorded(folder, model)

    (cause,) = diff(run("a", 1), run("b", 2))["causes"]
    assert (cause["kind"], cause["layer"]) == ("model", "1.up")


@pytest.mark.parametrize("names", [("early", "late"), ("late", "early")])
def test_fresh_norms_are_paired_by_their_gradients(names):
    class Norms(nn.ModuleDict):
        def forward(self, x):
            return self[self.order[1]](self[self.order[0]](x).sin())

    def run(folder, names, order):
        norms = Norms({name: nn.LayerNorm(8) for name in names})
        norms.order = order
        return recorded(folder, network(norms))

    assert_same_run(run("a", ("n1", "n2"), ("n1", "n2")), run("b", names, ("early", "late")))


def test_an_evaluation_a_copy_and_a_pickle_between_steps():
    model, plain = usual(), torch.autograd.backward

    def between():
        model.eval()(torch.ones(2, 3))
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            other.train()(torch.eye(3))
        model.train()

    found = diff(FIXTURE, recorded("a", model, between=between))
    assert (found["verdict"], found["notes"]) == ("equivalent", [])
    assert torch.autograd.backward is plain


def test_an_encoder_keeps_its_fast_path():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model, outputs = network(encoder), []

    def evaluate():
        with torch.no_grad():
            outputs.append(model.eval()(torch.arange(30.0).view(2, 5, 3)))
        model.train()

    evaluate()
    first = next(run_record.read(recorded("a", model, between=evaluate)).steps())
    assert torch.equal(outputs[0], outputs[1])
    assert "1.linear1" in [each.layer for each in first.model.calls]


class Applied(nn.Sequential):
    def forward(self, x):  # torch compiles none of its own classes' code.
        return self[0](x)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("how", ["whole", "in place", "function"])
def test_a_compiled_model_shows_its_settings_and_is_compiled_once(how):
    def run(folder, model):
        graphs = []
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        torch.compiler.reset()
        if how == "function":
            recorded(folder, model, torch.compile(lambda x: model(x), **options))
        elif how == "whole":
            recorded(folder, torch.compile(model, **options))
        else:
            model[2] = Applied(model[2])
            model[2].compile(**options)
            recorded(folder, model)
        assert len(graphs) <= 1
        return folder

    assert_same_run(FIXTURE, run("a", usual()))
    assert kinds(FIXTURE, run("a", usual(approximate="tanh"))) == ["activation"]


def in_paddle(folder, how):
    import paddle

    import polyopt_paddle

    paddle.seed(0)
    nn = paddle.nn
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1D(8), nn.ReLU(), nn.Linear(8, 4))
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())

    def loss(x):
        return model(x).square().mean()

    if how in ("whole", "traced"):
        loss = paddle.jit.to_static(loss, full_graph=how == "whole", backend=None)
    elif how == "layer":
        paddle.jit.to_static(model[0], full_graph=True, backend=None)
    with warnings.catch_warnings(), polyopt_paddle.record(model, optimizer, folder):
        warnings.filterwarnings("error", "The record ends")
        for _ in range(2):
            optimizer.clear_grad()
            loss(paddle.randn([6, 3])).backward()
            optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["whole", "traced", "layer"])
def test_paddles_static_functions(workers, tmp_path, how):
    for each in (None, how):
        workers["paddle"].call(in_paddle, tmp_path / str(each), each)
    found = diff(tmp_path / "None", tmp_path / how)
    assert (found["verdict"], found["steps"]) == ("equivalent", 2)
    assert all(found["curves"]["losses"])


def in_a_training_cell(folder):
    import mindspore

    import polyopt_mindspore

    polyopt_mindspore.backend.device()
    nn = mindspore.nn
    model = nn.SequentialCell(nn.Dense(3, 8), nn.ReLU(), nn.Dense(8, 4))
    optimizer = nn.SGD(model.trainable_params(), 0.1)
    step = nn.TrainOneStepCell(nn.WithLossCell(model, nn.MSELoss()), optimizer).set_train()
    x, y = (mindspore.Tensor(np.ones((6, n), "f")) for n in (3, 4))
    with polyopt_mindspore.record(model, optimizer, folder):
        losses = [float(step(x, y)) for _ in range(2)]
    return losses, "__call__" in vars(nn.Dense)


@pytest.mark.slow
def test_mindspores_training_cell(workers, tmp_path):
    losses, is_changed = workers["mindspore"].call(in_a_training_cell, tmp_path / "a")
    steps = [each.model for each in run_record.read(tmp_path / "a").steps()]
    assert ([x.losses for x in steps], is_changed) == ([[x] for x in losses], False)
    assert [x.layer for x in steps[0].calls if x.gradient] == ["0", "1", "2", ""]
