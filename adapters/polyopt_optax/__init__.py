"""polyopt for JAX: any rule as an optax gradient transformation."""

from polyopt_optax.transformation import TransformState, eval_params, schedule, transform

__all__ = ["TransformState", "eval_params", "schedule", "transform"]
