"""ResNet-50 and ViT-B/16 as four libraries build them. `verify` can call these functions too."""

import importlib
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import polyopt
from polyopt.adapter.driver import driver_for

sys.path.append(str(Path(sys.prefix) / "references"))
PRETRAINED = {"resnet": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}


def images(seed):
    return np.random.default_rng(seed).standard_normal((1, 3, 224, 224), np.float32)


def hugging_face(name="resnet"):
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(PRETRAINED[name])


def timm_resnet():
    import timm

    return timm.create_model("resnet50")


def timm_vit():
    import timm

    return timm.create_model("vit_base_patch16_224")


def paddle_resnet():
    import paddle

    return paddle.vision.models.resnet50()


def mindcv_resnet(fixed=True):
    import mindcv
    from mindspore import nn

    model = mindcv.create_model("resnet50")
    if fixed:
        model.max_pool = nn.MaxPool2d(3, 2, "pad", 1)
    return model


def mindcv_vit(fixed=True):
    import mindcv
    from mindspore import nn

    return mindcv.create_model("vit_b_16_224", act_layer=partial(nn.GELU, approximate=not fixed))


def resumed(framework, builder, file, **options):
    """Return the refusal, or the logits for new images and the checkpoint of the resumed run."""
    adapter = importlib.import_module(f"polyopt_{framework}")
    model = driver_for(framework).transfer.live_model(globals()[builder](**options))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", polyopt.MigrationWarning)
        try:
            optimizer = adapter.resume(polyopt.load(file), model.module)
        except polyopt.CheckpointError as refusal:
            return str(refusal)
    adapter.export(model.module, optimizer).save(f"{file}.{builder}")
    with model.backend.stepping(), model.evaluating():
        logits = model.module(model.backend.upload(images(1), model.weights()[0].tensor))
    return model.backend.read(logits).tolist()
