"""The image files below a folder, each once, however its links run."""

# Strings keep the user's spelling of a path, and are many times quicker than pathlib.
# ruff: noqa: PTH100, PTH110, PTH112, PTH113, PTH114, PTH115, PTH118, PTH119, PTH120

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from operator import attrgetter
from typing import NamedTuple

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
LITTER = {  # and all that starts with a dot
    *("__MACOSX", "__pycache__", "@eaDir"),
    *("$RECYCLE.BIN", "System Volume Information", "lost+found"),  # at the top of a drive
}


class Link(NamedTuple):
    """A symbolic link with an image's name."""

    path: str


class Folder:
    """A folder that is scanned once, when it is first looked into."""

    def __init__(self, path: str, parent: "Folder | None" = None, link: bool = False) -> None:
        self.path, self.parent, self.link = path, parent, link
        self.name = os.path.basename(path if parent else os.path.abspath(path))
        self.real: str = (
            os.path.join(parent.real, self.name) if parent and not link else os.path.realpath(path)
        )
        self.error: OSError | None = None

    @cached_property
    def entries(self) -> "list[str | Link | Folder]":
        """Images and folders by name. A folder that cannot be read is one unreadable image."""
        try:
            found = sorted(os.scandir(self.path or "."), key=attrgetter("name"))
        except OSError as error:
            self.error = error
            return [self.path]
        start = 0 if self.path else len("./")
        entries = (self._entry(e, e.path[start:]) for e in found if is_visible(e.name))
        return [entry for entry in entries if entry]

    @cached_property
    def folders(self) -> "list[Folder]":
        """Those directly inside that have images, at any depth."""
        return [e for e in self.entries if isinstance(e, Folder) and e._has_images(set())]

    @property
    def has_own_images(self) -> bool:
        return not all(isinstance(entry, Folder) for entry in self.entries)

    def _has_images(self, seen: set[str]) -> bool:
        if self.real in seen:
            return False
        seen.add(self.real)
        inside = (entry for entry in self.entries if isinstance(entry, Folder))
        return self.has_own_images or any(folder._has_images(seen) for folder in inside)

    def _entry(self, entry: os.DirEntry, path: str) -> "str | Link | Folder | None":
        image = entry.name.lower().endswith(SUFFIXES)
        if not entry.is_symlink():  # scandir knows this much without a stat
            return Folder(path, self) if entry.is_dir() else path if image else None
        if os.path.isdir(path):
            folder = Folder(path, self, link=True)
            return None if self._lies_in(folder.real) else folder
        if not image and "." not in entry.name and not os.path.exists(path):
            warnings.warn(f"Left out {path}: the link leads nowhere", stacklevel=1)
        return Link(path) if image else None

    def _lies_in(self, real: str) -> bool:
        """Whether a link to `real` leads back up."""
        inside = os.path.join(self.real, "").startswith(os.path.join(real, ""))
        return inside or (self.parent is not None and self.parent._lies_in(real))


def image_files(folder: str | os.PathLike) -> Iterator[str]:
    """Every image in the folder and below it, in sorted order. Links are followed."""
    return iter(list_once([Folder(os.fspath(folder))])[0])


def list_once(
    roots: Sequence[Folder], skip: Callable[[Folder], bool] = lambda folder: False
) -> list[list[str]]:
    """The images of each root. A file is listed in its own place if it can be, else at a link."""
    owners = _owners(roots, skip)
    linked: set[str] = set()
    real_folder = cache(os.path.realpath)

    def is_new(link: Link) -> bool:
        folder, name = os.path.split(target := _target(link.path, real_folder))
        listed = folder in owners and is_visible(name) and name.lower().endswith(SUFFIXES)
        if target in linked or (listed and os.path.isfile(target)):
            return False
        linked.add(target)
        return True

    def walk(folder: Folder) -> Iterator[str]:
        for entry in folder.entries if owners.get(folder.real) is folder else ():
            if isinstance(entry, str):
                yield entry
            elif isinstance(entry, Folder):
                yield from walk(entry)
            elif is_new(entry):
                yield entry.path

    return [list(walk(root)) for root in roots]


def _owners(roots: Iterable[Folder], skip: Callable[[Folder], bool]) -> dict[str, Folder]:
    """For each real folder, the way to it through the fewest links."""
    owners: dict[str, Folder] = {}

    def claim(folder: Folder) -> None:
        if not skip(folder) and owners.setdefault(folder.real, folder) is folder:
            for entry in folder.entries:
                if isinstance(entry, Folder):
                    (queue.append if entry.link else claim)(entry)

    queue = sorted(roots, key=attrgetter("link"))
    for folder in queue:  # it grows meanwhile
        claim(folder)
    return owners


def _target(link: str, real_folder: Callable[[str], str]) -> str:
    """`realpath`, but quick where a million links lead into a few folders."""
    folder, name = os.path.split(os.path.join(os.path.dirname(link), os.readlink(link)))
    target = os.path.join(real_folder(folder), name)
    return os.path.realpath(target) if os.path.islink(target) else target


def is_visible(name: str) -> bool:
    return name[0] != "." and name not in LITTER
