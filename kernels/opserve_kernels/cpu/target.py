"""The instruction-set features that code generation depends on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A processor, identified by LLVM's target `triple`, `cpu` name and `features` string."""

    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        """The width of a vector register."""
        return 64 if self._has_feature("avx512bw") else 32 if self._has_feature("avx2") else 16

    @property
    def vector_registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.triple.startswith("x86") and self.vector_bytes < 64 else 32

    @property
    def has_fast_masked_store(self) -> bool:
        """Whether masked stores are fast. AVX2 has them, but they are very slow on AMD."""
        return self._has_feature("avx512bw")

    def has_masked_load(self, itemsize: int) -> bool:
        """Return whether there is a masked load instruction for elements of `itemsize` bytes."""
        return self._has_feature("avx2" if itemsize >= 4 else "avx512bw")

    @property
    def has_float16_conversion(self) -> bool:
        """Whether there are instructions that convert between float16 and float32."""
        return self._has_feature("f16c") or not self.triple.startswith("x86")

    def _has_feature(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")
