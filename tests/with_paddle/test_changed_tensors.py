"""A step notices any change to a tensor, whether compiled code reads the tensors or Python does."""

import paddle
import pytest

from polyopt.runtime import watch
from polyopt_paddle import backend

CHANGES = {
    "reshaped": lambda x: x.reshape_([2, 8]),
    "transposed": lambda x: x.transpose_([1, 0]),
    "cleared": lambda x: x._clear(),
    "without data": lambda x: x._clear_data(),
    "without memory": lambda x: x._clear_dataptr(),
}


@pytest.fixture(params=["compiled", "python"], autouse=True)
def route(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(backend, "_TABLE", None)
    return "compiled" if backend._TABLE else "python"


def watched():
    kept, grad = paddle.ones([4, 4]), paddle.ones([4, 4])
    return watch.watch(backend.BACKEND, {0: [kept]}, [grad]), kept, grad


def test_ordinary_tensors_are_read_by_compiled_code(route):
    assert watched()[0].notices_sparse == (route == "compiled")


def test_a_gradient_may_move_but_a_parameter_may_not():
    watcher, kept, _ = watched()
    grad = paddle.ones([4, 4])
    assert watcher.locate([grad]) == ([True], [grad.data_ptr()])
    paddle.ones([4, 4])._share_buffer_to(kept)
    assert watcher.locate([grad]) is None


@pytest.mark.parametrize("is_gradient", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_tensor_is_noticed(change, is_gradient):
    watcher, kept, grad = watched()
    change(grad if is_gradient else kept)
    assert watcher.locate([grad]) is None


def test_a_gradient_of_another_type_is_noticed():
    assert watched()[0].locate([paddle.ones([4, 4], "float64")]) is None
