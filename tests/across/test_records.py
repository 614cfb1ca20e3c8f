"""Records as files, unusual runs, checkpoints, and the command."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import polyopt
import polyopt_torch
from command_line import diff, invoke
from polyopt import CheckpointError
from polyopt.checkpoint import run_record as records
from polyopt.checkpoint.samples import MOST_ELEMENTS, sample
from polyopt.testing import assert_same_run

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/record-format-1"


def small(folder, count=3, **options):
    """Its numbers come from no random generator, so that it can be the fixture."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    for param in model.parameters():
        param.data = torch.linspace(-1, 2, param.numel()).view(param.shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **options)
    with polyopt_torch.record(model, optimizer, folder):
        for step in range(count):
            optimizer.zero_grad()
            model(torch.arange(6.0).view(2, 3).roll(step)).square().mean().backward()
            optimizer.step()
    return model, optimizer


def kinds(*paths):
    return [each["kind"] for each in diff(*paths)["causes"]]


@pytest.mark.parametrize(
    "shape", [(50257, 768), (100, 3000), (77, 77), (5000,), (64, 32, 3, 3), ()]
)
def test_a_sample_is_small_and_follows_a_transpose(shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    assert min(array.size, MOST_ELEMENTS // 8) <= sample(array).size <= MOST_ELEMENTS
    np.testing.assert_array_equal(sample(array.T), sample(array).T)


def test_the_first_format_opens():
    small("same")
    small("other", eps=0.1)
    assert (diff(FIXTURE, "same")["steps"], kinds(FIXTURE, "same"), kinds(FIXTURE, "other")) == (
        3,
        [],
        ["eps"],
    )


def test_the_command():
    small("\x1b[2J", betas=(0.5, 0.999))
    assert invoke("diff", FIXTURE, FIXTURE).exit_code == 0
    done = invoke("diff", FIXTURE, "\x1b[2J", "--plot", "gap.png")
    assert (done.exit_code, "\x1b" in done.stdout, Path("gap.png").exists()) == (1, False, True)
    assert "Give B's torch.AdamW betas=(0.9, 0.999)." in done.stdout
    found = json.loads(invoke("diff", FIXTURE, "\x1b[2J", "--json").stdout)
    assert [found[x] for x in ("verdict", "step", "stage", "tensors")] == [
        "different",
        2,
        "update",
        ["0.weight", "0.bias"],
    ]
    done = invoke("diff", FIXTURE, "absent", "--json")
    assert (done.exit_code, json.loads(done.stdout)["verdict"]) == (2, "refused")


def test_a_killed_run_leaves_its_steps():
    code = (
        "import os, torch, test_records\nstep, calls = torch.Tensor.backward, []\n"
        "torch.Tensor.backward = lambda x: "
        "os.kill(os.getpid(), 9) if len(calls) == 2 else calls.append(step(x))\n"
        "test_records.small('killed')"
    )
    start = f"import sys; sys.path[:] = {sys.path!r}\n"
    assert subprocess.run([sys.executable, "-c", start + code]).returncode == -9
    found = diff(FIXTURE, "killed")
    assert (found["verdict"], found["steps"]) == ("equivalent", 2)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda file: file.unlink(), "lacks step-000002"),
        (lambda file: file.write_bytes(file.read_bytes()[:-3]), "step-000002.*damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1] + b"x"), "checksum"),
        (lambda file: shutil.copy(FIXTURE / file.name, file), "another record"),
    ],
)
def test_damage_is_refused(harm, message):
    small("a")
    harm(Path("a/step-000002.safetensors"))
    with pytest.raises(CheckpointError, match=message):
        assert_same_run(FIXTURE, "a")


def test_only_an_earlier_record_is_replaced():
    small("a")
    small("a", count=1)
    assert records.read("a").count == 1
    Path("a/notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match=r"notes\.txt"):
        small("a")
    assert records.read("a").count == 1


def trained(model, folder, make, batches):
    optimizers = make(model)
    with polyopt_torch.record(model, optimizers, folder):
        for batch in batches:
            model.zero_grad()
            model(batch).sin().mean().backward()
            for each in optimizers:
                each.step()


def sgd(model):
    return [torch.optim.SGD(model.parameters(), 0.1, 0.9)]


def test_records_that_share_nothing():
    trained(torch.nn.Conv1d(1, 4, 2), "other", sgd, torch.ones(2, 1, 5))
    with pytest.raises(CheckpointError, match="share no tensors"):
        assert_same_run(FIXTURE, "other")


def test_no_step_is_a_warning_and_no_movement_is_no_proof():
    with pytest.warns(UserWarning, match="No step was recorded"):
        small("a", count=0)
    trained(
        torch.nn.Linear(2, 2),
        "b",
        lambda x: [torch.optim.SGD(x.parameters(), 0.0)],
        torch.ones(2, 2),
    )
    with pytest.raises(AssertionError, match="Inconclusive"):
        assert_same_run("b", "b")


def test_a_fault_of_the_recorder_leaves_the_run_alone():
    def batches():
        yield torch.ones(2)
        shutil.rmtree("a")
        yield from torch.ones(2, 2)

    model = torch.nn.Linear(2, 2)
    other = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="the run goes on"):
        trained(model, "a", sgd, batches())
    trained(other, "b", sgd, torch.ones(3, 2))
    assert torch.equal(model.weight, other.weight)


def test_sparse_gradients_and_two_optimizers():
    def run(folder, sparse, momentum=0.9):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Embedding(300, 64, sparse=sparse), torch.nn.Linear(64, 64, bias=False)
        )
        trained(
            model,
            folder,
            lambda x: [
                torch.optim.SGD(x[0].parameters(), 0.1),
                torch.optim.Muon(x[1].parameters(), momentum=momentum),
            ],
            torch.randint(300, (4, 50)),
        )
        return folder

    assert_same_run(run("a", True), run("b", False))
    assert kinds("a", run("c", True, 0.5)) == ["momentum"]


class Attention(torch.nn.Module):
    def __init__(self, fused):
        super().__init__()
        torch.manual_seed(0)
        whole, self.o_proj = torch.nn.Linear(96, 288), torch.nn.Linear(96, 96)
        if fused:
            self.qkv = whole
        for at, name in enumerate("" if fused else "qkv"):
            self.add_module(f"{name}_proj", part := torch.nn.Linear(96, 96))
            part.load_state_dict({key: x.chunk(3)[at] for key, x in whole.state_dict().items()})

    def forward(self, x):
        if hasattr(self, "qkv"):
            q, k, v = self.qkv(x).chunk(3, -1)
        else:
            q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        return self.o_proj((q @ k.T / 10).softmax(-1) @ v)


def test_a_fused_matrix_against_its_parts():
    def run(folder, fused, **options):
        torch.manual_seed(1)
        batches = torch.randn(5, 7, 96)
        trained(
            Attention(fused),
            folder,
            lambda x: [torch.optim.Adam(x.parameters(), **options)],
            batches,
        )
        return folder

    assert_same_run(run("a", True), run("b", False))
    assert_same_run("b", "a")
    assert kinds("a", run("c", False, eps=1e-5)) == kinds("c", "a") == ["eps"]


def test_checkpoints_in_any_format():
    model, optimizer = small("record")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    checkpoint = polyopt_torch.export(model, optimizer)
    for target in ("paddle", "mindspore", "polyopt"):
        polyopt.convert(checkpoint, target, target)
        assert_same_run("run.pt", target)
    assert diff("run.pt", "paddle/model.pdparams")["verdict"] == "inconclusive"
    optimizer.param_groups[0]["eps"] = 1e-3
    optimizer.state[model[0].bias]["exp_avg"][0] *= 1.001
    polyopt_torch.export(model, optimizer).save("other.safetensors")
    assert kinds("paddle", "other.safetensors") == ["state", "eps"]
    assert diff("paddle", "other.safetensors")["tensors"] == ["0.bias"]
    with pytest.raises(CheckpointError, match="two records, or two checkpoints"):
        assert_same_run("record", "run.pt")


def test_files_of_weights_alone():
    model, _ = small("record")
    torch.save(model.state_dict(), "a.pt")
    assert_same_run("a.pt", shutil.copy("a.pt", "b.pt"))


def saved(file, model, optimizer):
    polyopt_torch.export(model, optimizer).save(file)
    return file


def test_one_element_of_a_large_checkpoint():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(5000, 64), torch.nn.Linear(64, 3), torch.nn.BatchNorm1d(3)
    )
    optimizer, table = torch.optim.Adam(model.parameters()), model[0].weight
    model(torch.tensor([1, 3, 5]))[0].sum().backward()  # No sample has these rows.
    optimizer.step()
    saved("a", model, optimizer)
    for kind, tensor in (
        ("state", optimizer.state[table]["exp_avg"][3]),
        ("weights", table.data[77]),
        ("buffers", model[2].running_var),
    ):
        before = tensor.clone()
        tensor[1] += 1e-4
        assert kinds("a", saved("b", model, optimizer)) == [kind]
        tensor.copy_(before)


def test_a_last_digit_in_one_element_is_not_magnified():
    torch.manual_seed(0)
    model = torch.nn.Linear(512, 512).bfloat16()
    optimizer = torch.optim.SGD(model.parameters())
    saved("a", model, optimizer)
    model.weight.data.view(torch.int16)[1, 1] += 1
    (cause,) = diff("a", saved("b", model, optimizer))["causes"]
    assert cause["effect"] < 1e-4


def on_one_batch(
    folder, loss=lambda model, output, step: 0, scale=1, rate=1e-2, tied=False, seed=0
):
    """Six steps of plain SGD on one batch."""
    torch.manual_seed(seed)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 1))
    model[2].weight = model[0].weight if tied else copy.deepcopy(model[0].weight)
    optimizer, batch = torch.optim.SGD(model.parameters(), rate), torch.randn(8, 16)
    with polyopt_torch.record(model, optimizer, folder):
        for step in range(6):
            optimizer.zero_grad()
            output = model(batch)
            (scale * (output - 1).square().mean() + loss(model, output, step)).backward()
            optimizer.step()
    return folder


@pytest.mark.parametrize("seed", range(4))
def test_a_steady_norm_on_one_batch_is_not_clipping(seed):
    options = {"rate": 1e-6, "seed": seed}
    assert kinds(on_one_batch("a", **options), on_one_batch("b", scale=8, **options)) == ["scale"]


def test_weights_that_one_run_ties():
    runs = on_one_batch("a", tied=True), on_one_batch("b")
    assert kinds(*runs) == kinds(*runs[::-1]) == ["tied"]


def test_small_faults_that_leave_other_gradients_alone():
    def penalty(model, output, step):
        return 1e-4 * model[0].weight.square().sum()

    def changed(change):
        def loss(model, output, step):
            if step == 0:
                model[0].weight.register_hook(change)
            return 0

        return on_one_batch("b", loss)

    (cause,) = diff(on_one_batch("a"), on_one_batch("b", penalty))["causes"]
    assert (cause["kind"], cause["tensors"]) == ("penalty", ["0.weight"])
    assert "B's gradients have 0.0002 times" in cause["cause"]
    assert kinds("a", changed(lambda grad: grad * 1.005)) == ["model"]
    assert diff("a", changed(lambda grad: grad + 0.06 * grad.T))["verdict"] == "inconclusive"


def test_a_scalars_gradient_may_pass_through_zero():
    def leaving(rest):
        def loss(model, output, step):
            slope = 2 * (output.detach() - 1).mean()
            return (rest - slope) * model[3].bias.sum() * (step == 4)

        return loss

    assert_same_run(
        on_one_batch("a", leaving(1e-3), rate=1e-4), on_one_batch("b", leaving(1.2e-3), rate=1e-4)
    )


def in_a_graph(folder):
    import warnings

    import mindspore
    from ported_runs import MindSpore, batches

    import polyopt_mindspore

    model = MindSpore(False).model
    optimizer = mindspore.nn.Momentum(model.trainable_params(), 0.1, 0.9)
    batch, found = mindspore.Tensor(batches(0)[0][0]), []

    def loss(x):
        return model(x).sum()

    def gradients(x):
        return mindspore.grad(loss, None, optimizer.parameters)(x)

    def whole(x):
        return optimizer(gradients(x))

    for step in (mindspore.jit(whole), lambda x: optimizer(mindspore.jit(gradients)(x))):
        with (
            warnings.catch_warnings(record=True) as said,
            polyopt_mindspore.record(model, optimizer, folder),
        ):
            warnings.simplefilter("always")
            step(batch)
        found.append(any("compiled graph" in str(each.message) for each in said))
    return found


def test_a_compiled_step_is_reported_and_a_compiled_gradient_is_recorded(workers, tmp_path):
    assert workers["mindspore"].call(in_a_graph, tmp_path / "a") == [True, False]
    assert records.read(tmp_path / "a").count == 1


@pytest.mark.slow
def test_the_example_finds_its_three_differences():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/find_differences.py"], text=True
    )
    first, second, third, last = printed.split("$ polyopt diff")[1:]
    assert "1. (start) B has the transpose" in first
    assert "The first layer that differs is '2' (AvgPool2d)" in second
    assert "Compare the two layers' padding." in second
    assert "Give B's paddle.Adagrad epsilon=1e-10." in third
    assert "Equivalent over 20 steps" in last


def test_a_compiled_model_is_recorded_and_a_compiled_step_is_reported():
    model = torch.nn.Linear(3, 2)
    other = copy.deepcopy(model)
    trained(model, "plain", sgd, torch.eye(3))
    trained(torch.compile(other, backend="eager", fullgraph=True), "compiled", sgd, torch.eye(3))
    assert_same_run("plain", "compiled")
    (optimizer,) = sgd(model)
    with (
        pytest.warns(UserWarning, match="compiled graph"),
        polyopt_torch.record(model, optimizer, "a"),
    ):
        torch.compile(optimizer.step, backend="eager")()


def to_static(folder):
    import paddle
    from ported_runs import Paddle, batches

    import polyopt_paddle

    side = Paddle(False)
    side.model = paddle.jit.to_static(side.model, full_graph=True, backend=None)
    optimizer = paddle.optimizer.Adam(parameters=side.model.parameters())
    with polyopt_paddle.record(side.model, optimizer, folder):
        side.train(optimizer, batches(0)[0], 0.1, 1, None, False)
        paddle.amp.GradScaler(enable=False).minimize(
            optimizer, side.model(paddle.ones([2, 30])).sum()
        )


def test_paddles_static_model_and_its_scaler(workers, tmp_path):
    workers["paddle"].call(to_static, tmp_path / "a")
    assert diff(tmp_path / "a", tmp_path / "a")["steps"] == 2
