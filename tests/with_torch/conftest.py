import pytest
import torch

pytest.register_assert_rewrite("torch_runs")
# The tensors are tiny, and spinning workers would slow the suites that run alongside.
torch.set_num_threads(1)
