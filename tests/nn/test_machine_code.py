"""The CPU's routines against torch, for this processor and for others."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from fusion_support import PROGRAM, force_step
from hypothesis import given, strategies as st
from llvmlite import binding as llvm
from nn_support import REVISED, packed, seeded
from torch.testing import assert_close

import molbatch as mb
from molbatch.nn.fusion import Operand, Program, loops, machine_code, matrices, run
from molbatch.nn.fusion.machine_code import Processor
from molbatch.nn.fusion.schedules import FIRST_BASE, Argument, Matrix, Schedule
from molbatch.nn.fusion.team import SHARDS

SIDES = st.integers(1, 90)


def address(tensor):
    return Argument(offset=tensor.data_ptr())


@given(SIDES, SIDES, SIDES, st.sampled_from([torch.float32, torch.float64]))
def test_products_and_transpositions_are_torchs(m, n, k, dtype):
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randn(s, generator=generator, dtype=dtype) for s in ((k, m), (k, n), (m, n)))
    # A row on each side shows any write out of bounds.
    product, transposed = torch.full((m + 2, n), 7, dtype=dtype), torch.empty(n, k, dtype=dtype)
    schedule = Schedule(dtype, 1)
    schedule.begin_stage(SHARDS)
    result, left, right, plus = (Matrix(address(t), t.shape[1]) for t in (product[1:], a, b, c))
    schedule.add_product((m, n, k), result, left.transposed, right, plus, (0.25, 0.5))
    schedule.add_transposition((k, n), address(b), address(transposed))
    schedule.run(np.zeros(FIRST_BASE, np.int64))
    assert_close(product[1:-1], 0.25 * c + 0.5 * a.T @ b)
    assert (product[[0, -1]] == 7).all() and torch.equal(transposed, b.T)


def test_the_exponential_is_exact_to_rounding_and_keeps_what_is_not_finite():
    program = Program.of(lambda x: [[x[0].exp()]], [Operand()], [Operand()])
    x = torch.cat([torch.linspace(-87, 88, 2001), torch.tensor([torch.nan, torch.inf, 200, -1e9])])
    (found,) = run(program, "loops", x[None])
    assert_close(found[0], x.exp(), rtol=3e-7, atol=1e-38, equal_nan=True)


@pytest.mark.parametrize(
    ("processor", "register"),
    [
        (Processor("x86_64-unknown-linux-gnu", "x86-64", "+sse2"), "%xmm"),
        (Processor("x86_64-unknown-linux-gnu", "znver3", "+avx,+avx2,+fma"), "%ymm"),
        (Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"), "%zmm"),
        (Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), ".4s"),
    ],
)
def test_routines_fill_the_vectors_of_each_processor(monkeypatch, processor, register):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = processor.target_machine()
    except RuntimeError:
        pytest.skip("this build of LLVM has no such target")
    monkeypatch.setattr(machine_code, "this_processor", lambda: processor)
    loop = loops.write_loop(PROGRAM, torch.float32, 32)
    for routine in loop, matrices.write_product(torch.float32, 0.0, 1.0):
        assert routine.lanes == {"%ymm": 8, "%zmm": 16}.get(register, 4)
        assert register in machine.emit_assembly(llvm.parse_assembly(routine.source()))


def compare_with_torch(processor):
    machine_code.this_processor = matrices.this_processor = lambda: processor
    for dtype, tolerance in (torch.float32, 1e-3), (torch.float64, 1e-9):
        model = seeded(REVISED, layers=2).to(dtype).train()
        with mb.nn.backend("torch"):
            expected = force_step(model, packed())
        found = force_step(model, packed())
        assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("features", ["+sse2", "+avx,+avx2,+fma"])
def test_narrower_vectors_give_torchs_forces_and_gradients(features):
    own = machine_code.this_processor()
    narrower = Processor(own.triple, "x86-64", features)
    if own.vector_bytes <= narrower.vector_bytes:
        pytest.skip("this processor's own vectors are no wider")
    # A process keeps the routines that it has loaded.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(compare_with_torch, narrower).result()


def test_a_damaged_or_missing_cache_costs_only_a_compilation(tmp_path, monkeypatch):
    monkeypatch.setattr(machine_code, "cache_folder", lambda _: tmp_path)
    assert machine_code._read_or_make("routine", lambda: b"first") == b"first"
    assert machine_code._read_or_make("routine", lambda: b"second") == b"first"
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert machine_code._read_or_make("routine", lambda: b"third") == b"third"
    monkeypatch.setattr(machine_code, "cache_folder", lambda _: path / "beneath a file")
    assert machine_code._read_or_make("routine", lambda: b"fourth") == b"fourth"
