"""A formula with every kind of step and of operand, for the tests of each back end."""

import importlib.util

import pytest
import torch

from molbatch.nn.fusion import HalfPairs, Operand, Program, run

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

# A pair may repeat, an atom may pair with its own image, and an atom may have no pair.
AT_I, AT_J, ATOMS = torch.tensor([0, 2, 0, 1, 0]), torch.tensor([1, 3, 2, 1, 1]), 5


def formula(w, u, x):
    at_i, at_j = x
    bent = (w[0] * u[0]).sin() - (1 + w[1] * w[1]).rsqrt() * u[1].relu() + at_i[1].cos()
    bent = bent * (0.1 + w[0].exp()).reciprocal()
    return [[[bent * at_j[0], 2.0], [at_i[0] * w[1], at_j[1] * bent]], [bent * bent]]


PROGRAM = Program.of(
    formula,
    [Operand(2), Operand(2, shared=True), Operand(planes=2, on_atoms=True)],
    [Operand(planes=2, on_atoms=True), Operand(shared=True)],
)


def sample_inputs(channels=11, dtype=torch.float64, device="cpu"):
    """By default, the channels are one whole vector of a CPU's float64, and a rest."""
    generator = torch.Generator().manual_seed(0)
    shapes = (len(AT_I), 2 * channels), (len(AT_I), 2), (2, ATOMS, channels)
    return [torch.randn(s, generator=generator).to(device, dtype).requires_grad_() for s in shapes]


def run_sample(backend, *inputs):
    i, j = AT_I.to(inputs[0].device), AT_J.to(inputs[0].device)
    pairs = HalfPairs(i, j, ATOMS) if backend == "loops" else HalfPairs.grouped(i, j, ATOMS, i < 0)
    return tuple(run(PROGRAM, backend, *inputs, pairs=pairs))


def plain_sample(w, u, x):
    i, j = AT_I.to(x.device), AT_J.to(x.device)
    (to_i, to_j), (square,) = formula(w.chunk(2, dim=1), u.chunk(2, dim=1), (x[:, i], x[:, j]))
    to_i[1] = torch.full_like(to_i[0], to_i[1])
    sums = torch.zeros_like(x).index_add(1, i, torch.stack(to_i))
    return sums.index_add(1, j, torch.stack(to_j)), square.sum(1, keepdim=True)


def third_derivative(function, inputs):
    values = function(*inputs)
    for _ in range(3):
        total = sum(value.square().sum() for value in values)
        values = torch.autograd.grad(total, inputs, create_graph=True)
    return values


def force_step(model, batch):
    """Return a model's predictions, and the gradient of a loss on energies, forces and stress."""
    out = model(batch)
    loss = out["energy"].sum() + out["atoms", "forces"].square().sum() + out["stress"].nansum()
    return out.fields, torch.autograd.grad(loss, model.parameters())
