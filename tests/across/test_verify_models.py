"""`verify` runs the user's two models forwards and backwards, and names the layer that differs."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import user_models

from command_line import polyopt

MODELS = user_models.__file__
TEMPLATES = {"paddle": "fresh.pdparams", "mindspore": "fresh.ckpt"}
pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def converted(workers, target, *options, folder="out"):
    torch.manual_seed(0)
    model = user_models.source()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    model(torch.tensor(user_models.TOKENS))["logits"].square().sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    workers[target].call(user_models.save_template, target, str(Path.cwd() / TEMPLATES[target]))
    polyopt(
        "convert", "run.pt", "--to", target, "-o", folder, "--template", TEMPLATES[target], *options
    )


def verified(target, source="source", status=1, folder="out"):
    """`target` is a call of a function in user_models."""
    Path("ported.py").write_text(f"from user_models import *\ndef build():\n    return {target}\n")
    models = "--source-model", f"{MODELS}:{source}", "--target-model", "ported.py:build"
    return polyopt("verify", folder, *models, *(["--json"] if status < 2 else []), status=status)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("target", TEMPLATES)
def test_a_right_port_confirms_the_pairing_and_a_wrong_one_is_located(workers, target):
    converted(workers, target, "--accept-pairing")
    found = verified(f"{target}()", status=0)
    assert found["model"] == {"checked": True, "difference": None}
    assert "pairing" not in found["scope"]
    assert "nor training mode" in found["scope"]

    found = verified(f"{target}(epsilon=1e-3)")
    assert re.search("was a guess.*'norm'.*epsilon", found["model"]["difference"])
    assert found["scope"].startswith("Assumed: the pairing")
    found = verified(f"{target}(stops=True)")["model"]["difference"]
    assert "Going backwards, the first layer that differs is 'fc0'" in found
    found = verified(f"{target}()", "padded_source")["model"]["difference"]
    assert "the first layer that differs is 'embed'" in found

    reordered = f"{target}(('fc2', 'fc0', 'fc1'))"
    found = verified(reordered)["model"]["difference"]
    assert found.startswith("The layers are paired wrongly.")
    converted(workers, target, *shlex.split(found[found.index("--rename") :]), folder="again")
    verified(reordered, status=0, folder="again")


@pytest.mark.slow
def test_a_matrix_that_was_written_the_wrong_way_round_is_found(workers):
    converted(workers, "paddle", "--accept-pairing", "--target-layer", "fc1=plain")
    assert re.search("'fc1'.*transposed", verified("paddle()")["model"]["difference"])


@pytest.mark.slow
def test_the_verdict_names_a_layer_that_was_not_run_and_the_file_imports_as_a_script():
    torch.save(user_models.with_spare_head(user_models.source).state_dict(), "run.pt")
    polyopt("convert", "run.pt", "--to", "torch", "-o", "out", "--drop-optimizer")
    Path("nets").mkdir()
    Path("nets/parts.py").write_text("from user_models import source")
    Path("nets/command_line.py").write_text("from user_models import with_spare_head")  # a namesake
    Path("nets/whole.py").write_text(
        "from command_line import with_spare_head\nfrom nets.parts import source\n"
        "build = lambda: with_spare_head(source)"
    )
    models = "--source-model", "nets/whole.py:build", "--target-model", "nets/whole.py:build"
    found = polyopt("verify", "out", *models, "--json")
    assert "nor 'spare', which got no gradient" in found["scope"]


@pytest.mark.slow
def test_weights_alone_are_verified_by_the_models(workers):
    converted(workers, "paddle", "--accept-pairing", "--drop-optimizer")
    assert "--source-model" in polyopt("verify", "out", status=2)
    assert "nor an optimizer" in verified("paddle()", status=0)["scope"]
    verified("paddle(epsilon=1e-3)")


@pytest.mark.slow
def test_polyopts_own_file_is_verified_on_any_frameworks_model(workers):
    converted(workers, "paddle", "--accept-pairing")
    polyopt("convert", "out", "--to", "polyopt", "-o", "own")
    models = "--source-model", f"{MODELS}:paddle", "--target-model", f"{MODELS}:mindspore"
    assert polyopt("verify", "own", *models, "--json")["model"]["difference"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("1 / 0", "'ported.py:build' raised ZeroDivisionError"),
        ("None", "must return a model of 'paddle'"),
        ("paddle().head", "builds another model than its files hold.*Only in the model"),
        ("paddle(), (1, 2)", r"cannot run the batch.*\(model, batch\)"),
    ],
)
def test_a_function_that_does_not_give_the_model_is_refused(workers, target, words):
    converted(workers, "paddle", "--accept-pairing")
    assert re.search(words, refusal := verified(target, status=2))
    assert "--rename" not in refusal


def test_the_models_are_named_in_pairs_and_by_file(workers):
    converted(workers, "paddle", "--accept-pairing")
    for given, words in [
        ([f"{MODELS}:source"], "two models"),
        ([MODELS, MODELS], "FILE:FUNCTION"),
        (["absent.py:build", f"{MODELS}:source"], "absent.py"),
    ]:
        options = zip(("--source-model", "--target-model"), given, strict=False)
        assert words in polyopt("verify", "out", *map("=".join, options), status=2)
