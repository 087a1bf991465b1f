"""Compiles LLVM IR to machine code and loads it, through a size-limited disk cache."""

import functools
import weakref
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from opserve_kernels.cpu.target import Target
from opserve_kernels.cpu.task import CompilableKernel
from opserve_kernels.runtime.kernel_cache import BinaryCache

# An LLJIT instance takes 170 KiB, and retains 10 KiB of each unloaded library while it exists.
_LIBRARIES_PER_JIT = 32


def get_host_target() -> Target:
    """Return the target that describes this machine's processor."""
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@dataclass(frozen=True)
class LoadedFunction:
    """The `address` of loaded machine code, which is unloaded when this object is collected."""

    address: int


class JitCompiler:
    """Loads machine code for `target`, and caches the object code in `cache_dir`, if any."""

    def __init__(self, target: Target, cache_dir: Path | None) -> None:
        self.target = target
        self.cache = BinaryCache(cache_dir, f"{llvm.llvm_version_info} {target}")
        _initialize_llvm()
        self._jit: llvm.LLJIT
        self._library_count = 0

    def load(self, source: str) -> LoadedFunction:
        """Load the LLVM IR `source`, compiling it in this process unless it is cached."""
        entry = self.cache.get_entry(source)
        compile_for_target = functools.partial(compile_source, self.target)
        binary = entry.read_binary() or entry.build_binary(compile_for_target, source)
        return self.load_binary(binary)

    def load_binary(self, binary: bytes) -> LoadedFunction:
        """Link the object code `binary`, and return its function named `run`."""
        if self._library_count % _LIBRARIES_PER_JIT == 0:
            self._jit = llvm.create_lljit_compiler()
        self._library_count += 1
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        library = builder.export_symbol("run").link(self._jit, f"kernel{self._library_count}")
        function = LoadedFunction(library["run"])
        weakref.finalize(function, _unload_library, library, self._jit).atexit = False
        return function


def compile_kernel(target: Target, kernel: CompilableKernel) -> bytes:
    """Generate the source of `kernel` for `target`, and return its object code."""
    return compile_source(target, kernel.generate_source(target))


def compile_source(target: Target, source: str) -> bytes:
    """Return the object code, for `target`, of the LLVM IR `source`.

    Kernels are emitted already vectorized and unrolled, so a few cheap passes suffice.
    """
    machine = _create_target_machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return bytes(machine.emit_object(module))


def _unload_library(library: llvm.ResourceTracker, jit: llvm.LLJIT) -> None:
    """Unload `library`. The reference to its `jit` keeps that alive until then."""
    library.close()


def _initialize_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def _create_target_machine(target: Target) -> llvm.TargetMachine:
    _initialize_llvm()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )
