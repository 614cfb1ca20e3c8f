"""Imported first, to turn a crash into a message."""

import sys

if "paddle" in sys.modules and "mindspore" not in sys.modules:
    raise ImportError(
        "Importing MindSpore after Paddle crashes the process, because each ships a different "
        "library called libdnnl.so.3. Import mindspore before paddle, or give each a process of "
        "its own and pass the run between them in a checkpoint file."
    )
