"""ImageNet's classes, and the normalisation that most weights trained on it expect."""

from importlib import resources

from ..models.googlenet import IMAGENET_MEAN, IMAGENET_STD
from .labels import ClassNumbers

MEAN, STD = IMAGENET_MEAN, IMAGENET_STD


def default_classes(count: int) -> tuple[tuple[str, ...], tuple[str, ...] | None]:
    """Labels and WordNet ids for a head that came without them: ImageNet's, or else numbers."""
    if count not in (1000, 1001):
        return ClassNumbers.up_to(max(count, 2)), None  # one logit answers no or yes
    text = resources.files(__package__).joinpath("imagenet.txt").read_text("utf-8")
    rows = [line.split(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    if count == 1001:  # TensorFlow's heads put an unused class first
        rows.insert(0, ["n00000000", "background"])
    wordnet_ids, labels = zip(*rows, strict=True)
    return labels, wordnet_ids
