"""Vectors in each type and on each instruction set. No other file names an instruction."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from .builder import (
    BOOL,
    F32,
    I8,
    I16,
    I32,
    VOID,
    Value,
    Vector,
    call,
    constant,
    maximum,
    minimum,
    switch,
    vector,
    where,
)
from .program import Type
from .target import Target

STORAGE = {Type.FLOAT32: I32, Type.BFLOAT16: I16, Type.UINT8: I8, Type.INT16: I16}
LINE = 64  # the bytes in a line of the cache
AHEAD = 4096  # the bytes to prefetch ahead of a stream, since the processor stops at each page
ROUNDER = 1.5 * 2**23  # adding this leaves a float32's nearest whole number in its low bits


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


class Lanes(NamedTuple):
    """Reads and writes a vector, or the part of it that `mask` picks. It touches no other byte."""

    width: int
    mask: Value | None = None

    def load(self, address: Value, element: ir.Type) -> Value:
        kind = Vector(element, self.width)
        if self.mask is None:
            return address.load(kind)
        name = f"llvm.masked.load.v{self.width}{element}.p0"
        return call(name, kind, address.pointer, constant(1, I32), self.mask, constant(0, kind))

    def store(self, address: Value, values: Value) -> None:
        if self.mask is None:
            return address.store(values)
        name = f"llvm.masked.store.v{self.width}{values.element}.p0"
        call(name, VOID, values, address.pointer, constant(1, I32), self.mask)
        return None

    def read(self, address: Value, stored: Type) -> Value:
        """As float32."""
        bits = self.load(address, STORAGE[stored]).to(I32)
        if stored == Type.UINT8:
            return bits.to(F32)
        return (bits << 16 if stored == Type.BFLOAT16 else bits).view(Vector(F32, self.width))


def first_lanes(target: Target, left: Value, count: int | None = None) -> Iterator[Lanes]:
    """The lanes of a vector that hold one of the `left` values. Where masks are slow, the body is
    written twice, and a whole vector does without."""
    count = count or target.lanes
    for partial in [True] if target.has_masks else switch((left < count).to(I32), [False, True]):
        used = minimum(left, count).to(I8)
        yield Lanes(count, vector(range(count), I8) < used if partial else None)


def narrow(target: Target, values: Value, stored: Type) -> Value:
    """float32 as the bits of the nearest value of another type. uint8 saturates."""
    lanes: Any = values.lanes
    if stored == Type.UINT8:
        values = minimum(maximum(values, 0), 255)
    if stored in (Type.UINT8, Type.INT16):
        return (values + ROUNDER).view(Vector(I32, lanes)).to(STORAGE[stored])
    bits = values.view(Vector(I32, lanes))
    if stored == Type.FLOAT32:
        return bits
    if target.has_bfloat16:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        return call(name, Vector(_BFloat(), lanes), values).view(Vector(I16, lanes))
    nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
    return (where(values.equals(values), nearest_even, 0x7FC00000) >> 16).to(I16)


def store_in_word(address: Value, values: Value, number: Value) -> None:
    """A vector of words holds the values of one row, or of two in a narrow type. Write those of the
    row `number`. An even row clears the other half, so an odd count of rows ends in zeros."""
    if values.element == I32:
        return address.store(values)
    odd, words = (number & 1).to(I32), values.to(I32)
    return address.store((address.load(words.type) & (odd * 0xFFFF)) | (words << (odd << 4)))


def dot(target: Target, factors: Type, sums: Value, a: Value, b: Value) -> Value:
    """Add to each of the `sums` the products of the values in its four bytes of `a` and `b`.

    Sums are float32, or int32 for integers. With uint8, `a` is unsigned and `b` signed.
    """
    lanes = target.lanes
    if factors == Type.FLOAT32:
        return sums + a.view(sums.type) * b.view(sums.type)
    if factors == Type.BFLOAT16:
        pairs = Vector(_BFloat(), 2 * lanes)
        return call(
            "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, b.view(pairs), a.view(pairs)
        )
    if target.has_vnni:
        name = "vpdpbusd" if factors == Type.UINT8 else "vpdpwssd"
        return call(f"llvm.x86.avx512.{name}.{32 * lanes}", sums.type, sums, a, b)
    if factors == Type.UINT8 and "i8mm" in target.features:
        a, b = a.view(Vector(I8, 16)), b.view(Vector(I8, 16))
        return call("llvm.aarch64.neon.usdot.v4i32.v16i8", sums.type, sums, a, b)
    a, b = a.view(Vector(I16, 2 * lanes)), b.view(Vector(I16, 2 * lanes))
    if factors == Type.UINT8:  # the even bytes, and then the odd ones
        sums += _pair_sums(target, a & 255, (b << 8) >> 8)
        a, b = (a >> 8) & 255, b >> 8
    return sums + _pair_sums(target, a, b)


def _pair_sums(target: Target, a: Value, b: Value) -> Value:
    wide = Vector(I32, target.lanes)
    if target.is_x86:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[target.lanes]
        return call(f"llvm.x86.{name}", wide, a, b)
    a, b = a.view(wide), b.view(wide)
    return ((a << 16) >> 16) * ((b << 16) >> 16) + (a >> 16) * (b >> 16)


def lane_sums(vectors: list[Value]) -> Value:
    """A vector of each one's sum. There may be as many as there are lanes."""
    lanes: Any = vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        vectors = [a.shuffle(b, evens) + a.shuffle(b, odds) for a, b in pairs]
    return vectors[0]


def transposed(rows: list[Value]) -> list[Value]:
    """As many vectors as there are lanes. It interleaves their two halves again and again."""
    lanes, half = len(rows), len(rows) // 2
    orders = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        rows = [rows[i].shuffle(rows[i + half], order) for i in range(half) for order in orders]
    return rows


def unsigned_maximum(a: Value, b: Value) -> Value:
    return call(f"llvm.umax.v{a.lanes}{a.element}", a.type, a, b)


def sqrt(values: Value) -> Value:
    return call(f"llvm.sqrt.v{values.lanes}f32", values.type, values)


def prefetch(address: Value) -> None:
    """Into the second-level cache. Any address will do."""
    call("llvm.prefetch.p0", VOID, address.pointer, *(constant(n, I32) for n in (0, 2, 1)))


def fill(address: Value, byte: Value, size: Value) -> None:
    call("llvm.memset.p0.i64", VOID, address.pointer, byte.to(I8), size, constant(0, BOOL))


def pause(target: Target) -> None:
    """Tell the core that this loop is only waiting."""
    if target.is_x86:
        call("llvm.x86.sse2.pause", VOID)
    else:
        call("llvm.aarch64.hint", VOID, constant(1, I32))
