"""The shapes that the benchmark steps."""

Shapes = list[tuple[int, ...]]


def _gpt2() -> Shapes:
    width, norm = 768, [(768,), (768,)]

    def linear(inputs: int, outputs: int) -> Shapes:
        return [(inputs, outputs), (outputs,)]

    attention = norm + linear(width, 3 * width) + linear(width, width)
    feed_forward = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(50257, width), (1024, width), *(attention + feed_forward) * 12, *norm]


def _resnet50() -> Shapes:
    def convolution(inputs: int, outputs: int, side: int) -> Shapes:
        return [(outputs, inputs, side, side), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            shapes += [] if block else convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


_PAIR: Shapes = [(64, 64), (64,)]
TENSOR_SETS: dict[str, Shapes] = {
    "tiny": [(64, 8), (64,), (4, 64), (4,)],  # a policy in reinforcement learning
    "small": _PAIR * 200,
    "state": _PAIR * 200,
    "large": _gpt2(),
    "many": _PAIR * 2000,
    "resnet50": _resnet50(),
    "bfloat16": _gpt2(),
    "experts": _PAIR * 200,
    "groups": _PAIR * 500,
    "columns": [],  # Each row cuts its own matrix.
}
TENSORS_AN_EXPERT = 4
TINY_STEPS = 100  # One is too quick to time.
COLUMN_LENGTH, COLUMN_COUNTS = 64, (250, 1000, 4000)
