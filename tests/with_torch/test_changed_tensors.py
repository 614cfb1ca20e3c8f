"""A step notices any change to a tensor, whether compiled code reads the tensors or Python does."""

import pytest
import torch

import polyopt_torch
from polyopt.runtime import watch
from polyopt_torch import backend


@pytest.fixture(params=["compiled", "python"], autouse=True)
def route(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(backend, "_TABLE", None)
    elif not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        return "python"
    return request.param


class Marked(torch.Tensor):
    pass


def negated(tensor):
    """Return a view of the same memory, whose values are the opposite ones."""
    return torch._neg_view(tensor.detach())


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def numbers(seed, shape=(4, 4)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


CHANGES = {
    "moved": lambda x: x.clone(),
    "cast": lambda x: x.double(),
    "same bits": lambda x: x.view(torch.int32),
    "transposed": lambda x: x.T,
    "reshaped": lambda x: x.view(2, 8),
    "shortened": lambda x: x[:3],
    "another rank": lambda x: x[None],
    "negated": negated,
    "freed": freed,
}
GRADIENTS = {
    **{name: change for name, change in CHANGES.items() if name != "moved"},
    "sparse": torch.Tensor.to_sparse,
    "meta": lambda x: x.to("meta"),
    "subclass": lambda x: x.as_subclass(Marked),
    "zeros without memory": lambda x: torch._efficientzerotensor(x.shape),
}


def watched():
    kept = {0: [numbers(0), numbers(1)], 2: [numbers(2)]}
    grads = [numbers(3), None, numbers(4)]
    return watch.watch(backend.BACKEND, kept, grads), kept, grads


def test_ordinary_tensors_are_read_by_compiled_code(route):
    assert watched()[0].notices_sparse == (route == "compiled")


def test_gradients_may_move_and_may_be_missing():
    watcher, _, grads = watched()
    for present in ([True, False, True], [False, False, True], [False] * 3, [True, False, True]):
        for _ in range(2):
            grads = [numbers(5) if each else None for each in present]
            addresses = [0 if each is None else each.data_ptr() for each in grads]
            assert watcher.locate(grads) == (present, addresses)
    assert watcher.locate([None, numbers(5), None]) is None
    assert watcher.locate(grads) == (present, addresses)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_tensor_is_noticed_once_it_has_a_gradient(change):
    watcher, kept, grads = watched()
    assert watcher.is_unmoved()
    kept[0][1].data = change(kept[0][1])
    assert watcher.locate(grads) is None
    assert watcher.locate([None, None, grads[2]]) is not None
    assert not watcher.is_unmoved()


@pytest.mark.parametrize("change", GRADIENTS.values(), ids=GRADIENTS)
def test_a_gradient_of_another_kind_is_noticed(change):
    watcher, _, grads = watched()
    changed = change(numbers(5))
    assert watcher.locate([grads[0], None, changed]) is None
    assert not watcher.takes(2, changed)
    assert watcher.takes(2, numbers(5))


def steady(cls, shape=(4, 4)):
    param = torch.nn.Parameter(numbers(0, shape))
    optimizer = cls([param], lr=0.1)
    for seed in range(1, 4):
        param.grad = numbers(seed, shape)
        optimizer.step()
    return optimizer, param


@pytest.mark.filterwarnings("ignore::polyopt.FallbackWarning")
@pytest.mark.parametrize("name", ["transposed", "sparse", "subclass"])
def test_a_steady_run_takes_a_gradient_of_another_kind(name):
    optimizer, param = steady(polyopt_torch.SGD)
    for change in (GRADIENTS[name], torch.clone, torch.clone, torch.clone, GRADIENTS[name]):
        param.grad = change(numbers(9))
        expected = param.detach() - 0.1 * param.grad.to_dense()
        optimizer.step()
        torch.testing.assert_close(param.detach(), expected.as_subclass(torch.Tensor))


@pytest.mark.parametrize(("change", "why"), [(freed, "without memory"), (negated, "negation")])
def test_a_gradient_that_no_kernel_could_read_is_refused(change, why):
    optimizer, param = steady(polyopt_torch.AdamW)
    before = param.detach().clone()
    param.grad = change(param.grad)
    with pytest.raises(ValueError, match=rf"gradient of parameter '0' .*{why}"):
        optimizer.step()
    assert torch.equal(param, before)
    assert optimizer.state[param]["step"] == 3


def test_a_tensor_of_very_many_axes_is_stepped():
    shape = (2,) * 11
    found, expected = (steady(cls, shape)[1] for cls in (polyopt_torch.AdamW, torch.optim.AdamW))
    torch.testing.assert_close(found, expected)


def test_the_profiler_and_late_hooks_see_a_step():
    optimizer, param = steady(polyopt_torch.AdamW)
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.function_events}
    seen = []
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        handle = register(lambda *_: seen.append(int(optimizer.state[param]["step"])))
        optimizer.step()
        handle.remove()
    assert seen == [4, 6]
