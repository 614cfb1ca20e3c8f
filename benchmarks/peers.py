"""What a user might pick instead: AdamW under torch.compile, jitted optax, or DeepSpeedCPUAdam."""

import functools
from collections.abc import Iterator
from typing import Any

from contests import Contest, Step


def _compiled(framework: Any) -> Step:
    torch = framework.torch
    step: Step = torch.compile(torch.optim.AdamW(framework.params).step)
    step()  # The first call makes the state, and the next compiles for it.
    return step


def _optax(framework: Any) -> Step:
    import jax
    import optax

    params, grads = (
        [jax.numpy.array(each.detach().numpy()) for each in tensors]
        for tensors in (framework.params, framework.grads)
    )
    adamw = optax.adamw(1e-3, weight_decay=0.01)
    held = [params, adamw.init(params)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, grads: Any) -> Any:
        changes, state = adamw.update(grads, state, params)
        return optax.apply_updates(params, changes), state

    def step() -> None:
        held[:] = jax.block_until_ready(update(*held, grads))

    return step


def _deepspeed(framework: Any) -> Step:
    """It is compiled at first use, which needs a C++ compiler and ninja."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    step: Step = DeepSpeedCPUAdam(framework.params, weight_decay=0.01).step
    return step


PEERS = {"optax": _optax, "torch.compile": _compiled, "DeepSpeedCPUAdam": _deepspeed}


def contests(framework: Any) -> Iterator[Contest]:
    ours = framework.entrant(framework.adapter.AdamW)
    for name, make in PEERS.items():
        yield Contest(f"AdamW against {name}", ours, {name: functools.partial(make, framework)})
