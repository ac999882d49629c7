"""The files of `torch.save`, read as data. Nothing that a file names is imported or called.

Each class or function in the pickle becomes an inert record of what the pickle does to it. Tensors,
arrays and containers are then built from those records, so any object may lie beside the weights.
"""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from ..errors import UserError

STORAGE_TYPES = {
    "Double": "f8",
    "Float": "f4",
    "Half": "f2",
    "BFloat16": jnp.bfloat16,
    "Long": "i8",
    "Int": "i4",
    "Short": "i2",
    "Char": "i1",
    "Bool": "?",
    "ComplexFloat": "c8",
    "ComplexDouble": "c16",
}
REMEDY = "Save only the weights: torch.save(model.state_dict(), path)."


@dataclass(frozen=True)
class Opaque:
    """Stands for an object that is no plain data."""

    name: str


class _Record:
    """The arguments, state and items that the pickle gave to the class or function `name`."""

    name = ""
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *args: Any, **_: Any) -> "_Record":
        record = super().__new__(cls)
        record.args, record.state, record.entries, record.elements = args, None, {}, []
        return record

    def __call__(self, *args: Any) -> "_Record":
        return _Record(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, elements: list[Any]) -> None:
        self.elements += elements


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # for the bytes of Python 2's arrays
        self.types: dict[str, np.dtype] = {}  # of each storage, by its key

    def find_class(self, module: str, name: str) -> type[_Record]:
        return type("Record", (_Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> _Record:
        if identity[0] == "module":  # the older format tags the classes of whole modules
            return identity[1]
        kind, key = identity[1].name.rpartition(".")[2].removesuffix("Storage"), identity[2]
        self.types[key] = np.dtype(STORAGE_TYPES.get(kind, "u1"))
        return _Record(key)


def read_pth(path: Path) -> Any:
    """What was saved, with arrays for tensors and dicts for objects that only hold attributes."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            saved, storages = _read_zip(file) if zipped else _read_pickles(file)
        return _Builder(storages).plain(saved)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"{path} is damaged, or is no state dict (TorchScript is not read). {REMEDY}"
        ) from error


def _read_zip(file: IO[bytes]) -> tuple[Any, dict[str, np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in members:
            raise pickle.UnpicklingError("TorchScript")
        if not members["data.pkl"].CRC:  # saved under torch.serialization.set_crc32_options(False)
            for info in members.values():
                del info.CRC
        with archive.open(members["data.pkl"]) as pickled:
            saved = (unpickler := _Unpickler(pickled)).load()
        return saved, {
            key: np.frombuffer(archive.read(members[f"data/{key}"]), dtype)
            for key, dtype in unpickler.types.items()
        }


def _read_pickles(file: IO[bytes]) -> tuple[Any, dict[str, np.ndarray]]:
    """The format before PyTorch 1.6: five pickles, then each storage after its length."""
    for _ in ("magic number", "protocol", "system"):
        _Unpickler(file).load()
    saved, storages = (unpickler := _Unpickler(file)).load(), {}
    for key in _Unpickler(file).load():
        dtype, length = unpickler.types[key], int.from_bytes(file.read(8), "little")
        storages[key] = np.frombuffer(file.read(length * dtype.itemsize), dtype, length)
    return saved, storages


class _Builder:
    """Turns records into plain data, each once, since a pickle may share objects or loop."""

    def __init__(self, storages: dict[str, np.ndarray]) -> None:
        self.storages = storages
        self.built: dict[int, tuple[Any, Any]] = {}  # the source is kept, so that its id is too

    def plain(self, value: Any) -> Any:
        if not isinstance(value, _Record | dict | list | tuple):
            return Opaque(getattr(value, "name", "")) if isinstance(value, type) else value
        if id(value) not in self.built:
            self.built[id(value)] = value, None
            self.built[id(value)] = value, self._build(value)
        return self.built[id(value)][1]

    def _build(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._key(key): self.plain(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(element) for element in value]
        match value.name.rpartition(".")[2], value.args, value.state:
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, start, shape, steps, *_), _:
                data = self.storages[storage.args[0]]
                strides = [step * data.itemsize for step in steps]
                return np.ndarray(
                    shape, data.dtype, data.view("u1"), start * data.itemsize, strides
                )
            case "_rebuild_from_type_v2", (rebuild, _, args, _), _:  # a subclass of Tensor
                return self.plain(rebuild(*args))
            case name, (data, *_), _ if name.startswith(("_rebuild_parameter", "_rebuild_device")):
                return self.plain(data)
            case "encode", (str(text), "latin1"), _:  # bytes, in protocol 2
                return text.encode("latin1")
            case "_reconstruct", _, (_, shape, dtype, fortran, data):
                return self._array(data, dtype, shape, "F" if fortran else "C")
            case "_frombuffer", (data, dtype, shape, order, *_), _:
                return self._array(data, dtype, shape, order)
            case "scalar", (dtype, data), _:
                return self._array(data, dtype, (1,), "C")[0]
            case "OrderedDict", (list(pairs),), _:  # as Python 2 wrote it
                return self.plain(dict(pairs))
            case _, _, {"_modules": _}:
                return Opaque(value.name)
            case _, _, {"_content": content} | {"_val": content}:  # OmegaConf's nodes
                return self.plain(content)
        content = value.entries or value.elements or value.state
        return self.plain(content) if isinstance(content, dict | list) else Opaque(value.name)

    def _key(self, key: Any) -> Any:
        built = self.plain(key)
        return built if isinstance(built, str | int | np.generic) else key

    def _array(self, data: Any, dtype: _Record, shape: tuple[int, ...], order: Any) -> Any:
        code, data = dtype.args[0], self.plain(data)
        data = data.encode("latin1") if isinstance(data, str) else data
        if isinstance(data, list):  # an array of objects, such as pandas gives for names
            return data
        if code[0] not in "biufcU" or not isinstance(data, bytes | bytearray):
            return [Opaque("numpy.ndarray")]
        return np.frombuffer(data, dtype.state[1] + code).reshape(shape, order=order)
