"""The defaults that polyopt states for machines without a framework are the real ones."""

import pytest

from conformance.report import covers
from polyopt.frameworks.catalogue import CLASSES


@pytest.mark.parametrize(
    "name",
    [covers(x, backend=CLASSES[x].framework, subject=x, route="defaults", id=x) for x in CLASSES],
)
def test_they_are_the_constructors(name, lab):
    native = CLASSES[name]
    lab.need(native.path.partition(".")[0])
    real = native.known(
        {
            key: value
            for key, value in lab.run(native.framework, "natives:defaults_by_name", name).items()
            if key in native.dialect.arguments
        }
    )
    stated = native.defaults
    if native.dialect.rule.name == "AdamW":  # It is a group's key, but no argument.
        stated.pop("decoupled_weight_decay", None)
    assert stated == real
