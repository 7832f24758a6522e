"""Compiles the Triton kernels for a GPU that is not there. The benchmark of kernels uses it too."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import molbatch as mb
from molbatch.nn.fusion import kernels
from molbatch.nn.fusion.stepwise import run_stepwise


@contextmanager
def record_kernels():
    """Let torch compute each kernel in its place, and yield the first call of each."""
    calls = {}

    def record(program, extent, inputs):
        call = kernels.Kernel(program, inputs[0].dtype, extent.channels, bool(extent.pairs), False)
        calls.setdefault(call.source.text, (call, extent, inputs))
        return run_stepwise(program, extent, inputs)

    with mock.patch.object(kernels, "run_kernel", record), mb.nn.backend("triton"):
        yield calls.values()


def compile_kernel(capability, kernel, extent, inputs):
    """Return what Triton would launch on a GPU of that compute capability, such as 90."""
    gpu = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    arguments, _ = kernel.arguments(extent, inputs)
    with mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=gpu)):
        return kernel.function.warmup(*arguments, grid=(1,), num_warps=kernel.source.warps)


def count_registers(compiled):
    """Return a thread's registers and its spilled bytes, by the `ptxas -v` that Triton brings."""
    ptx = compiled.asm["ptx"]
    target = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return [int(re.search(rf"(\d+) {what}", log)[1]) for what in ("registers", "bytes spill")]
