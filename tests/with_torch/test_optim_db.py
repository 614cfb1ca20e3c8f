"""The configurations and the errors in torch's own database of optimizer tests."""

import warnings

import pytest
import torch
from torch.testing._internal import common_optimizers as database
from torch.utils._pytree import tree_map_only
from torch_runs import (
    assert_close_runs,
    copies,
    drop_in_class,
    parameters,
    shapes_for,
    train,
)

INFOS = {info.optim_cls.__name__: info for info in database.optim_db}
every_class = pytest.mark.parametrize("name", sorted(INFOS.keys() - {"LBFGS"}))


def upcast(arguments):
    """The native classes would do their scalar arithmetic in a tensor argument's float32."""
    return tree_map_only(torch.Tensor, torch.Tensor.double, arguments)


@every_class
def test_configurations(name):
    info, start = INFOS[name], parameters(shapes_for(name), torch.float64)
    configurations = database._get_optim_inputs_including_global_cliquey_kwargs(
        "cpu", torch.float64, info, skip=("differentiable",)
    )
    assert len(configurations) >= 4
    for each in configurations:
        ours, native = (
            train(cls(copies(start), **upcast(each.kwargs)), 8, schedule=False)
            for cls in (drop_in_class(name), info.optim_cls)
        )
        assert_close_runs(ours, native, start, 1e-6)


@every_class
def test_errors(name):
    errors = INFOS[name].optim_error_inputs_func("cpu", torch.float32)
    assert len(errors) >= 5
    for error in errors:
        given = error.optimizer_error_input

        def build(given=given):
            return drop_in_class(name)(given.params, **given.kwargs)

        on_step = error.error_on == database.OptimizerErrorEnum.STEP_ERROR
        attempt = build().step if on_step else build
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(error.error_type, match=error.error_regex):
                attempt()
