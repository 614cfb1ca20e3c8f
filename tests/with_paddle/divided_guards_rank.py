"""One of two ranks that meet what is refused under fleet, and the rarer ways to save and load."""

import copy
import pickle

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from divided_rank import HALFWAY, Run, alone, are_equal, network, own_part, start_fleet
from paddle.distributed.sharding import group_sharded_parallel
from paddle_runs import new_process, through_file

import polyopt
import polyopt_paddle
from polyopt import CheckpointError
from polyopt_paddle import Optimizer


def assert_refused(run, match):
    with pytest.raises(RuntimeError, match=f"{match}.*Nothing was updated"):
        run.train([0])
    assert are_equal(run.weights(), run.start)


def v1_keeps_the_entry_that_its_wrapper_would_drop():
    engine = {"V1"}
    run = Run(engine, "schedule-free")
    run.train(range(HALFWAY))
    training = run.weights()
    run.optimizer.clear_grad(False)
    run.inner.eval()
    saved = through_file(run.optimizer.state_dict())
    resumed = Run(engine, "schedule-free", run.weights())
    resumed.optimizer.set_state_dict(saved)
    resumed.inner.train()
    for name, found in resumed.weights().items():
        np.testing.assert_allclose(found, training[name], atol=1e-6)


def a_copy_has_lost_its_wrapper():
    run = Run({"V1"}, "max_grad_norm")
    twin = copy.deepcopy(run.inner)
    with pytest.raises(RuntimeError, match=r"max_grad_norm.*a copy has lost"):
        twin.step()


def experts_are_refused():
    for name in ("max_grad_norm", "Prodigy"):
        run = Run({"V1"}, name)
        for param in run.params:
            param.no_sync = True
        assert_refused(run, "no_sync")


def a_slice_must_state_its_axis(expected):
    def without_axes(name):
        run = Run({"tensor"}, name, forward=False)
        for param in run.params:
            if param.is_distributed:  # The test's own gradients need the axis.
                param.axis = vars(param).pop("split_axis")
        return run

    assert_refused(without_axes("Adafactor"), "split_axis")
    run = without_axes("max_grad_norm")
    run.train(range(HALFWAY))
    found = run.finish()
    for param in run.params:
        np.testing.assert_allclose(found[param.name], own_part(param, expected[param.name]), 1e-5)


def pieces_need_views():
    run = Run({"tensor"}, "Muon", forward=False)
    run.backward(0)
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    with pytest.raises(RuntimeError, match="FLAGS_use_stride_kernel"):
        run.optimizer.step()
    paddle.set_flags({"FLAGS_use_stride_kernel": True})


def a_piece_is_not_exported():
    run = Run({"tensor"}, "SOAP", forward=False)
    run.train([0])
    with pytest.raises(CheckpointError, match="only a piece"):
        polyopt_paddle.export(run.model, run.inner)


def state_from_before_the_first_step_changes_nothing(engine, name):
    forward = "tensor" not in engine
    first, second = Run(engine, name, forward=forward), Run(engine, name, forward=forward)
    second.optimizer.set_state_dict(through_file(first.optimizer.state_dict()))
    untouched = Run(engine, name, forward=forward)
    expected = untouched.finish()
    assert are_equal(first.finish(), expected)
    assert are_equal(second.finish(), expected)


def a_group_that_fleet_knows_counts_once(expected):
    run = Run(
        {"tensor"}, "max_grad_norm", forward=False, process_group=dist.collective.new_group([0, 1])
    )
    run.train(range(HALFWAY))
    np.testing.assert_allclose(run.finish()["d.w"], expected["d.w"], 1e-5)
    with pytest.raises(TypeError, match="process_group cannot be pickled"):
        pickle.dumps(run.inner)
    with pytest.raises(TypeError, match="process_group must be a group"):
        Optimizer(run.params, polyopt.SGD(), process_group=[0, 1])
    others = [dist.new_group([rank]) for rank in range(2)][1 - dist.get_rank()]
    with pytest.raises(ValueError, match="must include this rank"):
        Optimizer(run.params, polyopt.SGD(), process_group=others)


def a_flex_checkpoint_changes_its_engine(name, expected):
    """It is saved from flat ranges, and goes on under sharding V1."""
    start_fleet({"V2"})
    run = Run({"V2"}, name)
    run.train(range(HALFWAY))
    dist.save_state_dict(run.flex(), name)
    schedule, halfway = run.inner._learning_rate.state_dict(), run.weights()
    start_fleet({"V1"})
    run = Run({"V1"}, name, halfway)
    dist.load_state_dict(run.flex(), name)
    run.inner._learning_rate.set_state_dict(schedule)
    assert are_equal(run.finish(), expected)


def stage_3_cannot_switch_gathered_weights():
    run = Run({"stage 3"}, "schedule-free")
    run.train([0])
    run.model.get_all_parameters()
    with pytest.raises(RuntimeError, match="before get_all_parameters"):
        run.inner.eval()


def offload_is_refused():
    with new_process():
        model = network(set())
    optimizer = Optimizer(model.parameters(), polyopt.Lamb())
    model, optimizer, _ = group_sharded_parallel(model, optimizer, "p_g_os", offload=True)
    with pytest.raises(RuntimeError, match="offload=False"):
        optimizer.apply_gradients([])


def main():
    clipped, *_ = alone("max_grad_norm", forward=False)
    moved = {name: alone(name, forward=True)[0] for name in ("SOAP", "int8")}
    start_fleet({"V1"})
    v1_keeps_the_entry_that_its_wrapper_would_drop()
    a_copy_has_lost_its_wrapper()
    experts_are_refused()
    start_fleet({"tensor"})
    a_slice_must_state_its_axis(clipped)
    pieces_need_views()
    a_piece_is_not_exported()
    a_group_that_fleet_knows_counts_once(clipped)
    state_from_before_the_first_step_changes_nothing({"tensor"}, "SOAP")
    start_fleet({"V2"})
    state_from_before_the_first_step_changes_nothing({"V2"}, "Prodigy")
    for name, expected in moved.items():
        a_flex_checkpoint_changes_its_engine(name, expected)
    start_fleet({"stage 3"})
    stage_3_cannot_switch_gathered_weights()
    offload_is_refused()


if __name__ == "__main__":
    main()
