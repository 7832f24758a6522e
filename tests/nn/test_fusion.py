import pytest
import torch
from nn_support import packed, seeded
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import molbatch as mb
from molbatch.nn import operations
from molbatch.nn.fusion import HalfPairs, Operand, Program, dispatch, loops, run

# A pair may repeat, an atom may pair with its own image, and an atom may have no pair.
HALF = HalfPairs(torch.tensor([0, 0, 0, 1, 2]), torch.tensor([1, 1, 2, 1, 3]), 6)
CHANNELS = 11  # One whole vector of float64, and a rest.


def formula(w, u, x):
    at_i, at_j = x
    bent = (w[0] * u[0]).sin() - (1 + w[1] * w[1]).rsqrt() * u[1].relu() + at_i[1].cos()
    bent = bent * (1 + w[0].exp()).reciprocal()
    return [[[bent * at_j[0], 2.0], [at_i[0] * w[1], at_j[1] * bent]], [bent * bent]]


PROGRAM = Program.of(
    formula,
    [Operand(2), Operand(2, shared=True), Operand(planes=2, on_atoms=True)],
    [Operand(planes=2, on_atoms=True), Operand(shared=True)],
)


def fused(*inputs):
    return tuple(run(PROGRAM, *inputs, pairs=HALF))


def plain(w, u, x):
    ends = x[:, HALF.i], x[:, HALF.j]
    (to_i, to_j), (square,) = formula(w.chunk(2, dim=1), u.chunk(2, dim=1), ends)
    to_i[1] = torch.full_like(to_i[0], to_i[1])
    sums = torch.zeros_like(x).index_add(1, HALF.i, torch.stack(to_i))
    return sums.index_add(1, HALF.j, torch.stack(to_j)), square.sum(1, keepdim=True)


@pytest.fixture
def inputs():
    generator = torch.Generator().manual_seed(0)
    shapes = (5, 2 * CHANNELS), (5, 2), (2, 6, CHANNELS)
    return [torch.randn(s, generator=generator).double().requires_grad_() for s in shapes]


def test_a_loop_gives_what_its_formula_gives_on_tensors(inputs):
    assert "_Fused" in fused(*inputs)[0].grad_fn.name()
    assert_close(fused(*inputs), plain(*inputs))
    batched = torch.vmap(fused)(*(torch.stack([tensor + 1, tensor]) for tensor in inputs))
    assert_close([output[1] for output in batched], list(plain(*inputs)))


def test_derivatives_match_finite_differences(inputs):
    assert gradcheck(fused, inputs, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(fused, inputs, fast_mode=True)


def test_a_third_derivative_matches_the_plain_one(inputs):
    def third(function):
        values = function(*inputs)
        for _ in range(3):
            total = sum(value.square().sum() for value in values)
            values = torch.autograd.grad(total, inputs, create_graph=True)
        return values

    assert_close(third(fused), third(plain))


def test_a_gradient_that_is_zero_and_has_no_memory(inputs):
    gradients = torch.autograd.grad(fused(*inputs)[1].sgn().sum(), inputs)
    assert not any(gradient.any() for gradient in gradients)


def test_a_wrong_shape_never_reaches_a_loop(inputs):
    with pytest.raises(ValueError, match=r"needs the shape \(2, 6, 11\)"):
        fused(*inputs[:2], inputs[2][:, :3])


def step(model):
    out = model(packed())
    loss = out["energy"].sum() + out["atoms", "forces"].square().sum() + out["stress"].nansum()
    return out.fields, torch.autograd.grad(loss, model.parameters())


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("architecture", [mb.nn.PaiNN, mb.nn.SchNet, mb.nn.Moments])
def test_fused_and_plain_models_agree(monkeypatch, architecture, threads):
    model = seeded(architecture).double().train()
    monkeypatch.setattr(loops, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    calls, in_loop = [], dispatch.run_loop
    monkeypatch.setattr(dispatch, "run_loop", lambda *a: calls.append(1) or in_loop(*a))
    with_loops = step(model)
    assert calls
    calls.clear()
    monkeypatch.setattr(operations, "can_fuse", lambda *tensors: False)
    assert_close(with_loops, step(model), equal_nan=True)
    assert not calls


@pytest.mark.parametrize("architecture", [mb.nn.PaiNN, mb.nn.Moments])
def test_autocast_falls_back_to_torch(architecture):
    model = seeded(architecture)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        rough = model(packed())["atoms", "forces"]
    assert_close(rough, model(packed())["atoms", "forces"], atol=0.2, rtol=0.1)
