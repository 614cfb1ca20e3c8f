"""Models that PaddleNLP or PaddleFormers loads by the code that `convert` prints."""

import json
from pathlib import Path

import numpy as np
import paddle


def outputs_of(model, batch):
    tensors = {key: paddle.to_tensor(np.array(x)) for key, x in batch.items()}
    found = model(**tensors, return_dict=True)
    keys = [key for key in ("logits", "start_logits", "last_hidden_state") if key in found]
    return {"logits": found[keys[0]].tolist(), "loss": "loss" in found and float(found["loss"])}


def outputs_of_folders(cases):
    """Run each folder's model on its batches, and save it again as the library does."""
    found = {}
    for folder, batches in cases.items():
        paddle.utils.unique_name.switch()  # as in a new process
        exec(json.loads(Path(folder, "report.json").read_text())["code"], scope := {})
        model = scope["model"]
        model.eval()
        found[folder] = {
            "outputs": [outputs_of(model, batch) for batch in batches],
            "tensors": {key: [x.name, list(x.shape)] for key, x in model.state_dict().items()},
        }
        model.save_pretrained(f"{folder}-saved")
    return found
