"""PyTorch's networks with random weights, built here without the package's help."""

import pytest

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
nn, functional = torch.nn, torch.nn.functional
torch.set_num_threads(1)  # on these tiny inputs, more threads only spin

CLASSES = 7


class NamedLeNet(nn.Module):
    def __init__(self, channels=1, classes=CLASSES):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(channels, 6, 5), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = (
            nn.Linear(400, 120),
            nn.Linear(120, 84),
            nn.Linear(84, classes),
        )

    def forward(self, x):
        for conv in (self.conv1, self.conv2):
            x = functional.max_pool2d(functional.relu(conv(x)), 2)
        return self.fc3(torch.relu(self.fc2(self.fc1(x.flatten(1)).relu())))


class StackedLeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Sequential(
            *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(
                nn.Linear(400, 120),
                nn.ReLU(),
                nn.Linear(120, 84),
                nn.ReLU(),
                nn.Linear(84, CLASSES),
            ),
        )

    def forward(self, x):
        return self.stack(x)


class SamePool(nn.Module):
    """TensorFlow's padded 3x3 max-pool of stride 2: an even side is padded only at its end."""

    def forward(self, x):
        rows, columns = x.shape[2:]
        padded = functional.pad(x, (columns % 2, 1, rows % 2, 1), value=-torch.inf)
        return functional.max_pool2d(padded, 3, 2)


class Unit(nn.Conv2d):
    def __init__(self, inputs, outputs, kernel=1, stride=1):
        super().__init__(inputs, outputs, kernel, stride, kernel // 2)

    def forward(self, x):
        return super().forward(x).relu()


class PaperBlock(nn.Module):
    def __init__(self, inputs, ones, reduce3, threes, reduce5, fives, pool):
        super().__init__()
        self.branch1 = Unit(inputs, ones)
        self.branch2 = nn.Sequential(Unit(inputs, reduce3), Unit(reduce3, threes, 3))
        self.branch3 = nn.Sequential(Unit(inputs, reduce5), Unit(reduce5, fives, 5))
        self.branch4 = nn.Sequential(nn.MaxPool2d(3, 1, 1), Unit(inputs, pool))

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.children()], 1)


class PaperHead(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.conv, self.fc1, self.fc2 = (
            Unit(inputs, 128),
            nn.Linear(2048, 1024),
            nn.Linear(1024, CLASSES),
        )

    def forward(self, x):
        paper_size = x.shape[2:] == (14, 14)
        x = functional.avg_pool2d(x, 5, 3) if paper_size else functional.adaptive_avg_pool2d(x, 4)
        return self.fc2(self.fc1(self.conv(x).flatten(1)).relu())


class PaperGoogLeNet(nn.Module):
    """Table 1 of arXiv:1409.4842, without its dropout."""

    def __init__(self):
        super().__init__()
        norm = nn.LocalResponseNorm
        self.conv1, self.maxpool1, self.norm1 = Unit(3, 64, 7, 2), SamePool(), norm(5)
        self.conv2, self.conv3 = Unit(64, 64), Unit(64, 192, 3)
        self.norm2, self.maxpool2 = norm(5), SamePool()
        self.inception3a = PaperBlock(192, 64, 96, 128, 16, 32, 32)
        self.inception3b = PaperBlock(256, 128, 128, 192, 32, 96, 64)
        self.maxpool3 = SamePool()
        self.inception4a = PaperBlock(480, 192, 96, 208, 16, 48, 64)
        self.aux1 = PaperHead(512)
        self.inception4b = PaperBlock(512, 160, 112, 224, 24, 64, 64)
        self.inception4c = PaperBlock(512, 128, 128, 256, 24, 64, 64)
        self.inception4d = PaperBlock(512, 112, 144, 288, 32, 64, 64)
        self.aux2 = PaperHead(528)
        self.inception4e = PaperBlock(528, 256, 160, 320, 32, 128, 128)
        self.maxpool4 = SamePool()
        self.inception5a = PaperBlock(832, 256, 160, 320, 32, 128, 128)
        self.inception5b = PaperBlock(832, 384, 192, 384, 48, 128, 128)
        self.avgpool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.fc = nn.Linear(1024, CLASSES)

    def forward(self, x):
        auxiliary = []
        for layer in self.children():
            if not isinstance(layer, PaperHead):
                x = layer(x)
            elif self.training:
                auxiliary.append(layer(x))
        return (x, *auxiliary) if self.training else x


def bninception():
    reference = pytest.importorskip("pretrainedmodels").bninception(CLASSES, pretrained=None)
    reference.global_pool = nn.AdaptiveAvgPool2d(1)  # its 7x7 pool fits only 224 pixels
    return reference


def from_torchvision(name, **options):
    return lambda: torchvision.models.get_model(name, num_classes=CLASSES, **options)


def from_timm(name):
    return lambda: timm.create_model(name, num_classes=CLASSES)


BUILDERS = {
    "lenet": NamedLeNet,
    "lenet/stacked": StackedLeNet,
    "alexnet": from_torchvision("alexnet"),
    "vgg16": from_torchvision("vgg16"),
    "vgg16/timm": from_timm("vgg16"),
    "googlenet": PaperGoogLeNet,
    "googlenet_torchvision": from_torchvision(
        "googlenet", init_weights=False, transform_input=True
    ),
    "inception_v2": bninception,
    "inception_v3": from_torchvision("inception_v3", init_weights=False, transform_input=True),
    "inception_v3/timm": from_timm("inception_v3"),
    "inception_v4": from_timm("inception_v4"),
    "inception_resnet_v2": from_timm("inception_resnet_v2"),
}


def random_reference(builder, seed=0):
    """A module in evaluation mode in which no weight or statistic has its neutral value.

    The kernels have He's variance, so that the signal neither dies nor swamps the biases.
    """
    with torch.device("meta"):
        reference = BUILDERS.get(builder, builder)()
    reference = reference.to_empty(device="cpu").eval()
    generator = torch.Generator().manual_seed(seed)
    for key, value in reference.state_dict().items():
        if key.endswith("num_batches_tracked"):
            value.random_(1, 1000, generator=generator)
        elif value.ndim > 1:
            bound = (6 / value[0].numel()) ** 0.5
            value.uniform_(-bound, bound, generator=generator)
        elif key.endswith(("weight", "running_var")):
            value.uniform_(0.5, 1.5, generator=generator)
        else:
            value.uniform_(-0.3, 0.3, generator=generator)
    return reference


def assert_same_state(actual, expected):
    """The same keys, types and bits."""
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)
