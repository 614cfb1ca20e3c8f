"""Each native bug is still there, and polyopt does not have it.

When a framework mends one, remove it from its `classes.BUGS` with its function in `pins`.
"""

import pytest

from conformance.report import covers
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.mindspore.optimizers import NO_KERNEL


def _row(framework, key, route):
    return covers(
        framework, key, backend=framework, subject=key, route=route, id=f"{framework}-{key}"
    )


@pytest.mark.parametrize(
    ("framework", "key"),
    [_row(framework, key, "native bug") for framework, x in FRAMEWORKS.items() for key in x.bugs],
)
def test_it_is_still_there(framework, key, lab):
    lab.run(framework, f"pins.{framework}:{key}")


@pytest.mark.parametrize(
    ("framework", "name"), [_row("mindspore", each, "no kernel") for each in sorted(NO_KERNEL)]
)
def test_the_kernel_is_still_missing(framework, name, lab):
    lab.run(framework, f"pins.{framework}:no_kernel", name)
