"""Each drop-in against its native class: 100 steps, the parameters and the whole state dict."""

import numpy as np
import pytest

from conformance.drop_in_cases import SETTINGS, mindspore_setting, numbered, paddle_setting
from conformance.measure import assert_within, gaps, worst_by_entry
from conformance.report import covers
from polyopt.frameworks.catalogue import CLASSES

TOLERANCE = 1e-5


def table(settings, *dtypes, route="drop-in"):
    rows = [
        covers(
            setting,
            dtype,
            backend=setting.native.framework,
            subject=setting.name,
            route=route,
            dtype=dtype,
            id=f"{name}-{dtype}",
        )
        for name, setting in zip(numbered([x.name for x in settings]), settings, strict=True)
        for dtype in dtypes
    ]
    return pytest.mark.parametrize(("setting", "dtype"), rows)


def one_a_class(settings):
    return list({setting.name: setting for setting in reversed(settings)}.values())[::-1]


class Runs:
    def __init__(self, lab, device, setting):
        self.lab, self.device, self.setting = lab, device, setting
        self.framework, self.problem = setting.native.framework, setting.problem
        lab.need(self.framework, setting.native.path.partition(".")[0])

    def ours(self, dtype, *graph):
        arguments = self.setting, self.problem, dtype, True, self.device, *graph
        job = f"natives.{self.framework}:run"
        return self.lab.run(self.framework, job, *arguments, device=self.device)

    def native(self, dtype):
        job = f"natives.{self.framework}:run"
        return self.lab.once(self.framework, job, self.setting, self.problem, dtype)

    def transcribed(self):
        job = f"references.{self.framework}_transcriptions:run"
        return self.lab.once(self.framework, job, self.setting, self.problem)

    def gaps(self, found, expected):
        return gaps(found, expected, self.problem)

    def gaps_to_transcription(self, found):
        """A transcription keeps no settings, counters or placeholders."""
        exact = self.transcribed()
        shaped = {key: _like(each, found[key]) for key, each in exact.items()}
        return self.gaps({key: found[key] for key in exact}, shaped)


def _like(array, model):
    """Native classes repeat some numbers for every element."""
    return array.reshape(len(array), -1) + np.zeros(model.shape).reshape(len(model), -1)


def layout(run):
    return {key: (each.shape, each.dtype) for key, each in run.items()}


@pytest.fixture
def runs(lab, device, setting):
    return Runs(lab, device, setting)


@table(SETTINGS["torch"], "float32", "float64")
def test_torch(runs, dtype, record_property):
    """In float32 the limit is the native class's own error, where that is larger."""
    ours, native = runs.ours(dtype), runs.native(dtype)
    assert layout(ours) == layout(native)
    own_errors = worst_by_entry(runs.gaps(native, runs.native("float64")))
    limit = TOLERANCE if dtype == "float32" else 1e-11
    record_property("gap", assert_within(runs.gaps(ours, native), limit, own_errors))


@table(SETTINGS["paddle"], "float32")
def test_paddle(runs, dtype, record_property):
    ours, native = runs.ours(dtype), runs.native(dtype)
    assert layout(ours) == layout(native)
    record_property("gap", assert_within(runs.gaps(ours, native), TOLERANCE))


@table(one_a_class(SETTINGS["paddle"][::-1]), "float64")
@pytest.mark.slow(keep=4)
def test_paddle_in_float64(runs, dtype, record_property):
    ours, native = runs.ours(dtype), runs.native(dtype)
    assert layout(ours) == layout(native)
    # Most native kernels take their options as float32.
    exact = runs.setting.native.dialect.name in ("SGD", "Adam", "ASGD")
    record_property("gap", assert_within(runs.gaps(ours, native), 1e-12 if exact else TOLERANCE))


def _with_defaults(setting):
    beta2 = {"beta2": 0.999} if "beta2" in setting.arguments else {}
    return paddle_setting(setting.native.dialect.name, beta2)


@table(list(map(_with_defaults, one_a_class(SETTINGS["paddle"]))), "float32")
@pytest.mark.slow(keep=4)
def test_paddle_with_its_exact_defaults(runs, dtype, record_property):
    """The native kernels round beta2, so here both sides answer to a transcription."""
    assert_within(runs.gaps_to_transcription(runs.native(dtype)), 2e-5)
    record_property("gap", assert_within(runs.gaps_to_transcription(runs.ours(dtype)), TOLERANCE))


def _check_mindspore(runs, ours):
    if runs.setting.fault:
        return assert_within(runs.gaps_to_transcription(ours), TOLERANCE)
    native = runs.native("float32")
    assert layout(ours) == layout(native)
    own_errors = runs.gaps_to_transcription(native)
    assert_within(own_errors, 1e-4)  # The transcription is of this class.
    limits = {entry: 1.5 * error for entry, error in worst_by_entry(own_errors).items()}
    assert_within(runs.gaps_to_transcription(ours), TOLERANCE, limits)
    return assert_within(runs.gaps(ours, native), TOLERANCE, limits)


@pytest.mark.slow(keep=2)
@table(SETTINGS["mindspore"], "float32")
def test_mindspore(runs, dtype, record_property):
    record_property("gap", _check_mindspore(runs, runs.ours(dtype)))


@table(one_a_class(SETTINGS["mindspore"]), "float32", route="drop-in in a graph")
@pytest.mark.slow(keep=4)
def test_mindspore_in_a_graph(runs, dtype, record_property):
    runs.problem = runs.problem.for_graphs(steps=30)
    record_property("gap", _check_mindspore(runs, runs.ours(dtype, True)))


@table(one_a_class(SETTINGS["mindspore"]), "float64")
@pytest.mark.slow(keep=4)
def test_mindspore_in_float64(runs, dtype, record_property):
    """Native kernels lack the type. Rates and scalar state stay in float32, as the class has it."""
    record_property("gap", assert_within(runs.gaps_to_transcription(runs.ours(dtype)), 1e-6))


@table([mindspore_setting("AdaFactor", {"warmup_init": True})], "float32")
def test_mindspore_warms_up(runs, dtype, record_property):
    runs.problem = runs.problem.but(size=0.0)  # The first rates are near 1e-6.
    record_property(
        "gap", assert_within(runs.gaps(runs.ours(dtype), runs.native(dtype)), TOLERANCE)
    )


def test_the_table_has_every_drop_in():
    found = {setting.name for settings in SETTINGS.values() for setting in settings}
    assert found == {name for name in CLASSES if name.split(".")[1] not in ("experimental", "mint")}
