"""tinyframe's adapter: any rule as its optimizer, and a driver for the checks."""

import numpy as np
import tinyframe
from tinyframe_facts import FRAMEWORK, optimizer_tree, read_state

import polyopt
from polyopt.adapter import ParamState, Run, Weight, install, outline_of, traits
from polyopt.adapter.driver import ArrayDriver, Driver


class Optimizer(polyopt.Optimizer, Run):
    framework = FRAMEWORK
    stepper = property(lambda self: self._stepper)
    batches = property(lambda self: self._batches())

    def __init__(self, params, rule, **options):
        super().__init__(params, rule, **options)
        for batch in self.batches:
            for slot in batch.parameters:
                slot.name, spec = slot.param.name, self.stepper.backend.spec(slot.param)
                slot.transposed = slot.name.endswith("kernel") and traits(batch.rule, spec).oriented

    def _outline(self):
        spec = self.stepper.backend.spec
        model = [
            Weight.live(x.name, x.param, spec(x.param), "parameter", "plain") for x in self._states
        ]
        outline, members = outline_of(self, model)
        return outline, [
            (slot, batch.rule, members[slot]) for batch in self.batches for slot in batch.parameters
        ]

    def state_dict(self):
        outline, slots = self._outline()
        for slot, _, member in slots:
            arrays = {key: np.array(each) for key, each in slot.arrays.items()}
            member.take(ParamState.saved(slot.step, arrays, slot.scalars))
        return optimizer_tree(outline)

    def load_state_dict(self, state):
        outline, slots = self._outline()
        read_state(state, outline, None, self.context)
        for slot, rule, member in slots:
            install(self.stepper, slot, rule, member)

    def plan(self, rates, position, steps):
        raise NotImplementedError("tinyframe's runs arrive through files.")


class TinyDriver(ArrayDriver):
    states = Driver.states

    def parameter(self, name, array):
        return tinyframe.tensor(name, array)

    def load(self, optimizer, tree):
        optimizer.load_state_dict(tree)

    def reload(self, optimizer, fresh, folder):
        tinyframe.save(optimizer.state_dict(), folder / "state.tiny")
        fresh.load_state_dict(tinyframe.load(folder / "state.tiny"))

    def run_of(self, optimizer):
        return optimizer if isinstance(optimizer, Optimizer) else super().run_of(optimizer)

    def rate_scaler(self, optimizer):
        if isinstance(optimizer, Optimizer):
            return super().rate_scaler(optimizer)
        return lambda factor, rate=optimizer.lr: setattr(optimizer, "lr", rate * factor)
