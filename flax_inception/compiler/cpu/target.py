"""The processor that kernels are made for."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from ...errors import UserError

ROWS = 6  # the pixels that the microkernel takes at a time


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def lanes(self) -> int:
        """The float32 values in a vector."""
        return 16 if self.has_masks else 8 if {"avx2", "fma"} <= self.features else 4

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def panel(self) -> int:
        """The vectors of sums in each of the `ROWS`. They take 24 of 32 registers, or 12 of 16."""
        return 4 if self.has_masks or not self.is_x86 else 2

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_masks(self) -> bool:
        return {"avx512bw", "avx512vl", "avx512dq"} <= self.features

    @property
    def has_bfloat16(self) -> bool:
        return self.has_masks and "avx512bf16" in self.features

    @property
    def has_vnni(self) -> bool:
        return "avx512vnni" in self.features if self.has_masks else "avxvnni" in self.features


# The features that FLAX_INCEPTION_ISA leaves an x86 processor, for tests and comparisons.
LIMITS = {
    "sse": {"sse2", "ssse3", "sse4.1", "sse4.2"},
    "avx2": {"sse4.2", "avx", "avx2", "fma", "bmi", "bmi2"},
    "avxvnni": {"sse4.2", "avx", "avx2", "fma", "bmi", "bmi2", "avxvnni"},
    "avx512": {"avx2", "fma", "bmi", "bmi2", "avx512f", "avx512bw", "avx512vl", "avx512dq"},
}


def current() -> Target:
    return _host(os.environ.get("FLAX_INCEPTION_ISA", ""))


@cache
def _host(limit: str) -> Target:
    triple = llvm.get_process_triple()
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    if not limit:
        return Target(triple, llvm.get_host_cpu_name(), features)
    if limit not in LIMITS:
        raise UserError(f"FLAX_INCEPTION_ISA must be one of {', '.join(LIMITS)}, not {limit!r}.")
    return Target(triple, "", features & LIMITS[limit])
