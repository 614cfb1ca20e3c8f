"""Users' rules with random numbers, `svd`, `solve`, `triu` and `atan2`."""

import dataclasses

import polyopt


@dataclasses.dataclass(frozen=True, kw_only=True)
class Drawing(polyopt.Rule):
    """Keeps what it draws. Its own arithmetic is exact, so every route must give its bits."""

    seed: int = 2**24 - 1

    def init(self, xp, param):
        return {"uniform": xp.zeros_like(param), "draws": 0.0}

    def update(self, xp, param, grad, state, step):
        uniform = xp.random.uniform((state["draws"], 7), like=grad)
        normal = xp.random.normal((self.seed, step), like=param)
        return param + normal, {"uniform": uniform, "draws": state["draws"] + 3}


class NoisyRows(polyopt.Rule):
    """Reduces what it draws, and draws only at steps that no trial with numbers takes."""

    def update(self, xp, param, grad, state, step):
        def shaken():
            noise = xp.random.normal(step, param)
            return param + (noise - xp.max(noise, axis=-1, keepdims=True))

        return polyopt.scalar.cond(step % 11 == 3, shaken, lambda: param - grad), {}


class Sketching(polyopt.Rule):
    """Draws in other shapes than the parameter's, and in `init`."""

    def init(self, xp, param):
        return {"sketch": xp.random.uniform(5, param, (3, 11))}

    def update(self, xp, param, grad, state, step):
        columns = xp.random.normal((1, step), param, param.shape[-1:])
        coin = xp.random.uniform((2, step), param, ())
        sketch = state["sketch"] + xp.random.normal((3, step // 2), state["sketch"])
        return xp.where(coin < 0.5, param + columns, param - columns) + xp.max(sketch), {
            "sketch": sketch
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Polar(polyopt.Rule):
    """Uses `svd`, `triu` and `atan2` so that no library's choice of signs shows."""

    lr: float = 1e-2

    def update(self, xp, param, grad, state, step):
        left, values, right = xp.linalg.svd(grad + param, full_matrices=False)
        whole = xp.linalg.svd(grad).U
        direction = whole @ xp.matrix_transpose(whole) @ (left * xp.atan2(values, 2.0)) @ right
        return param - self.lr * xp.atan2(direction + xp.triu(grad, k=1), 1 + param * param), {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Solving(polyopt.Rule):
    """Solves for matrices, for a vector, and with a matrix that all parameters have in common."""

    lr: float = 1e-2

    def update(self, xp, param, grad, state, step):
        eye = xp.eye(param.shape[0], dtype=param.dtype)
        left = eye + xp.triu(grad @ xp.matrix_transpose(param), k=-1) / 4
        rows = xp.linalg.solve(left, xp.sum(grad, axis=1))
        direction = xp.linalg.solve(left, grad) + xp.linalg.solve(2 * eye, param) + rows[:, None]
        return param - self.lr * direction, {}


RANDOM = [Drawing(), NoisyRows(), Sketching()]
