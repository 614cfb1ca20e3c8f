"""Results in the terminal. Text from users' files is escaped, and is never markup."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from polyopt.diff.runs import summary

_MOST_ROWS = 40
_FINDINGS = ("inexact", "paired", "notes", "assumed", "synthesized", "dropped")


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def safe(value: object) -> str:
    """Escape control characters, which a terminal would act on."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in str(value))


def say(text: str, style: str = "") -> None:
    console().print(safe(text), style=style)


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(_finite(result), indent=1, default=str))


def table(headings: Sequence[str], rows: Sequence[Iterable[object]]) -> None:
    shown = Table(box=None, pad_edge=False)
    for heading in headings:
        shown.add_column(heading, overflow="fold")
    for row in rows[:_MOST_ROWS]:
        shown.add_row(*map(safe, row))
    console().print(shown, soft_wrap=False)
    if len(rows) > _MOST_ROWS:
        say(f"and {len(rows) - _MOST_ROWS} more; --json lists them all")


def _findings(result: Mapping[str, Any]) -> None:
    for origin in ("derived", "supplied", "assumed"):
        values = [
            f"{x['name']}={x['value']!r}"
            for x in result.get("settings", ())
            if x["origin"] == origin
        ]
        if values:
            say(f"{origin}: {', '.join(values[:_MOST_ROWS])}")
    for kind in _FINDINGS:
        for sentence in result.get(kind, ())[:_MOST_ROWS]:
            say(
                sentence if kind == "notes" else f"{kind}: {sentence}",
                "yellow" if kind == "inexact" else "",
            )


def inspection(result: Mapping[str, Any]) -> None:
    say(
        f"{result['framework']}: {len(result['tensors'])} tensors, {result['values']:,} values",
        "bold",
    )
    table(
        ("tensor", "shape", "type", "layer", "step"),
        [
            (x["name"], x["shape"], x["dtype"], x["layer"], x.get("step") or "")
            for x in result["tensors"]
        ],
    )
    if result["needs"]:
        if result["candidates"]:
            say(f"\nThe optimizer's state fits {', '.join(result['candidates'])}.".strip())
        say(f"To convert: {result['needs']}", "yellow")
        return
    position = result["schedule_position"]
    schedule = "" if position is None else f", schedule at {position}"
    say(f"{result['optimizer'] or 'No optimizer'}, step {result['step']}{schedule}", "bold")
    for number, group in enumerate(result["groups"][:_MOST_ROWS]):
        settings = group["rule"]["options"] | group["precision"]
        options = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        say(
            f"group {number}, {len(group['parameters'])} tensors: "
            f"{group['rule']['name']}({options})"
        )
        if group["schedule"]:
            say(f"  at {group['base_lr']:.6g} times {group['schedule']:.400}")
    carried = {
        "max_grad_norm": result["max_grad_norm"],
        "loss scale": (result["scaler"] or {}).get("scale"),
    }
    carried |= {"averaged tensors": len(result["average"]) or None} | result["training"]
    say(", ".join(f"{name}: {value}" for name, value in carried.items() if value is not None))
    _findings(result)


def conversion(report: Mapping[str, Any]) -> None:
    source, target = (
        report[side]["optimizer"] or report[side]["framework"] for side in ("source", "target")
    )
    verdicts = {
        "equivalent": ("Equivalent within rounding", "bold green"),
        "approximate": ("Approximate", "bold yellow"),
    }
    verdict, style = verdicts.get(report["verdict"], ("Weights only", "bold yellow"))
    say(f"{verdict}: {source} -> {target}. {report['scope']}", style)
    if report["tensors"]:
        say(
            f"{len(report['tensors'])} tensors, "
            f"{sum(row['transposed'] for row in report['tensors'])} of them transposed. "
            "report.json has the evidence."
        )
    _findings(report)
    heading = "To go on:" if "trainer" in report["target"] else "Build `model`, then:"
    print(f"\n# {heading}\n{report['code']}")


def _models(model: Mapping[str, Any]) -> None:
    if model.get("difference"):
        say(model["difference"])
    elif model.get("reason"):
        lead = "" if model["checked"] else "The models were not compared. "
        say(f"{lead}{model['reason']}", "yellow")
    elif model["checked"]:
        say("In evaluation mode, the two models give the same outputs and gradients for one batch.")
    else:
        say("No model was run. To compare them, pass --source-model and --target-model.")


def verification(result: Mapping[str, Any]) -> None:
    steps = f", over {result['steps']} steps" if result["steps"] else ""
    say(
        f"{result['verdict'].capitalize()}: {result['source']['ran']} and "
        f"{result['target']['ran']}{steps}. {result['scope']}",
        "bold green" if result["verdict"] == "equivalent" else "bold red",
    )
    _models(result["model"])
    if rows := sorted(result["tensors"], key=lambda row: (row["agrees"], -row["drift"])):
        table(
            ("tensor", "drift", "rounding floor", ""),
            [
                (
                    x["tensor"],
                    f"{x['drift']:.1e}",
                    f"{x['floor']:.1e}",
                    "" if x["agrees"] else "differs",
                )
                for x in rows
            ],
        )
    for side in (result["source"], result["target"]):
        if side["no_kernel"]:
            say(
                f"{side['no_kernel']} cannot step on this machine, so {side['ran']} stood in.",
                "yellow",
            )
    _findings(result)
    if result["verdict"] == "inconclusive" and not result["model"].get("reason"):
        say("The weights moved too little, beside their rounding, to show a fault.")


def difference(result: Mapping[str, Any]) -> None:
    verdict, *lines = summary(result)
    say(verdict, "bold green" if result["verdict"] == "equivalent" else "bold red")
    for line in lines:
        say(line)
    _findings(result)


def explanation(result: Mapping[str, Any]) -> None:
    say(f"{result['optimizer']} is {result['rule']}", "bold")
    print(f"\n{result['mathematics']}\n")
    if result["state"]:
        table(("saved as", "holds"), list(result["state"].items()))
    if result["unsupported"]:
        say("No option of the rule does what these arguments do:")
    for name, effect in result["unsupported"].items():
        say(f"  {name} {effect}.")
    for target in result["targets"]:
        print()
        say(
            f"In {target['framework']}, "
            f"{'this class is the same' if target['native'] else 'no class is the same. Use'}:",
            "bold",
        )
        say(f"    {target['constructor']}")
        for name, causes in target["namesakes"].items():
            verdict = f"is not the same: {'; '.join(causes)}" if causes else "can be the same too"
            say(f"{name} {verdict}.")


def comparison(result: Mapping[str, Any]) -> None:
    first, second = (side["optimizer"] for side in result["sides"])
    same = result["verdict"] == "equivalent"
    say(
        f"{result['verdict'].capitalize()}: {first} and {second}. {result['scope']}",
        "bold green" if same else "bold red",
    )
    say(
        f"After {result['steps']} steps they are {result['drift']:.1e} of the distance moved "
        f"apart. The rounding floor is {result['floor']:.1e}."
    )
    if result["verdict"] == "inconclusive":
        say("The weights moved too little to tell. Raise the learning rate with --set lr=VALUE.")
    for side in result["sides"]:
        name = side["optimizer"]
        if not side["has_kernel"]:
            say(f"{name} has no kernel on this machine, so polyopt's own step stood in.", "yellow")
        if name in result["bugs"]:
            say(
                f"{name} is {side['drift_from_its_formula']:.1e} away from its own formula.",
                "yellow",
            )
            for sentence in result["bugs"][name]:
                say(f"  Known bug: {sentence}")
    if result["causes"]:
        say("Causes, each with the drift that it alone produces:")
    for each in result["causes"]:
        say(f"  {each['effect']:.1e}  {each['cause']}")
    say(f"This matches {first} (measured drift {result['drift_with_constructor']:.1e}):")
    say(f"    {result['constructor']}")


def device_report(result: Mapping[str, Any]) -> None:
    """Print Markdown, to be pasted into a report."""
    versions = ", ".join(f"{name} {number}" for name, number in result["versions"].items())
    say(f"{result['device']}; {versions}. Times are for {result['elements']:,} weights.")
    headings = (
        "Rule",
        "engine=",
        "Ran on",
        "Drift from the CPU",
        "ms",
        "Native, ms",
        "Ratio",
        "Note",
    )
    lines: list[Sequence[str]] = [headings, ["---"] * len(headings)]
    for row in result["rows"]:
        ours, native, gap = row.get("ms"), row["native_ms"], row.get("drift")
        agreement = "" if gap is None else f"{gap:.0e}" if gap else "none"
        times = [f"{x:.2f}" if x else "" for x in (ours, native, ours and native and ours / native)]
        cells = [row["rule"], row["engine"], row.get("ran", "")]
        cells.append(agreement if row["agrees"] else f"FAILED {agreement}".strip())
        lines.append([*cells, *times, row.get("note", "").replace("|", "/")])
    for text in ("", *(f"| {' | '.join(cells)} |" for cells in lines), ""):
        say(text)
    for engine, reason in result["unavailable"].items():
        say(f"engine={engine!r} cannot run here: {reason}")
    failed = sum(not row["agrees"] for row in result["rows"])
    say(f"{len(result['rows']) - failed} agree with the CPU, and {failed} do not.", "bold")
