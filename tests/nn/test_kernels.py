"""Triton's kernels: in its interpreter, compiled for GPUs, and on a GPU if there is one."""

import copy
import itertools
import os
import re
import sys

import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from fusion_support import (
    PROGRAM,
    force_step,
    plain_sample,
    run_sample,
    sample_inputs,
    third_derivative,
)
from nn_support import REVISED, packed, seeded, shaken
from stand_in import stand_in
from torch.autograd import forward_ad
from torch.autograd.profiler import profile
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import molbatch as mb
from molbatch.nn import pointwise
from molbatch.nn.domain import domain_of, set_domain
from molbatch.nn.fusion import HalfPairs, Operand, Program, backends, cutting, run, triton_source
from molbatch.nn.preparation import prepare

tl = pytest.importorskip("triton.language")
from kernels_support import compile_kernel, count_registers, record_kernels  # noqa: E402

# A kernel that fails warns, and torch then gives the right numbers in its place.
pytestmark = pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
ARCHITECTURES = [mb.nn.Moments, REVISED, mb.nn.PaiNN, mb.nn.SchNet]


@pytest.fixture(autouse=True)
def forget_failures():
    yield
    backends.GIVEN_UP.clear()


class Calls(TorchDispatchMode):
    """Counts the calls of the kernels' operation."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        self.count += operation is torch.ops.molbatch.fused.default
        return operation(*arguments, **(named or {}))


def tiny():
    """A crystal whose atoms see their own images, and a lone atom: the interpreter is slow."""
    return packed(shaken(bulk("CO", "zincblende", a=4.3)), Atoms("H"))


def with_wall(model):
    set_domain(model, True)
    domain = domain_of(model)
    domain.has_wall.fill_(True), domain.has_lone_atoms.fill_(True), domain.starts.fill_(2.0)
    domain.packing_start.fill_(0.05)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_energies_forces_stress_and_gradients_are_those_of_torch(architecture, device):
    model = with_wall(seeded(architecture, features=3, cutoff=3.2)).double().train()
    with mb.nn.backend("torch"), Calls() as calls:
        expected = force_step(model, tiny())
    assert not calls.count
    before = dict(os.environ), dict(vars(tl)), torch.get_rng_state().tolist()
    with mb.nn.backend("triton"), Calls() as calls:
        found = force_step(model.to(device), tiny().to(device))
    assert calls.count
    assert_close(found, expected, rtol=1e-9, atol=1e-11, equal_nan=True, check_device=False)
    assert before == (dict(os.environ), dict(vars(tl)), torch.get_rng_state().tolist())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channels", [1, 48, 300])
def test_any_number_of_channels_in_float32(channels, device):
    inputs = sample_inputs(channels, torch.float32, device)
    assert_close(run_sample("triton", *inputs), plain_sample(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_spare_pairs_and_no_pairs_and_no_atoms(device):
    w, u, x = sample_inputs(device=device)
    rows = torch.arange(len(w), device=device)

    def outputs(pairs, atoms, live):
        half = HalfPairs.grouped(rows[:pairs] % 2, rows[:pairs], atoms, rows[:pairs] >= live)
        spoilt = w.where(rows[:, None] < live, torch.nan)
        return run(PROGRAM, "triton", spoilt[:pairs], u[:pairs], x[:, :atoms], pairs=half)

    (sums, squares), expected = outputs(5, 5, 3), outputs(3, 5, 3)
    assert torch.equal(sums, expected[0]) and torch.equal(squares[:3], expected[1])
    assert sums.any() and not squares[3:].any()
    assert torch.equal(outputs(0, 5, 0)[0], torch.zeros_like(x))
    assert [tuple(output.shape) for output in outputs(0, 0, 0)] == [(2, 0, 11), (0, 1)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_pairs_beyond_the_cutoff_add_exactly_nothing_and_nothing_is_read(architecture):
    model = seeded(architecture, layers=1)
    inputs = prepare(model, packed(), False).inputs
    # Filler comes first here, has no reverse, and outnumbers the real pairs.
    ends = torch.zeros(2 * len(inputs.i) + 1, dtype=torch.long)
    far = torch.linspace(1, 2, len(ends)).outer(torch.tensor([model.cutoff, 0, 0]))
    filled = inputs._replace(
        i=torch.cat([ends, inputs.i]),
        j=torch.cat([ends + torch.arange(len(ends)) % 2, inputs.j]),
        vectors=torch.cat([far, inputs.vectors]),
    )

    def energies_and_slopes(inputs):
        energies = model.per_atom(inputs._replace(vectors=inputs.vectors.requires_grad_()))
        return energies["energy"], *torch.autograd.grad(energies["energy"].sum(), inputs.vectors)

    with mb.nn.backend("torch"):
        expected, _ = energies_and_slopes(inputs)
    with stand_in() as gpu:
        model.to(gpu.device)
        filled = filled._make(tensor.detach().to(gpu.device) for tensor in filled)
        with gpu.count() as counts:
            energies, slopes = energies_and_slopes(filled)
    assert counts.kernels["fused"] and not counts.reads
    assert_close(energies.cpu(), expected)
    assert slopes.any() and not slopes[: len(far)].any()


def test_a_long_program_is_cut_into_pieces_that_give_the_same(monkeypatch):
    def formula(x, y):
        early = x[0] * y[0]
        for _ in range(3):
            x = [(x[0] * x[1]).sin() + early, x[0].cos() * y[0]]
        return [[early, x[0]], [x[1]]]

    def plain(x, y):
        first, (second,) = formula(x.chunk(2, dim=1), [y])
        return torch.cat(first, dim=1), second.sum(1, keepdim=True)

    monkeypatch.setattr(cutting, "MOST_STEPS", 7)
    program = Program.of(formula, *[[Operand(2), Operand(shared=True)]] * 2)
    x, y, _ = sample_inputs()
    assert [len(chain) for chain in cutting.cut(program).values()] == [3]
    assert_close(run(program, "triton", x, y[:, :1]), plain(x, y[:, :1]))


def test_torch_func_and_forward_mode_take_plain_torch():
    x = torch.linspace(-2, 2, 6).view(2, 3).requires_grad_()
    (slope,) = torch.autograd.grad(torch.nn.functional.silu(x).sum(), x)
    with mb.nn.backend("triton"):
        scaled = torch.vmap(lambda factor: factor * pointwise.silu(x))(torch.ones(1))
        with forward_ad.dual_level(), torch.no_grad():
            dual = pointwise.silu(forward_ad.make_dual(x, torch.ones_like(x)))
            assert_close(forward_ad.unpack_dual(dual).tangent, slope)
    assert_close(scaled[0], torch.nn.functional.silu(x))


def test_silu_has_finite_derivatives_far_from_zero():
    x = torch.tensor([[-1e4, -100.0, -1.0, 0.0, 2.0, 100.0, 1e4]], requires_grad=True)

    def derivatives(silu):
        (slope,) = torch.autograd.grad(silu(x).sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.sum(), x)

    with mb.nn.backend("triton"):
        assert_close(derivatives(pointwise.silu), derivatives(torch.nn.functional.silu))


@pytest.mark.parametrize("fault", ["differs", "does not build", "has no Triton"])
def test_a_kernel_that_fails_warns_once_and_leaves_the_work_to_torch(monkeypatch, fault):
    model = seeded(mb.nn.SchNet, features=5, layers=1).train()
    with mb.nn.backend("torch"):
        expected = force_step(model, tiny())
    if fault == "has no Triton":
        monkeypatch.setitem(sys.modules, "molbatch.nn.fusion.kernels", None)
    else:
        wrong = "{} * {} * 1.01" if fault == "differs" else "tl.nothing({}, {})"
        monkeypatch.setitem(triton_source._EXPRESSIONS, "multiply", wrong)
    with mb.nn.backend("triton"):
        with pytest.warns(mb.MolbatchWarning, match="use plain torch") as caught:
            assert_close(force_step(model, tiny()), expected, equal_nan=True)
        with Calls() as calls:
            assert_close(force_step(model, tiny()), expected, equal_nan=True)
    assert len(caught) == 1 and not calls.count


def test_a_back_end_that_cannot_serve_is_refused(monkeypatch):
    with pytest.raises(mb.MolbatchError, match="one of triton, loops, torch"), mb.nn.backend("gpu"):
        pass
    with stand_in() as gpu, mb.nn.backend("loops"), pytest.raises(mb.MolbatchError, match="cannot"):
        pointwise.silu(torch.ones(2, 2, device=gpu.device))
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(mb.MolbatchError, match="pip install triton"), mb.nn.backend("triton"):
        pass


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_graph_keeps_the_kernels_and_serves_other_sizes(device):
    model = seeded(mb.nn.SchNet, features=3, layers=1, cutoff=3.2).double().train().to(device)
    plain = copy.deepcopy(model)
    model.compile(backend="aot_eager" if device == "cpu" else "inductor")
    batch = packed(shaken(bulk("C")), molecule("H2O")).to(device)
    with mb.nn.backend("triton"):
        force_step(model, tiny().to(device))
        with torch.compiler.set_stance("fail_on_recompile"), profile() as profiled:
            found = force_step(model, batch)
    with mb.nn.backend("torch"):
        assert_close(found, force_step(plain, batch), equal_nan=True)
    names = {event.name for event in profiled.function_events}
    assert {"CompiledFunctionBackward", "molbatch::fused"} <= names and "_Fused" not in names


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kind_of_step_compiles_with_wide_offsets_and_no_atomics(capability):
    with record_kernels() as calls:
        run_sample("triton", *sample_inputs(48, torch.float32))
        run_sample("triton", *sample_inputs(48, torch.float64))
    assert len(calls) == 4
    for call in calls:
        compiled = compile_kernel(capability, *call)
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert "atomic" not in compiled.asm["ttir"]
        assert not re.search(r"arith\.muli .*i32>? ", compiled.asm["ttir"])


def test_the_hardest_kernels_of_the_default_model_do_not_spill():
    with record_kernels() as calls:
        force_step(REVISED([1, 6, 8]).train(), tiny())
    # Of the second derivatives, the last piece of the products and the longest sum by atom.
    products = [call for call in calls if call[0].source.name.endswith("Products_d2")]
    sums = [call for call in calls if call[0].source.on_atoms]
    last = max(products, key=lambda call: len(call[0].program.inputs))
    longest = max(sums, key=lambda call: len(call[0].source.text))
    for capability, call in itertools.product([80, 90], [last, longest]):
        assert count_registers(compile_kernel(capability, *call))[1] == 0


@needs_cuda
def test_a_third_derivative_on_cuda_in_a_side_stream_of_the_last_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        inputs = sample_inputs(device=device)
        found = third_derivative(lambda *given: run_sample("triton", *given), inputs)
        assert_close(found, third_derivative(plain_sample, inputs))


@needs_cuda
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cuda_takes_the_kernels_by_default_and_replays_them_bit_for_bit(architecture):
    model = seeded(architecture, features=32, cutoff=5.0).cuda()
    inputs = prepare(model, packed(shaken(bulk("C") * 4)).to("cuda"), False).inputs

    def energies_and_slopes():
        vectors = inputs.vectors.detach().requires_grad_()
        energies = model.per_atom(inputs._replace(vectors=vectors))["energy"]
        return energies.detach(), *torch.autograd.grad(energies.sum(), vectors)

    with Calls() as calls:
        energies_and_slopes()
    assert calls.count
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = energies_and_slopes()
    inputs.vectors.mul_(1.05)
    graph.replay()
    assert_close(replayed, energies_and_slopes(), rtol=0, atol=0)
    with mb.nn.backend("torch"):
        assert_close(replayed[0], energies_and_slopes()[0], rtol=1e-3, atol=1e-3)


@needs_cuda
def test_offsets_beyond_int32_on_cuda():
    x = torch.full((2**25 + 1, 64), 2.0, device="cuda")
    assert_close(pointwise.silu(x)[-2:], torch.nn.functional.silu(x[-2:]))
