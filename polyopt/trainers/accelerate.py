"""The folder of Accelerate's `save_state`."""

import re
from dataclasses import replace

from polyopt.trainers.deepspeed import reader as deepspeed
from polyopt.trainers.deepspeed.folder import find_tag
from polyopt.trainers.hugging_face import reader as hugging_face
from polyopt.trainers.inputs import Inputs, RawRun

NAME = "accelerate"
_RANDOM_STATES = re.compile(r"random_states_\d+\.pkl")
_DATA_LOADER_STATE = re.compile(r"(sampler|dl_state_dict)(_\d+)?\.bin")
_REGISTERED = re.compile(r"custom_checkpoint_\d+\.pkl")


def read(inputs: Inputs) -> RawRun | None:
    processes = sum(1 for name in inputs.named if _RANDOM_STATES.fullmatch(name))
    if not processes:
        return None
    if not find_tag(inputs):
        files = [x for x in inputs.checkpoint_files if not _DATA_LOADER_STATE.fullmatch(x.name)]
        registered = [x for x in inputs.named.values() if _REGISTERED.fullmatch(x.name)]
        inputs.checkpoint_files = list(dict.fromkeys(files + registered))
    saved = hugging_face.read(inputs) or deepspeed.read(inputs) or inputs.saved()
    saved.contents.training = replace(saved.contents.training, trainer=NAME)
    saved.contents.trainer.schedule_repeats = processes
    return saved
