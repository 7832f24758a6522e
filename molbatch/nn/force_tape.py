"""A model's energies and forces as one tape, which a CPU runs without autograd.

On a few small molecules, the hundred torch operations around the network take as long as the
network itself. Here the wall, the gradient and its sum into forces are on the network's tape. This
serves a Moments model of the energy alone, and `outputs.compute` is the reference for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from molbatch.nn.charges import charges_of
from molbatch.nn.domain import Domain, domain_of
from molbatch.nn.fusion import Operand, Program, choose_backend
from molbatch.nn.fusion.plans import Rows, allocate_together, run_at
from molbatch.nn.fusion.recording import Recording, choose_keeping, record
from molbatch.nn.fusion.tapes import ATOMS, ONES, PAIRS, WEIGHTS, Draft, Keeping, Loop, Tape, Value
from molbatch.nn.inputs import PackedInputs
from molbatch.nn.operations import pick_one_direction

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential


def _pull(vector: Any, gradient: Any) -> list[Any]:
    virial = [along * part for along in vector for part in gradient]
    return [[gradient, [-part for part in gradient]], [virial, [0.0] * 9]]


_PULL = Program.of(_pull, [Operand(3)] * 2, [Operand(3, on_atoms=True), Operand(9, on_atoms=True)])
_ONE = Value(ATOMS, (1,))
_SPARE_MEMORY: WeakKeyDictionary[Potential, list[np.ndarray]] = WeakKeyDictionary()


class Geometry(NamedTuple):
    """Structures as a force tape takes them, in contiguous arrays, with each pair once.

    Attributes:
        species: [n] place of each atom's element in `model.elements`.
        i: [P] one atom of each pair.
        j: [P] the other.
        vectors: [P, 3] from i to j, in units of the cutoff and the model's dtype.
    """

    species: np.ndarray
    i: np.ndarray
    j: np.ndarray
    vectors: np.ndarray

    @classmethod
    def of(cls, inputs: PackedInputs, cutoff: float) -> Geometry:
        kept = pick_one_direction(inputs)
        i, j, vectors = (
            rows.detach().numpy().take(kept, 0) for rows in (inputs.i, inputs.j, inputs.vectors)
        )
        return cls(inputs.species.numpy(), i, j, vectors / cutoff)


class AtomValues(NamedTuple):
    """What a force tape gives for each atom, or the gradient of a loss in that.

    Attributes:
        energies: [n, 1] in eV, without the references and the shift.
        forces: [n, 3] in eV/Å.
        virials: [n, 9] whose sum over a structure is its energy's gradient in the strain, in eV.
    """

    energies: np.ndarray
    forces: np.ndarray
    virials: np.ndarray


# It takes a loss's gradient in the values, and the address for each weight's gradient by its `id`.
Backward = Callable[[AtomValues, Mapping[int, int]], None]


class ForceTape:
    """It reads a model's weights at each call, and its scales and domain only when it is made."""

    def __init__(self, model: Potential, recording: Recording, constants: list[np.ndarray]) -> None:
        self.cutoff, self._dtype, self._recording = model.cutoff, model.dtype, recording
        self._constants, self._shift = constants, model.scaling.shift.numpy()[0]
        self._one_hot = np.eye(len(model.elements), dtype=constants[0].dtype)
        self._spare = _SPARE_MEMORY.setdefault(model, [])
        domain = domain_of(model)
        self._starts = self._one_hot if domain is None else domain.starts.numpy() / self.cutoff

    @classmethod
    def of(cls, model: Potential) -> ForceTape | None:
        """Return a model's force tape, or None if its forces must come from autograd."""
        if (
            choose_backend(model._like) != "loops"
            or len(model.targets) + len(model.terms) + len(model.fidelities[1:]) > 1
            or charges_of(model)
            or (parts := model._energy_parts()) is None
        ):
            return None
        scaling, domain = model.scaling, domain_of(model)
        tables = [scaling.average_neighbors.numpy() ** -0.5 * 2, scaling.scale.numpy()]
        if domain is not None:
            parts = [*parts, domain]
            sizes = np.stack([domain.radii.numpy(), domain.loneliest.numpy()], 1) / model.cutoff
            settings = [0.0, *(setting.item() for setting in domain.fading_settings)]
            tables += [sizes, np.array(settings), -scaling.shift.numpy()]
        constants = [np.array(table, model._like.numpy().dtype, ndmin=2) for table in tables]
        values = [Value(PAIRS, (3,)), Value(PAIRS, (1,)), Value(ATOMS, (len(model.elements),))]
        values += [Value(WEIGHTS, table.shape) for table in constants]
        network = functools.partial(_trace, model, domain)
        recording = record(model, "forces", parts, network, values)
        return None if recording is None else cls(model, recording, constants)

    def evaluate(self, geometry: Geometry) -> AtomValues:
        return self._run(geometry, "forces")[0]

    def evaluate_for_training(self, geometry: Geometry) -> tuple[AtomValues, Backward]:
        """Return the values, and the function that writes the weights' gradients."""
        return self._run(geometry, "training")

    def _run(self, geometry: Geometry, purpose: Keeping) -> tuple[AtomValues, Backward]:
        species, i, j, vectors = geometry
        rows = Rows(len(i), len(species), i.ctypes.data, j.ctypes.data)
        tape = _add_forces(self._recording.tape, choose_keeping("forces", rows.pairs))
        if purpose == "training":
            tape = tape.keeping(choose_keeping(purpose, rows.pairs))
        weights, real = self._recording.weights, vectors.dtype
        starts = self._starts.take(species.take(i) * len(self._starts) + species.take(j))
        given = [vectors, starts, self._one_hot.take(species, 0), *self._constants]
        inputs = [*map(Tensor.data_ptr, weights), *(array.ctypes.data for array in given)]
        results = [np.empty((rows.atoms, width), real) for width in (1, 1, 3, 9)]
        memory, kept = allocate_together(tape, self._dtype, rows)
        outputs = [*(result.ctypes.data for result in results), *kept]
        run_at(tape, self._dtype, rows, inputs + outputs, self._spare)

        def backward(gradient: AtomValues, places: Mapping[int, int]) -> None:
            # These hold the memory behind the addresses.
            _ = geometry, given, memory
            asked = tuple(k for k, tensor in enumerate(weights) if id(tensor) in places)
            derivative, reads, gives = tape.derivative((0, 2, 3), asked)
            parts = gradient.energies, gradient.forces / self.cutoff, gradient.virials
            seeds = [np.ascontiguousarray(part, real) for part in parts]
            read = [*inputs, *(kept[k] for k in reads), *(seed.ctypes.data for seed in seeds)]
            run_at(derivative, self._dtype, rows, read + [places[id(weights[k])] for k in gives])

        faded, alone, pulls, virials = results
        # In float64, so that a lone atom has exactly its reference energy.
        return AtomValues(faded - alone * self._shift, pulls / self.cutoff, virials), backward


def _trace(model: Potential, domain: Domain | None, *inputs: Any) -> dict[str, Any]:
    """Record each atom's energy, and the two parts of it that `Domain.confine` adds in float64."""
    vectors, starts, one_hot, filter_scale, scale, *of_domain = inputs
    faded = model._trace_energies(vectors, one_hot, filter_scale).unsqueeze(-1) @ scale
    if domain is None:
        return {"faded": faded, "alone": faded.fill(0), "total": faded}
    sizes, settings, unshift = of_domain
    (sums,) = domain.sums(vectors, starts, one_hot @ sizes)
    faded, alone = domain.fading(faded, sums, faded.fill(1) @ settings)
    return {"faded": faded, "alone": alone, "total": torch.addmm(faded, alone, unshift)}


@functools.cache
def _add_forces(energies: Tape, keeping: Keeping) -> Tape:
    """Return a tape that gives the energies' two parts, and then the forces and virials."""
    draft, forward = Draft(), energies.keeping(keeping)
    inputs = [draft.add_input(energies.values[number]) for number in energies.inputs]
    faded, alone, _, *kept = draft.add_tape(forward, inputs)
    vectors = next(place for place, value in enumerate(draft.values) if value.rows == PAIRS)
    derivative, reads, _ = forward.derivative((2,), (vectors,))
    seed = draft.add_elementwise(ONES, _ONE)
    (gradient,) = draft.add_tape(derivative, [*inputs, *(kept[k] for k in reads), seed])
    shapes = Value(ATOMS, (3,)), Value(ATOMS, (9,))
    sums = draft.add_call(Loop(_PULL, 1), PAIRS, [inputs[vectors], gradient], *shapes)
    return draft.finish([(faded, _ONE), (alone, _ONE), *zip(sums, shapes, strict=True)])
