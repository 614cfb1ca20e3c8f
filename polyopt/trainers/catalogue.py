"""The trainers whose files are read, and those whose folders are written."""

from polyopt.frameworks import mindspore, paddle, torch
from polyopt.frameworks.interface import Framework
from polyopt.trainers import accelerate, fsdp, lightning, mmengine, timm, torchtitan, verl
from polyopt.trainers.deepspeed import reader as deepspeed
from polyopt.trainers.deepspeed.writer import DeepSpeed
from polyopt.trainers.destination import Destination
from polyopt.trainers.hugging_face import reader as hugging_face
from polyopt.trainers.hugging_face.writer import Transformers
from polyopt.trainers.inputs import Reader
from polyopt.trainers.mindformers import reader as mindformers
from polyopt.trainers.mindformers.optimizer_config import NAME as MINDFORMERS
from polyopt.trainers.mindformers.writer import MindFormers
from polyopt.trainers.paddlenlp import reader as paddlenlp
from polyopt.trainers.paddlenlp.writer import PaddleNLP

# The first reader that recognizes the files is used. Those that go by file names come first, and
# of these the ones with the rarest names.
READERS: list[Reader] = [
    each.read
    for each in (
        mindformers,
        paddlenlp,
        verl,
        fsdp,
        accelerate,
        hugging_face,
        deepspeed,
        torchtitan,
        lightning,
        timm,
        mmengine,
    )
]
WRITERS: dict[str, tuple[Framework, type[Destination]]] = {
    hugging_face.NAME: (torch.FRAMEWORK, Transformers),
    paddlenlp.NAME: (paddle.FRAMEWORK, PaddleNLP),
    MINDFORMERS: (mindspore.FRAMEWORK, MindFormers),
    deepspeed.NAME: (torch.FRAMEWORK, DeepSpeed),
}
