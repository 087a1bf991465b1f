"""NVRTC compiles each template for real GPU architectures, which needs no driver."""

import re

import pytest

from opserve_core.dtypes import DType
from opserve_core.ir.function import Function
from opserve_core.ir.node import make_placeholder
from opserve_core.ir.types import TensorType
from opserve_core.ops import OPS
from opserve_core.transforms.call import Call, Kind
from opserve_kernels.compiler.pipeline import compile_graph
from opserve_kernels.cost_model import GPU
from opserve_kernels.cuda.backend import KernelTask, build_program
from opserve_kernels.schedule.program import iterate_tasks
from tests.gpu.kernel_cases import SCHEDULE_CASES, TEMPLATE_CASES
from tests.ops.support.dtypes import ALL, F32

pytest.importorskip("cuda.bindings", reason="NVRTC is for Linux")
from opserve_kernels.cuda.nvrtc import NvrtcCompiler

CASES = [
    *(
        pytest.param(case, d, id=f"{name}-{d}")
        for name, case in TEMPLATE_CASES.items()
        for d in ALL
    ),
    *(pytest.param(case, F32, id=name) for name, case in SCHEDULE_CASES.items()),
]


def generate_sources(case, dtype):
    inputs = [make_placeholder(TensorType(DType(dtype.name), shape)) for shape in case.shapes]
    call = Call(
        lambda x: OPS[case.op].apply(x, case.attrs), inputs, Kind(case.get_call_kind(dtype))
    )
    program = build_program(compile_graph(Function(inputs, call.build_outputs()), GPU, verify=True))
    tasks = iterate_tasks(program.tasks)
    return {task.variant.generate_source() for task in tasks if isinstance(task, KernelTask)}


@pytest.mark.parametrize("architecture", ["80", "90"])
@pytest.mark.parametrize(("case", "dtype"), CASES)
def test_kernels_compile_without_spills_or_warnings(architecture, case, dtype):
    for source in generate_sources(case, dtype):
        cubin, log = NvrtcCompiler(architecture, None).compile(source, ["--ptxas-options=-v"])
        assert cubin.startswith(b"\x7fELF")
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
        assert "warning" not in log


@pytest.mark.parametrize("name", TEMPLATE_CASES)
def test_kernels_compile_with_64_bit_indices(name, monkeypatch):
    for module in ("kernel", "kernels.prefix_scan"):
        monkeypatch.setattr(f"opserve_kernels.cuda.{module}.INT32_INDEX_LIMIT", 0)
    for source in generate_sources(TEMPLATE_CASES[name], F32):
        assert "#define INDEX i64" in source
        assert "warning" not in NvrtcCompiler("90", None).compile(source, [])[1]
