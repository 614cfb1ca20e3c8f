"""The process in which transformers builds a model imports what its parent would, and no more."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import transformers

PROGRAM = """
import sys
{prepare}
import polyopt
print(polyopt.load("run", drop_optimizer=True).tensors["model.embed_tokens.weight"].layer)
"""


@pytest.mark.parametrize("how", ["sys.path", pytest.param("--user", marks=pytest.mark.slow)])
def test_libraries_outside_the_interpreters_own_folders_are_found(how):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("run")
    for folder in (Path(), Path("run")):
        (folder / "transformers.py").write_text("open('ran', 'w')")

    venv.create("bare", system_site_packages=how == "--user")
    libraries = [each for each in sys.path if os.path.isdir(each)]
    libraries.append(str(Path(__file__).parents[2]))
    environment, prepare = dict(os.environ), f"sys.path[1:] = ['run', *{libraries!r}]"
    if how == "--user":
        base = environment["PYTHONUSERBASE"] = os.path.abspath("user")
        packages = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": base}))
        packages.mkdir(parents=True)
        (packages / "libraries.pth").write_text("\n".join(libraries))
        prepare = ""
    done = subprocess.run(
        ["bare/bin/python", "-c", PROGRAM.format(prepare=prepare)],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["embedding"], done.stderr
    assert not Path("ran").exists()
