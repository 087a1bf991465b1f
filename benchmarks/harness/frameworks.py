"""The frameworks that are timed, and the environment in which each is fastest."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Forcing OpenBLAS's kernels or cache size can halve matmul's speed.
UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")

# Keeps freed memory in the process. Page faults otherwise make a baseline up to 9 times slower.
MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "17000000000",
    "MALLOC_ARENA_MAX": "1",
}


@dataclass(frozen=True)
class Framework:
    """A timed implementation of the workloads. `package` must be installed for it to run."""

    title: str
    package: str
    entry_point: str
    """`module:function` of its adapter. A name, so that each process imports only its library."""
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)


OPSERVE = Framework("opserve", "opserve", "benchmarks.frameworks.opserve_adapter:open_adapter")
TORCH = Framework(
    "PyTorch", "torch", "benchmarks.frameworks.torch_adapter:open_adapter", MALLOC_ENVIRONMENT
)
JAX = Framework(
    "JAX",
    "jax",
    "benchmarks.frameworks.jax_adapter:open_adapter",
    MALLOC_ENVIRONMENT | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"},
)
TORCH_COMPILE = Framework(
    "torch.compile",
    "torch",
    "benchmarks.frameworks.torch_adapter:open_compiled_adapter",
    # A pool of compiler processes would start up while others are being timed.
    MALLOC_ENVIRONMENT | {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
)
NUMPY = Framework(
    "NumPy", "scipy", "benchmarks.frameworks.numpy_adapter:open_adapter", MALLOC_ENVIRONMENT
)
CUPY = Framework("CuPy", "cupy", "benchmarks.frameworks.cupy_adapter:open_adapter")
BASELINES = {"torch": TORCH, "jax": JAX, "compile": TORCH_COMPILE}
