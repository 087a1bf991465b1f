"""Compiles CUDA source to a cubin. CuPy's own compiler would flush subnormals to zero."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from opserve_kernels.cuda.kernel import KernelVariant
from opserve_kernels.runtime.kernel_cache import BinaryCache

_OPTIONS = (
    "--std=c++17",
    "--fmad=false",  # a multiply-add is fused only where a kernel calls fma
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "--diag-suppress=177",  # unused declarations, which every kernel has
)


class NvrtcCompiler:
    """Compiles for the compute capability `architecture`, and caches cubins in `cache_dir`."""

    def __init__(self, architecture: str, cache_dir: Path | None) -> None:
        (supported,) = _check_status(nvrtc.nvrtcGetSupportedArchs())
        if int(architecture) not in supported:
            names = ", ".join(f"sm_{version}" for version in supported)
            raise RuntimeError(f"it is an sm_{architecture}, and NVRTC compiles for {names}")
        self._options = [*_OPTIONS, f"--gpu-architecture=sm_{architecture}"]
        version = _check_status(nvrtc.nvrtcVersion())
        self.cache = BinaryCache(cache_dir, f"nvrtc {version} {self._options}")

    def compile_kernel(self, variant: KernelVariant) -> bytes:
        """Generate the source of `variant`, and return its cubin."""
        return self.compile(variant.generate_source())[0]

    def compile(self, source: str, extra_options: Sequence[str] = ()) -> tuple[bytes, str]:
        """Compile `source` with `extra_options`, and return the cubin and the compiler's log."""
        options = [option.encode() for option in (*self._options, *extra_options)]
        (program,) = _check_status(
            nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
        )
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = _read_output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            log_text = log.rstrip(b"\0").decode()
            if status:
                raise RuntimeError(f"kernel compilation failed: {log_text}")
            return _read_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log_text
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def _read_output(program: object, get_size: Any, get_content: Any) -> bytes:
    """Return the log or cubin of `program`, through NVRTC's pair of functions for it."""
    content = bytearray(*_check_status(get_size(program)))
    _check_status(get_content(program, content))
    return bytes(content)


def _check_status(result: Sequence[Any]) -> Sequence[Any]:
    """Return the values that follow the status in an NVRTC `result`. Raise if it is an error."""
    if result[0]:
        raise RuntimeError(f"NVRTC failed: {result[0]!r}")
    return result[1:]
