"""What archives put around their class folders: wrappers, second copies, masks and split names."""

import os
import re
from typing import NamedTuple

from ..errors import UserError
from .listing import Folder, list_once

TRAIN = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "test", "testing")  # in order of preference
SPLIT = re.compile(f"(.*?)({'|'.join(sorted(TRAIN + HELD_OUT, key=len, reverse=True))})(.*)")
FILLER = re.compile(r"[\W_\d]|set|data|images|imgs")
IMAGES = re.compile(r"(jpe?g|png)?[ _-]?(images?|imgs?)|jpe?g", re.IGNORECASE)
ANNOTATIONS = re.compile(
    r"(.*[ _-])?(annotation|mask|label|segmentation|trimap|ground.?truth|gt).*", re.IGNORECASE
)


class SplitName(NamedTuple):
    """`seg_train` is the word `train` of the data set `seg`; `test1` and `test_set` have none."""

    word: str
    dataset: str


def split_name(folder: Folder) -> SplitName | None:
    match = SPLIT.fullmatch(folder.name.lower())
    return SplitName(match[2], FILLER.sub("", match[1] + match[3])) if match else None


def names_no_class(folder: Folder) -> bool:
    """Whether a folder that stands alone only repeats what is known: `images`, `test`, `x/x`."""
    split, parent = split_name(folder), folder.parent
    repeated = parent is not None and parent.name.lower() == folder.name.lower()
    return bool(IMAGES.fullmatch(folder.name) or (split and (repeated or not split.dataset)))


def is_annotation(folder: Folder) -> bool:
    """`masks` beside `images`. Beside `no_mask`, it is a class."""
    if not (folder.parent and ANNOTATIONS.fullmatch(folder.name)):
        return False
    return any(IMAGES.fullmatch(sibling.name) for sibling in folder.parent.folders)


def contents(folder: Folder) -> list[Folder]:
    """The folders inside, without annotations, links to each other or a nested copy of them."""
    inside = [child for child in folder.folders if not is_annotation(child)]
    first = {child.real: child for child in sorted(inside, key=lambda child: child.link)[::-1]}
    inside = [child for child in inside if first[child.real] is child]
    return [child for child in inside if not _is_copy(child, inside)]


def unwrapped(folder: Folder) -> Folder:
    """Go down while there is one way only, but not into the only class."""
    inside = contents(folder)
    if len(inside) != 1:
        return folder
    inner = unwrapped(only := inside[0])
    if len(contents(inner)) > 1:
        return inner
    annotated = any(isinstance(entry, Folder) and is_annotation(entry) for entry in only.entries)
    wraps = annotated or names_no_class(only) or only.name.lower() == folder.name.lower()
    return inner if wraps and contents(inner) else folder


def relative_files(folder: Folder) -> set[str]:
    start = len(os.path.join(folder.path, ""))  # noqa: PTH118
    return {path[start:] for path in list_once([folder])[0]}


def _is_copy(folder: Folder, siblings: list[Folder]) -> bool:
    """Kaggle's archives often hold everything again, a level or two down."""
    inner = folder
    while not inner.has_own_images:
        if len(inner.folders) == len(siblings) - 1:
            others = {other.name: other for other in siblings if other is not folder}
            pairs = [(copy, others[copy.name]) for copy in inner.folders if copy.name in others]
            if others and len(pairs) == len(others):
                return _repeats(folder, pairs)
        if len(inner.folders) != 1:
            break
        inner = inner.folders[0]
    return False


def _repeats(folder: Folder, pairs: list[tuple[Folder, Folder]]) -> bool:
    if any(copy.link for copy, _ in pairs) or (len(pairs) == 1 and pairs[0][1].has_own_images):
        return False
    if all(relative_files(copy) <= relative_files(original) for copy, original in pairs):
        return True
    raise UserError(
        f"{folder.path} repeats the folders beside it, but with other images. "
        "Merge the two, or move one of them away."
    )
