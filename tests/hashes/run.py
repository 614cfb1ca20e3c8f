"""Show that two checkouts give the same bits, by hashing the results of many short runs.

    python tests/hashes/run.py --write DIR      # where the old polyopt is imported
    python tests/hashes/run.py --compare DIR    # where the new one is

The cases use public names only, so one copy of them serves both. Matrix products depend on the
machine, so hashes are compared only where they were written, and none is committed.
"""

import argparse
import gc
import hashlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

SIDES = ("numpy", "torch", "paddle", "mindspore", "files")
TRACEBACKS = 3
DIFFERS = 3  # A side's exit status, which a crash does not have.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    "OPENBLAS_NUM_THREADS": "1",
}


def outcome(case):
    """Return the hash of all that a case yields, or the type that it raises and the traceback."""
    from common import feed  # Only a side's process imports polyopt.

    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # Cases name their files relatively, so no path gets into a hash.
        try:
            for each in case():
                feed(digest, each)
        except Exception as error:
            return f"raises {type(error).__name__}", traceback.format_exc()
        finally:
            os.chdir(tempfile.gettempdir())
    return digest.hexdigest(), None


def run_side(side, options):
    """Write or compare one side in this process, and return how many cases differ."""
    start = time.perf_counter()
    gc.set_threshold(100_000)  # With a framework loaded, collecting often is slow.
    file = (options.write or options.compare).resolve() / f"{side}.json"
    if options.compare and not file.exists():
        sys.exit(f"{side}: {file} does not exist. Make it with --write.")
    saved = json.loads(file.read_text()) if file.exists() else {}
    every = importlib.import_module(f"on_{side}").CASES
    names = [x for x in every if options.k in x and (options.full or x not in every.long)]
    warnings.simplefilter("ignore")
    found, failures, shown = {}, 0, 0
    for name in names:
        began = time.perf_counter()
        found[name], trace = outcome(every[name])
        if options.verbose:
            why = trace.strip().splitlines()[-1][:200] if trace else ""
            print(f"{time.perf_counter() - began:6.2f} s  {name}  {why}", flush=True)
        if options.compare and found[name] != saved.get(name):
            failures += 1
            was = f", where the saved result is {saved.get(name, '')[:40]}"
            what = found[name] + was if trace else "differs" + was * ("raises" in was)
            print(f"{side}: {name}: {what if name in saved else 'has no saved hash'}", flush=True)
            if trace and (shown := shown + 1) <= TRACEBACKS:
                print(trace, flush=True)
    if options.write:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps((saved if options.k else {}) | found, indent=1) + "\n")
    else:
        for name in (x for x in saved if options.k in x and x not in every):
            failures += 1
            print(f"{side}: {name}: is missing from the cases")
    refused = sum(x.startswith("raises") for x in found.values())
    print(
        f"{side}: {len(found)} cases, {refused} raise, "
        f"{'written' if options.write else f'{failures} differ'}, "
        f"{time.perf_counter() - start:.0f} s, "
        f"polyopt from {Path(sys.modules['polyopt'].__file__).parents[1]}"
    )
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sides", nargs="*", metavar="SIDE", help=f"{', '.join(SIDES)}; else all")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--write", type=Path, metavar="DIR", help="write DIR/SIDE.json")
    action.add_argument("--compare", type=Path, metavar="DIR", help="exit with 1 if a case differs")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases whose name has TEXT")
    parser.add_argument("--full", action="store_true", help="add the long cross products")
    parser.add_argument("-v", "--verbose", action="store_true", help="show times and refusals")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := sorted({*options.sides} - {*SIDES}):
        parser.error(f"no side is called {unknown[0]!r}")
    if options.only:
        return DIFFERS if run_side(options.only, options) else 0
    # Each side has its own process, so the frameworks' libraries and threads do not meet.
    statuses = []
    for side in options.sides or SIDES:
        command = [sys.executable, __file__, *sys.argv[1:], "--only", side]
        # The frameworks log a great deal, which matters only after a crash.
        ended = subprocess.run(command, env=os.environ | ENVIRONMENT, stderr=subprocess.PIPE)
        statuses.append(ended.returncode)
        if statuses[-1] not in (0, DIFFERS):
            print(ended.stderr[-4000:].decode(errors="replace"))
            print(f"{side}: the process ended with status {statuses[-1]}", flush=True)
    return any(statuses)


if __name__ == "__main__":
    sys.exit(int(main()))
