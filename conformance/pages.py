"""Write docs/support.md and docs/same-name.md from the code and the report of a whole run.

python -m pytest conformance --require-all
python -m conformance.pages [--check]
"""

import argparse
import difflib
import json
import sys
from collections import defaultdict
from pathlib import Path

from conformance.cases import CASES
from conformance.drop_in_cases import SETTINGS
from conformance.targets import DTYPES, ENGINES
from polyopt.frameworks.catalogue import CLASSES, FRAMEWORKS, cause, family, related
from polyopt.frameworks.mindspore.optimizers import NO_KERNEL
from polyopt.rule import differences
from polyopt.rules import BUILT_IN

ROOT = Path(__file__).parents[1]
TEMPLATES = Path(__file__).with_name("templates")
_NAMES = {"numpy": "NumPy", "strict": "array-api-strict", "jax": "JAX", "cupy": "CuPy"}
_NAMES |= {"torch": "PyTorch", "paddle": "Paddle", "mindspore": "MindSpore", "optax": "optax"}


def table(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


class Results:
    def __init__(self, report):
        self.rows = list(report["tests"].values())

    def select(self, **wanted):
        return [row for row in self.rows if wanted.items() <= row.items()]

    def cell(self, **wanted):
        """Say how many tests passed, or why none did."""
        rows = self.select(**wanted)
        passed, failed = (sum(x["outcome"] == end for x in rows) for end in ("passed", "failed"))
        if failed:
            return f"**{failed} of {len(rows)} fail**"
        return str(passed) if passed else "skipped" if rows else "not run"

    def skips(self):
        found = {(x["backend"], x["reason"]) for x in self.select(outcome="skipped")}
        return "\n".join(f"- {_NAMES.get(name, name)}: {why}." for name, why in sorted(found))


def _sources(cls):
    return ", ".join(sorted({case.source for case in CASES if type(case.rule) is cls}))


def _transcribed(always):
    """List the classes for which a transcription stands in, in all settings or only in some."""
    faults = {
        name: [x.fault for x in SETTINGS[native.framework] if x.name == name]
        for name, native in CLASSES.items()
    }
    return ", ".join(f"`{name}`" for name, x in faults.items() if any(x) and all(x) == always)


def support(results):
    places = [
        [_NAMES.get(backend, backend), engine]
        + [results.cell(backend=backend, route=engine, dtype=dtype) for dtype in DTYPES]
        for backend, engines in ENGINES.items()
        for engine in engines
    ]
    rules = [
        [f"`{cls.name}`", _sources(cls)]
        + [results.cell(subject=cls.name, dtype=dtype) for dtype in DTYPES]
        for cls in sorted(BUILT_IN, key=lambda cls: cls.name.lower())
    ]
    drop_ins = [
        [f"`{name}`", f"`{CLASSES[name].dialect.rule.name}`"]
        + [results.cell(subject=name, route="drop-in", dtype=dtype) for dtype in DTYPES[:2]]
        + [results.cell(subject=name, route="drop-in in a graph") if "mindspore" in name else ""]
        for name in CLASSES
        if name.split(".")[1] not in ("experimental", "mint")
    ]
    return {
        "places": table(["Backend", "Engine", *DTYPES], places),
        "skips": results.skips(),
        "rules": table(["Rule", "References", *DTYPES], rules),
        "drop_ins": table(["Class", "Rule", *DTYPES[:2], "In a graph"], drop_ins),
        "with_bugs": _transcribed(always=False),
        "without_kernel": _transcribed(always=True),
        "cases": len(CASES),
        "options": results.cell(route="option"),
    }


def _with_defaults(native):
    """Arguments without a default are a learning rate, or a momentum."""
    lacking = native.dialect.arguments.keys() - native.defaults.keys()
    return native.rule({name: 0.9 if name == "momentum" else 1.0 for name in lacking})


def _compared(first, other):
    """Return how two classes differ whatever their arguments, and how their defaults do."""
    if not related(first, other):
        return [f"**Unrelated algorithm**: it is `{other.dialect.rule.name}`.", ""]
    one, two = _with_defaults(first), _with_defaults(other)
    found = differences(one, two)
    settable = [{x.partition(".")[0] for x in c.dialect.arguments.values()} for c in (first, other)]
    # An option may be without effect at the defaults, and matter with other arguments.
    for option in (first.dialect.fixed.keys() | other.dialect.fixed.keys()) - set.union(*settable):
        if getattr(one, option) != getattr(two, option) and not option.startswith("keep_"):
            found[option] = getattr(one, option), getattr(two, option)
    if all(c.defaults.get(c.rate_argument) for c in (first, other)) and one.lr != two.lr:
        found["lr"] = one.lr, two.lr
    mathematics, defaults = [], []
    for option, values in sorted(found.items()):
        sides = dict(zip((f"`{first}`", "this class"), values, strict=True))
        if option in settable[1]:
            defaults.append(f"`{option}` is {values[1]!r}, not {values[0]!r}")
        else:
            sentence = cause(option, sides)
            mathematics.append(f"{sentence[0].upper()}{sentence[1:]}.")
    note = " It has no CPU kernel." * (
        other.framework == "mindspore" and other.dialect.name in NO_KERNEL
    )
    return [" ".join(mathematics) + note, "; ".join(defaults)]


def _bugs(results, framework):
    rows = [
        [
            ", ".join(f"`{name}`" for name in bug.classes) or "all",
            bug.fault,
            bug.remedy,
            {"1": "yes"}.get(seen := results.cell(backend=framework, subject=key), seen),
        ]
        for key, bug in FRAMEWORKS[framework].bugs.items()
    ]
    return f"### {_NAMES[framework]}\n\n" + table(["Class", "Bug", "In polyopt", "Seen"], rows)


def same_name(results):
    families = defaultdict(list)
    for native in CLASSES.values():
        families[family(native)].append(native)
    rows = [
        [f"`{other}`", f"`{first}`", *_compared(first, other)]
        for first, *others in families.values()
        for other in others
    ]
    return {
        "updates": table(["Class", "Compared with", "Difference"], [x[:3] for x in rows if x[2]]),
        "defaults": table(
            ["Class", "Compared with", "Its default"], [[*x[:2], x[3]] for x in rows if x[3]]
        ),
        "same": ", ".join(x[0] for x in rows if not any(x[2:])),
        "bugs": "\n\n".join(_bugs(results, framework) for framework in FRAMEWORKS),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="write nothing; fail if one is stale")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "conformance.json")
    options = parser.parse_args()
    results, stale = Results(json.loads(options.report.read_text())), []
    for name, parts in (("support.md", support), ("same-name.md", same_name)):
        page, text = ROOT / "docs" / name, (TEMPLATES / name).read_text().format(**parts(results))
        if options.check:
            lines = (each.splitlines(keepends=True) for each in (page.read_text(), text))
            stale += difflib.unified_diff(*lines, f"docs/{name}", "generated", n=0)
        else:
            page.write_text(text)
    if stale:
        sys.exit("".join(stale) + "After a whole run of the suite: python -m conformance.pages")


if __name__ == "__main__":
    main()
