"""tinyframe's adapter: any rule as its optimizer, `export` and `restore`, and a driver."""

import numpy as np
import tinyframe
from tinyframe_facts import FRAMEWORK, optimizer_tree, read_state

import polyopt
from polyopt.adapter import (
    ArrayBackend,
    LiveModel,
    LiveOptimizer,
    ParamState,
    Transfer,
    Weight,
    traits,
)
from polyopt.adapter.driver import ArrayDriver, Driver


class TinyModel(LiveModel):
    framework, backend = FRAMEWORK, ArrayBackend(np.empty(0))

    def weights(self):
        weights = []
        for key, tensor in self.module.items():
            is_kernel = key.endswith("kernel")
            name, layer = key.replace("kernel", "weight"), "linear" if is_kernel else "unknown"
            spec = self.backend.spec(tensor)
            weights.append(Weight.live(name, tensor, spec, "parameter", layer, is_kernel))
        return weights

    def is_tensor(self, value):
        return isinstance(value, np.ndarray)


class Optimizer(polyopt.Optimizer):
    """Any rule, with state dicts under tinyframe's keys."""

    def __init__(self, params, rule, **options):
        super().__init__(params, rule, **options)
        for group in TinyOptimizer(self).groups:
            for state in group.parameters:
                state.name = state.param.name
                is_oriented = traits(group.rule, TinyModel.backend.spec(state.param)).oriented
                state.transposed = state.name.endswith("kernel") and is_oriented

    def state_dict(self):
        return TinyOptimizer(self).state_dict()

    def load_state_dict(self, tree):
        live = TinyOptimizer(self)
        stored, entries = live.by_tensor_name()
        read_state(tree, stored, None, live.context)
        for group in live.groups:
            for state in group.parameters:
                live.store(group, state, entries[state])


class TinyOptimizer(LiveOptimizer):
    framework = FRAMEWORK

    def __init__(self, optimizer):
        self.optimizer = optimizer
        super().__init__(optimizer._stepper, optimizer._current_groups())

    def by_tensor_name(self):
        """A state dict needs no model, since tinyframe's tensors know their names."""
        spec = TinyModel.backend.spec
        params = [state.param for group in self.groups for state in group.parameters]
        return self.stored_form(
            [Weight.live(x.name, x, spec(x), "parameter", "plain") for x in params]
        )

    def state_dict(self):
        stored, entries = self.by_tensor_name()
        for state, entry in entries.items():
            arrays = {key: np.array(each) for key, each in state.arrays.items()}
            entry.take(ParamState.saved(state.step, arrays, state.scalars))
        return optimizer_tree(stored)

    def prepare_restore(self, point):
        point.warn_of_lost_schedule("Set it in the training loop.")

        def finish():
            for number, lr in enumerate(point.lrs):
                if lr:
                    self.optimizer.set(group=number, lr=lr.current)

        return finish


class TinyTransfer(Transfer):
    live_model = TinyModel

    def live_optimizer(self, optimizer, scheduler=None, restoring=False):
        if not isinstance(optimizer, Optimizer):
            raise polyopt.CheckpointError("tinyframe's Adam moves through files. Convert those.")
        return TinyOptimizer(optimizer)


TRANSFER = TinyTransfer()
export, restore = TRANSFER.export, TRANSFER.restore


class TinyDriver(ArrayDriver):
    transfer = TRANSFER
    live_optimizer, states = Driver.live_optimizer, Driver.states

    def parameter(self, name, array):
        return tinyframe.tensor(name, array)

    def load(self, optimizer, tree):
        optimizer.load_state_dict(tree)

    def reload(self, optimizer, fresh, folder):
        tinyframe.save(optimizer.state_dict(), folder / "state.tiny")
        fresh.load_state_dict(tinyframe.load(folder / "state.tiny"))

    def lr_scaler(self, optimizer):
        if isinstance(optimizer, Optimizer):
            return super().lr_scaler(optimizer)
        return lambda factor, lr=optimizer.lr: setattr(optimizer, "lr", lr * factor)
