"""The shapes that the benchmark steps."""

Shapes = list[tuple[int, ...]]


def _gpt2() -> Shapes:
    width, norm = 768, [(768,), (768,)]

    def linear(inputs: int, outputs: int) -> Shapes:
        return [(inputs, outputs), (outputs,)]

    attention = norm + linear(width, 3 * width) + linear(width, width)
    feed_forward = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(50257, width), (1024, width), *(attention + feed_forward) * 12, *norm]


TENSOR_SETS: dict[str, Shapes] = {"small": [(64, 64), (64,)] * 200, "large": _gpt2()}
