"""Plant faults in a copy of the checkout, one at a time. The quick suite must fail for each.

They lie where `--quick` leaves cases out. Each names the part of the suite that is run for it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
QUICK = "--quick", "--case-offset=0"  # The same cases must catch each fault at every commit.


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str


RULES, CONFORMANCE = "polyopt/rules", "conformance/test_rules.py -k"
FAULTS = [
    Fault(f"{RULES}/adopt.py", "step - 1, 1)", "step, 1)", f"{CONFORMANCE} ADOPT"),
    Fault(
        f"{RULES}/soap.py",
        "second = xp.take(second, order, axis=axis)",
        "pass",
        f"{CONFORMANCE} SOAP",
    ),
    Fault(f"{RULES}/prodigy.py", 'state["d"] * self.eps', "d * self.eps", f"{CONFORMANCE} Prodigy"),
    Fault(
        "adapters/polyopt_paddle/namespace.py",
        "_reduction(paddle.mean)",
        "_reduction(paddle.sum)",
        f"{CONFORMANCE} paddle",
    ),
    Fault(
        "adapters/polyopt_mindspore/namespace.py",
        "ops.argsort(x, axis, descending)",
        "ops.argsort(x, axis)",
        "tests/with_mindspore/test_optimizer.py",
    ),
    Fault(
        "polyopt/compiler/python.py",
        "{len(labels) == len(first.labels)})",
        "False)",
        "tests/core/test_graphs.py",
    ),
    Fault(
        "polyopt/runtime/executors/foreach/lists.py",
        "own + scale[0] != 1",
        "False",
        "tests/with_torch/test_foreach.py",
    ),
    Fault(
        "polyopt/compiler/llvm/kernel.py",
        '"maximum": "0xFFF0000000000000"',
        '"maximum": "0.0"',
        "tests/core/test_random_programs.py",
    ),
    Fault(
        "polyopt/checkpoint/orientation.py",
        "each.transposed = ours != theirs",
        "each.transposed = False",
        "tests/across/test_moves.py",
    ),
    Fault(
        "polyopt/frameworks/metadata.py",
        "state.scalars | {TRANSPOSED: 1.0} if state.transposed else state.scalars",
        "state.scalars",
        "tests/across/test_conversions.py tests/across/test_one_road.py",
    ),
    Fault(
        "polyopt/frameworks/snippet.py",
        '[f"for _ in range({optimizer.position}):"',
        '[f"for _ in range({optimizer.position} - 1):"',
        "tests/across/test_recipes.py",
    ),
    Fault(
        "polyopt/model/shared_state.py",
        "newest = max(",
        "newest = min(",
        "tests/core/test_shared_state.py",
    ),
]


def is_caught(fault):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "polyopt")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build"))
        source = (copy / fault.file).read_text("utf-8")
        assert fault.right in source, fault
        (copy / fault.file).write_text(source.replace(fault.right, fault.wrong, 1), "utf-8")
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-x", *QUICK, *fault.tests.split()],
            cwd=copy,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (copy, copy / "adapters")))},
            capture_output=True,
            text=True,
        )
    failed = [x.split()[1] for x in done.stdout.splitlines() if x.startswith("FAILED")]
    print(f"{fault.file}: {fault.wrong!r}\n    {failed[0] if failed else 'NOT CAUGHT'}", flush=True)
    return bool(failed)


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        caught = list(pool.map(is_caught, FAULTS))
    print(f"{sum(caught)} of {len(caught)} faults were caught.")
    sys.exit(not all(caught))
