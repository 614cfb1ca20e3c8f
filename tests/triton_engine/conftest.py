import os
import sys

os.environ["TRITON_INTERPRET"] = "1"
assert "triton" not in sys.modules, "Run this folder in a process of its own."
