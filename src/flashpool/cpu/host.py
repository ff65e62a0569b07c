"""The processor that kernels are compiled for."""

from __future__ import annotations

from dataclasses import dataclass

import llvmlite.binding as llvm
import torch


@dataclass(frozen=True)
class Host:
    triple: str
    name: str
    features: frozenset[str]

    @classmethod
    def detect(cls) -> Host:
        present = frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
        return cls(llvm.get_process_triple(), llvm.get_host_cpu_name(), present)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        """Where registers hold 16 bytes, two at a time keep the pipelines as busy."""
        return 64 if self.has_mask_registers else 32

    @property
    def registers(self) -> int:
        """How many vectors of `vector_bytes` it holds."""
        return 32 if self.has_mask_registers else 16

    @property
    def has_mask_registers(self) -> bool:
        return {"avx512bw", "avx512vl"} <= self.features

    @property
    def converts_half(self) -> bool:
        return "f16c" in self.features or not self.is_x86

    def lanes(self, dtype: torch.dtype) -> int:
        """Elements in one vector. Narrow ones are counted as the 32 bits that they may widen to."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    def masks_memory(self, itemsize: int) -> bool:
        """Whether loads and stores of such elements take a mask."""
        return self.has_mask_registers or ("avx2" in self.features and itemsize >= 4)
