"""One record for each architecture. A new one needs its module, and an entry here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..layers import Network
from .alexnet import AlexNet
from .googlenet import IMAGENET_MEAN, IMAGENET_STD, GoogLeNet, GoogLeNetBN, GoogLeNetTorchvision
from .inception_resnet_v1 import InceptionResNetV1
from .inception_resnet_v2 import InceptionResNetV2
from .inception_v2 import InceptionV2
from .inception_v3 import InceptionV3
from .inception_v4 import InceptionV4
from .lenet import LeNet
from .pytorch import builders
from .vgg import VGG16


@dataclass(frozen=True)
class Architecture:
    """A network, its released weights, and its reference in PyTorch if it has one."""

    module: type[Network]  # whose fields are the options

    # The released weights.
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # `Preprocessing`'s fields
    timm_tag: str | None = None  # a repository under huggingface.co/timm
    fingerprints: tuple[str, ...] = ()  # of its tensors in float32, float16 and bfloat16
    torchvision_file: str | None = None  # its name ends with the start of its SHA-256

    # Recognising a state dict.
    markers: Mapping[str, int] = field(default_factory=dict)  # weights of its own: kernel sizes
    stem: str | None = None  # the first convolution's weight
    other_names: Mapping[str, str] = field(default_factory=dict)  # in another common layout

    # Building the reference.
    package: str = "torch"
    build: Callable[[Any], Any] | None = None  # from the Flax module
    flat_names: bool = False  # as inception_3a_1x1, and inception_3a_1x1_bn
    keeps_aux_heads: bool = True


IMAGENET = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}  # the others take pixels in [-1, 1]

# A state dict is tried from the last to the first, since the first have the vaguest markers.
ARCHITECTURES = {
    "lenet": Architecture(
        LeNet,
        preprocessing={"size": 32, "crop_fraction": 1.0},
        markers={"conv2.weight": 5, "3.weight": 5},
        stem="conv1.weight",
        other_names={"0": "conv1", "3": "conv2", "7": "fc1", "9": "fc2", "11": "fc3"},
        build=builders.lenet,
    ),
    "alexnet": Architecture(
        AlexNet,
        preprocessing={"size": 224, **IMAGENET},
        torchvision_file="alexnet-owt-7be5be79.pth",
        markers={"features.0.weight": 11},
        stem="features.0.weight",
        package="torchvision",
        build=builders.from_torchvision("alexnet"),
    ),
    "vgg16": Architecture(
        VGG16,
        preprocessing={"size": 224, **IMAGENET},
        timm_tag="vgg16.tv_in1k",
        fingerprints=("beb75c0409eaa0d3", "dfa93864604340ba", "c62916391acf3732"),
        markers={"features.28.weight": 3},
        stem="features.0.weight",
        other_names={
            "pre_logits.fc1": "classifier.0",
            "pre_logits.fc2": "classifier.3",
            "head.fc": "classifier.6",
        },
        package="torchvision",
        build=builders.from_torchvision("vgg16"),
    ),
    "googlenet": Architecture(
        GoogLeNet,
        preprocessing={"size": 224},
        markers={"inception3a.branch3.1.weight": 5},
        stem="conv1.weight",
        build=builders.googlenet,
    ),
    "googlenet_bn": Architecture(
        GoogLeNetBN,
        preprocessing={"size": 224},
        markers={"inception3a.branch3.1.conv.weight": 5},
        stem="conv1.conv.weight",
        build=builders.googlenet,
    ),
    "googlenet_torchvision": Architecture(
        GoogLeNetTorchvision,
        preprocessing={"size": 224},
        torchvision_file="googlenet-1378be20.pth",
        markers={"inception3a.branch3.1.conv.weight": 3},
        stem="conv1.conv.weight",
        package="torchvision",
        build=builders.googlenet_torchvision,
    ),
    "inception_v2": Architecture(
        InceptionV2,
        preprocessing={
            "size": 224,
            "mean": (104 / 255, 117 / 255, 128 / 255),
            "std": (1 / 255,) * 3,
            "bgr": True,
        },
        markers={"inception_3a_double_3x3_1.weight": 3},
        stem="conv1_7x7_s2.weight",
        package="pretrainedmodels",
        build=builders.bninception,
        flat_names=True,
    ),
    "inception_v3": Architecture(
        InceptionV3,
        preprocessing={"size": 299, "interpolation": "bicubic"},
        timm_tag="inception_v3.tv_in1k",
        fingerprints=("efdfd2192e9051e1", "7be912797f8d7d30", "338a35d9c0c69e57"),
        markers={"Mixed_5b.branch5x5_2.conv.weight": 5},
        stem="Conv2d_1a_3x3.conv.weight",
        package="torchvision",
        build=builders.inception_v3,
    ),
    "inception_v4": Architecture(
        InceptionV4,
        preprocessing={"size": 299, "interpolation": "bicubic"},
        timm_tag="inception_v4.tf_in1k",
        fingerprints=("8fec1f433c30f4a3", "229e35b5ddc569be", "9a92288a7ac72820"),
        markers={"features.3.conv.conv.weight": 3},
        stem="features.0.conv.weight",
        package="timm",
        build=builders.from_timm("inception_v4"),
        keeps_aux_heads=False,
    ),
    "inception_resnet_v1": Architecture(InceptionResNetV1),
    "inception_resnet_v2": Architecture(
        InceptionResNetV2,
        preprocessing={"size": 299, "crop_fraction": 0.8975, "interpolation": "bicubic"},
        timm_tag="inception_resnet_v2.tf_in1k",
        fingerprints=("54ec3c8d325149bd", "f561ce09feb0aae5", "b703c38a81358b33"),
        markers={"mixed_5b.branch1.1.conv.weight": 5},
        stem="conv2d_1a.conv.weight",
        package="timm",
        build=builders.from_timm("inception_resnet_v2"),
        keeps_aux_heads=False,
    ),
}
