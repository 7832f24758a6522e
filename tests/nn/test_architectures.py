"""Each architecture against its paper's equations, written as loops over ASE's neighbours."""

import itertools
import math

import numpy as np
import pytest
import torch
from ase.neighborlist import neighbor_list
from nn_support import ELEMENTS, REVISED, mixed_atoms, packed, seeded
from scipy.integrate import lebedev_rule
from scipy.special import sph_harm_y
from torch.nn.functional import silu
from torch.testing import assert_close

import molbatch as mb


def pairs_of(atoms, model):
    for i, j, vector in zip(*neighbor_list("ijD", atoms, model.cutoff), strict=True):
        r = math.hypot(*vector)
        weight = (math.cos(math.pi * r / model.cutoff) + 1) / 2 / model.average_neighbors.sqrt()
        yield i, j, r, torch.tensor(vector) / r, weight


def embedded(atoms, model):
    return model.embedding.elements.weight[[ELEMENTS.index(z) for z in atoms.numbers]]


def painn(atoms, model):
    s = embedded(atoms, model)
    v = s.new_zeros(len(s), 3, s.shape[1])
    for message, update in zip(model.messages, model.updates, strict=True):
        phi, old_v, s, v = message.sender(s), v, s.clone(), v.clone()
        for i, j, r, direction, weight in pairs_of(atoms, model):
            c = model.cutoff
            waves = [c / 2 * math.sin(n * math.pi * r / c) / r for n in range(1, model.radial + 1)]
            basis = s.new_tensor([*waves, 1.0]) * weight
            parts = (phi[j] * torch.cat([basis @ w for w in message.filters])).split(s.shape[1])
            s[i] += parts[0]
            v[i] += direction[:, None] * parts[1] + (old_v[j] * parts[2] if parts[2:] else 0)
        uv, vv = update.u(v), update.v(v)
        a = update.gates(torch.cat([s, (vv.norm(dim=1) ** 2 + 1e-2).sqrt()], 1)).split(
            s.shape[1], 1
        )
        s = s + a[0] + a[1] * torch.einsum("ncf,ncf->nf", uv, vv)
        v = v + a[2][:, None] * uv if a[2:] else v
    return model.readout(s)["energy"]


def schnet(atoms, model):
    x = embedded(atoms, model)
    centres = torch.linspace(0, model.cutoff, model.radial, dtype=torch.float64)
    for block in model.interactions:
        sent, heard = block.sender(x), torch.zeros_like(x)
        for i, j, r, _, weight in pairs_of(atoms, model):
            gaussians = torch.exp(-((r - centres) ** 2) / (2 * centres[1] ** 2))
            heard[i] += sent[j] * block.filters(gaussians) * weight
        x = x + block.receiver(heard)
    return model.readout(x)["energy"]


def real_harmonics(directions):
    """[..., 16] from SciPy's, with mean squares of 1: another basis than the model's own."""
    x, y, z = np.moveaxis(directions, -1, 0)
    columns = []
    for degree in range(4):
        for m in range(-degree, degree + 1):
            value = sph_harm_y(degree, abs(m), np.arccos(z), np.arctan2(y, x))
            columns.append((value.imag if m < 0 else value.real) * (2**0.5 if m else 1))
    return torch.tensor(np.stack(columns, -1) * math.sqrt(4 * math.pi))


def moments(atoms, model):
    points, weights = lebedev_rule(9)
    on_grid = real_harmonics(points.T)
    gaunt = torch.einsum("g,ga,gb,gc->abc", torch.tensor(weights / (4 * math.pi)), *[on_grid] * 3)
    of = [slice(degree**2, (degree + 1) ** 2) for degree in range(4)]
    network, species = model.radial_network, [ELEMENTS.index(z) for z in atoms.numbers]
    is_first = model.settings["revision"] == 1

    s = embedded(atoms, model)
    h = [(s @ model.sender)[:, None]]  # For each degree, [atom, component, channel].
    for block in model.blocks:
        top = range(len(block.mix))
        paths = [
            (a, b, c, coupling * ((2 * c + 1) / coupling.square().sum()).sqrt())
            for a, b, c in itertools.product(range(len(h)), top, top)
            if (coupling := gaunt[of[a], of[b], of[c]]).abs().max() > 1e-9
        ]
        summed = [s.new_zeros(len(s), 2 * c + 1, h[0].shape[2]) for c in top]
        for i, j, r, direction, _ in pairs_of(atoms, model):
            t = r / model.cutoff
            n = torch.arange(1, model.radial + 1).double()
            damping = 1 / n if is_first else torch.exp(-3.2 * (n / model.radial) ** 2)
            bessel = torch.sin(n * math.pi * t) * damping / (2 * t)
            ends = network.elements[species[i]] + network.elements[species[j]]
            radial = silu(bessel @ network.first + ends)
            radial = radial @ network.second + network.bias if is_first else radial
            radial = radial * (1 - t * t) ** 2 * 2 / model.average_neighbors.sqrt()
            y = real_harmonics(direction.numpy())
            w = (radial @ block.filters).chunk(len(paths)) if is_first else block.filters @ radial
            for (a, b, c, coupling), one in zip(paths, w, strict=True):
                summed[c][i] += one * torch.einsum("knm,kf,n->mf", coupling, h[a][j], y[of[b]])

        own = [0 if is_first or len(h) == 1 else h[d] @ block.mix_own[d] for d in top]
        a, b = torch.cat([summed[d] @ block.mix[d] + own[d] for d in top], 1).chunk(2, 2)
        size, mean = a.shape[1], a[:, 0]
        bound = (1 + (a * a + b * b).mean(1, keepdim=True) / 2) ** -0.5
        a, b = a * bound, b * bound
        mean = mean if is_first or len(h) == 1 else a[:, 0]
        q = torch.einsum("klm,nkf,nlf->nmf", gaunt[:size, :size, :size], a, b) / size**0.5
        ab, aq = ([(a * f)[:, of[d]].sum(1) / (2 * d + 1) ** 0.5 for d in top] for f in (b, q))
        invariants = torch.cat([mean, *ab[1:], *aq], 1)
        hidden = silu(s @ block.from_scalars + invariants @ block.from_invariants + block.bias)
        s = s + hidden @ block.to_scalars
        if block is not model.blocks[-1]:
            g = (s @ block.to_gates + block.gate_bias)[:, None].chunk(5, 2)
            gated = [g[0], *(a[:, of[d]] * g[2 * d - 1] + q[:, of[d]] * g[2 * d] for d in (1, 2))]
            h = [gated[d] @ block.to_features[d] + (h[d] if len(h) == 3 else 0) for d in range(3)]
    return model.readout(s)["energy"]


@pytest.mark.parametrize(
    ("architecture", "loops"),
    [(mb.nn.PaiNN, painn), (mb.nn.SchNet, schnet), (mb.nn.Moments, moments), (REVISED, moments)],
)
@torch.no_grad()
def test_energies_follow_the_equations(architecture, loops):
    model = seeded(architecture, layers=3).double()
    for weight in model.parameters():
        if not weight.any():  # Biases start at zero, which would hide their place.
            weight.copy_(torch.linspace(-0.2, 0.3, weight.numel()).view_as(weight))
    expected = torch.cat([loops(atoms, model) for atoms in mixed_atoms()])
    assert_close(model(packed())["atoms", "energies"], expected)


@torch.no_grad()
def test_huge_features_do_not_make_a_revised_models_energies_huge():
    model = seeded(REVISED, layers=3).double()
    for block in model.blocks[:-1]:
        block.to_features.mul_(1e6)
    assert model(packed())["atoms", "energies"].abs().max() < 10


def test_schnets_two_forms_share_weights_answers_and_gradients():
    results = []
    for form in ("packed", "padded"):
        model = seeded(mb.nn.SchNet, form=form).double().train()
        out = model(packed())
        loss = out["atoms", "forces"].square().sum() + out["stress"].nansum()
        results.append((out.fields, torch.autograd.grad(loss, model.parameters())))
    assert_close(*results, equal_nan=True)


@pytest.mark.parametrize(
    ("architecture", "features"), [(mb.nn.PaiNN, 64), (mb.nn.SchNet, 64), (mb.nn.Moments, 32)]
)
def test_first_outputs_are_of_order_one(architecture, features):
    model = seeded(architecture, features=features, layers=3, cutoff=5.0)
    out = model(packed(mixed_atoms()[0]))
    assert 0.02 < out["atoms", "forces"].std() < 3
    assert out["atoms", "energies"].abs().max() < 5
