"""Each function builds a Flax network's reference, and only then imports its library."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any


def from_torchvision(name: str) -> Callable[[Any], Any]:
    def build(net: Any) -> Any:
        from torchvision.models import get_model

        return get_model(name, num_classes=net.num_classes)

    return build


def from_timm(name: str) -> Callable[[Any], Any]:
    def build(net: Any) -> Any:
        from timm import create_model

        return create_model(name, num_classes=net.num_classes)

    return build


def lenet(net: Any) -> Any:
    from torch import nn

    layers = OrderedDict(
        conv1=nn.Conv2d(1, 6, 5),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(6, 16, 5),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        fit=nn.AdaptiveAvgPool2d(5),  # changes nothing at 32 pixels
        flatten=nn.Flatten(),
        fc1=nn.Linear(400, 120),
        relu3=nn.ReLU(),
        fc2=nn.Linear(120, 84),
        relu4=nn.ReLU(),
        fc3=nn.Linear(84, net.num_classes),
    )
    return nn.Sequential(layers)


def googlenet(net: Any) -> Any:
    from .googlenet import TorchGoogLeNet

    return TorchGoogLeNet(net)


def googlenet_torchvision(net: Any) -> Any:
    from torchvision import models

    is_stock = net.width == 1 and not net.small_images
    return models.googlenet(**_inception_options(net)) if is_stock else googlenet(net)


def bninception(net: Any) -> Any:
    import pretrainedmodels
    from torch import nn

    module = pretrainedmodels.bninception(net.num_classes, pretrained=None)
    module.global_pool = nn.AdaptiveAvgPool2d(1)  # its own fits only 224 pixels
    return module


def inception_v3(net: Any) -> Any:
    from torchvision import models

    from .fid import fid_inception_v3

    return (fid_inception_v3 if net.fid_pools else models.inception_v3)(**_inception_options(net))


def _inception_options(net: Any) -> dict[str, Any]:
    return {
        "num_classes": net.num_classes,
        "aux_logits": net.aux_heads,
        "transform_input": net.transform_input,
        "init_weights": False,
    }
