"""From pair vectors to energies and their gradients, for engines that find the pairs themselves."""

from __future__ import annotations

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import CHARGE, ENERGIES, MULTIPLICITY, NUMBERS, POSITIONS
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.charges import charges_of
from molbatch.nn.committee import eval_mode
from molbatch.nn.inputs import Structures
from molbatch.nn.outputs import compute
from molbatch.nn.potential import Potential
from molbatch.nn.preparation import prepare_atoms
from molbatch.nn.terms import has_electrostatics, reach_of
from molbatch.ragged import Batch
from molbatch.simulation.surface import Surface


def require_pair_model(model: Potential) -> None:
    """Refuse a model whose energy is no function of the elements and the pair vectors alone."""
    name, is_direct = type(model).__name__, Surface(model, None).is_direct
    if has_electrostatics(model):
        fault = "has electrostatics, which reaches beyond any list of pairs"
    elif model.requires:
        fault = f"requires {list(model.requires)}"
    elif not model.supports_periodic:
        fault = "takes its distances from the positions"
    elif not is_direct:
        fault = "is a calculator or a wrapped module, or has hooks or a forward of its own"
    else:
        return
    raise MolbatchError(
        f"LAMMPS gives a model only the vectors between neighbours, and this {name} {fault}. Use "
        "mb.dynamics, mb.engines.openmm or i-PI for it."
    )


def count_hops(model: Potential) -> int | None:
    """Return how many pairs away an atom's energy looks, or None if it may look at all atoms."""
    is_local = type(model) in ARCHITECTURES.values() and charges_of(model) is None
    return model.settings.get("layers") if is_local else None


def prepare_elements(
    model: Potential, numbers: Tensor, charge: float, multiplicity: float
) -> Structures:
    """Check [n] atomic numbers and their state against a model, and return them as a structure.

    Its positions are NaN, so that a model that reads them gives no plausible answer.
    """
    fields = {
        NUMBERS: numbers,
        POSITIONS: torch.full((len(numbers), 3), torch.nan),
        CHARGE: torch.tensor([charge], dtype=torch.float64),
        MULTIPLICITY: torch.tensor([multiplicity], dtype=torch.float64),
    }
    batch = Batch(1, {**fields}, {"atoms": torch.tensor([0, len(numbers)])})
    return prepare_atoms(model, batch.to(model.device))


def differentiate_pairs(
    model: Potential, atoms: Structures, i: Tensor, j: Tensor, vectors: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return [n] energies in eV, and the [P, 3] gradient of their weighted sum in eV/Å.

    Args:
        atoms: From `prepare_elements`.
        i: [P] the first atom of each pair within `reach_of(model)`, sorted.
        j: [P] the second. Each pair is listed in both directions.
        vectors: [P, 3] from i to j, in Å.
        weights: [n] each atom's share in the sum.
    """
    vectors = vectors.detach().to(model.dtype).requires_grad_()
    near = None
    if reach_of(model) > model.cutoff:
        near = (vectors.detach().norm(dim=1) < model.cutoff).nonzero().squeeze(1)
    structures = atoms._replace(inputs=atoms.inputs._replace(i=i, j=j, vectors=vectors), near=near)
    with eval_mode(model), torch.enable_grad():
        energies = compute(model, structures, False, False, True)[0][ENERGIES]
        (gradient,) = torch.autograd.grad(
            energies, vectors, weights.to(energies.dtype), materialize_grads=True
        )
    return energies.detach(), gradient.double()
