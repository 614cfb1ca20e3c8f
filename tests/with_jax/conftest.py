import pytest

pytest.register_assert_rewrite("jax_runs")
