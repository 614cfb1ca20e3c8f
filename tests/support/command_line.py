"""Run the `polyopt` command in this process."""

import json

from typer.testing import CliRunner

from polyopt.cli.commands import app


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def polyopt(*arguments, status=0):
    """Check the exit status, and return what was printed or the one line of a refusal."""
    result = invoke(*arguments)
    assert result.exit_code == status, result.output
    if status == 2:
        assert result.stderr.startswith("Refused: ")
        assert result.stderr.count("\n") == 1
        return result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def _result(*arguments):
    result = invoke(*arguments, "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == (0 if found["verdict"] == "equivalent" else 1), result.output
    return found


def verify(folder):
    """Return the result of `polyopt verify`, which must not refuse."""
    return _result("verify", folder)


def diff(first, second):
    """Return the result of `polyopt diff`, which must not refuse."""
    return _result("diff", first, second)
