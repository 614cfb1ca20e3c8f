"""Hugging Face's pretrained ResNet and ViT move to other libraries' with a probe, and no rename."""

import functools
import re
import shutil

import numpy as np
import pytest
import torch
import vision_models

import polyopt
import polyopt_torch
from command_line import polyopt as command
from polyopt.checkpoint.samples import gap
from polyopt.testing.worker import Worker

pytestmark = pytest.mark.filterwarnings("ignore::polyopt.MigrationWarning")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Return a function that gives a run's folder after one step, and its logits for new images."""
    root = tmp_path_factory.mktemp("vision")

    @functools.cache
    def save(name):
        model, folder = vision_models.hugging_face(name), root / name
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9)
        batch = {"pixel_values": torch.tensor(vision_models.images(0)), "labels": torch.tensor([3])}
        model(**batch).loss.backward()
        optimizer.step()
        folder.mkdir()
        polyopt_torch.export(model, optimizer, probe=batch).save(folder / "run")
        if name == "resnet":
            run = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(run, folder / "run.pt")
        with torch.no_grad():
            return folder, model(torch.tensor(vision_models.images(1))).logits.numpy()

    yield save
    shutil.rmtree(root)


def momenta_by_weight(file):
    """Return the first row of each tensor's momentum, under the first row of the tensor."""
    run = polyopt.load(file)
    return {
        run.weights[name].ravel()[:16].tobytes(): [x.ravel()[:16] for x in state.arrays.values()]
        for name, state in run.state.items()
    }


@pytest.mark.parametrize(
    ("framework", "builder", "as_shipped"),
    [
        ("torch", "timm_resnet", None),
        ("torch", "timm_vit", None),
        ("paddle", "paddle_resnet", None),
        ("mindspore", "mindcv_resnet", r"'max_pool'.*its padding"),
        ("mindspore", "mindcv_vit", r"'blocks\.0\.mlp\.act'.*GELU with tanh now"),
    ],
)
def test_a_pretrained_model_moves(elsewhere, saved, framework, builder, as_shipped):
    """`as_shipped` is the refusal for the library's model with its own defaults."""
    folder, logits = saved(builder.partition("_")[2])
    arguments = {"builder": builder, "file": str(folder / "run")}
    with Worker(framework) as worker:
        resumed = functools.partial(worker.call, vision_models.resumed, framework, **arguments)
        if framework == "torch":
            resumed = functools.partial(elsewhere, "timm", "resumed", folder, **arguments)
        found, refusal = resumed(), as_shipped and resumed(fixed=False)
    assert not isinstance(found, str), found
    assert gap(np.array(found), logits) < 3e-5
    before, after = map(momenta_by_weight, (folder / "run", folder / f"run.{builder}"))
    np.testing.assert_equal(after, {key: before[key] for key in after})
    assert not as_shipped or re.search(as_shipped, refusal), refusal


def test_verify_confirms_the_guess_for_a_resnets_files(saved):
    def save_template(file):
        import paddle

        paddle.save(vision_models.paddle_resnet().state_dict(), file)

    folder, _ = saved("resnet")
    with Worker("paddle") as worker:
        worker.call(save_template, str(template := folder / "fresh.pdparams"))
    line = (
        "convert",
        folder / "run.pt",
        "--to",
        "paddle",
        "--template",
        template,
        "-o",
        folder / "out",
    )
    assert "is a guess" in command(*line, status=2)
    command(*line, "--accept-pairing")
    models = [f"{vision_models.__file__}:{name}" for name in ("hugging_face", "paddle_resnet")]
    found = command(
        "verify", folder / "out", "--source-model", models[0], "--target-model", models[1], "--json"
    )
    assert (found["guessed"], found["model"]) == ([], {"checked": True, "difference": None})
