"""The architectures, by name."""

from typing import Any

from ..layers import Network
from .googlenet import GoogLeNet

ARCHITECTURES: dict[str, type[Network]] = {"googlenet": GoogLeNet}


def create(name: str, **options: Any) -> Network:
    return ARCHITECTURES[name](**options)
