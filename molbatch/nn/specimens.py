"""Small seeded structures for `check_model`, made of whatever elements a model knows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from molbatch import ragged
from molbatch.errors import MolbatchError
from molbatch.keys import BOND_I, BOND_J, CELL, CHARGE, MULTIPLICITY, NUMBERS, PBC, POSITIONS, Key
from molbatch.nn.fields import select_fields
from molbatch.ragged import Batch, Meta, show_key
from molbatch.ragged.meta import NO_META, STANDARD_LEVELS, keys_under
from molbatch.ragged.tensordicts import nest_leaves

_OWN_KEYS = (NUMBERS, POSITIONS, PBC, CHARGE, MULTIPLICITY)
# Usual values of the columns that a molecule from RDKit has.
_GRAPH_VALUES: dict[Key, list[float]] = {
    BOND_I: [0],
    BOND_J: [0],
    ("bonds", "order"): [1.0, 1.5, 2.0],
    ("bonds", "aromatic"): [False, True],
    ("bonds", "dative"): [False],
    ("bonds", "stereo"): [0],
    ("atoms", "implicit_hydrogens"): [0, 1],
    ("atoms", "formal_charges"): [0, 0, 1],
    ("atoms", "aromatic"): [False, True],
    **{("atoms", n): [0] for n in ("radical_electrons", "isotopes", "map_numbers", "chirality")},
}


@dataclass(frozen=True)
class Specimen:
    """A structure. `fields` are those that a model requires, with indices counted within it."""

    name: str
    numbers: np.ndarray
    positions: np.ndarray
    cell: np.ndarray = field(default_factory=lambda: np.zeros((3, 3)))
    pbc: tuple[bool, bool, bool] = (False, False, False)
    charge: int = 0
    multiplicity: int = 1
    fields: Mapping[Key, np.ndarray] = field(default_factory=dict)


class FieldSource:
    """Makes up the fields that a model requires, and moves them along with a structure.

    Args:
        examples: For each field, [rows, ...] values to draw from. Indices of atoms are made anew.
        meta: Says which fields are indices and matrices.
    """

    def __init__(self, examples: Mapping[Key, np.ndarray], meta: Meta) -> None:
        self.examples, self.meta = examples, meta
        self._levels = {*STANDARD_LEVELS, *meta.levels}

    def fill(self, specimen: Specimen, rng: np.random.Generator) -> Specimen:
        """Return a structure with these fields. Each other level has a ring of rows."""
        atoms, fields = len(specimen.numbers), {}
        # A ring needs three atoms, and a chain two.
        rows = atoms if atoms > 2 else atoms - 1
        for key, examples in self.examples.items():
            shape = (atoms,) * len(self._atom_axes(key)) or (rows,) * (key[0] in self._levels)
            fields[key] = np.asarray(examples[rng.integers(len(examples), size=shape)])
            if self._is_index(key):
                step = sum(self._is_index(k) for k in list(fields)[:-1] if k[0] == key[0])
                places = np.add.outer(np.arange(shape[0]) + step, np.arange(examples[0].size))
                fields[key] = (places % atoms).reshape(fields[key].shape)
        return replace(specimen, fields=fields)

    def as_batch(self, specimens: Sequence[Specimen], device: torch.device) -> Batch:
        def molecule(s: Specimen) -> dict[Key, torch.Tensor]:
            whole = {key: getattr(s, key[0]) for key in (CELL, PBC, CHARGE, MULTIPLICITY)}
            values = {NUMBERS: s.numbers, POSITIONS: s.positions, **whole, **s.fields}
            return {key: torch.tensor(value) for key, value in values.items()}

        square = [key for key in self.examples if self.meta.is_square(key[0])]
        stacked = ragged.stack(
            [nest_leaves(molecule(specimen)) for specimen in specimens],
            levels=sorted({key[0] for key in self.examples if key not in square} & self._levels),
            indices=[key for key in self.examples if key in self.meta.indices],
            matrices=square,
        )
        return ragged.pack(stacked).to(device)

    def rotate(self, specimen: Specimen, matrix: np.ndarray) -> Specimen:
        """Return a turned structure. Float fields of shape [3] and [3, 3] turn with it."""
        fields = dict(specimen.fields)
        for key, examples in self.examples.items():
            if examples.dtype.kind == "f" and examples.shape[1:] in ((3,), (3, 3)):
                turned = fields[key] @ matrix
                fields[key] = turned if examples.ndim == 2 else matrix.T @ turned
        geometry = {"positions": specimen.positions @ matrix, "cell": specimen.cell @ matrix}
        return replace(specimen, fields=fields, **geometry)

    def roll(self, s: Specimen) -> Specimen:
        """Return a structure whose last atom has moved to the front."""
        fields = {}
        for key, values in s.fields.items():
            values = np.roll(values, 1, axes) if (axes := self._atom_axes(key)) else values
            fields[key] = (values + 1) % len(s.numbers) if self._is_index(key) else values
        numbers, positions = np.roll(s.numbers, 1), np.roll(s.positions, 1, 0)
        return replace(s, numbers=numbers, positions=positions, fields=fields)

    def combine(self, first: Specimen, second: Specimen, step: np.ndarray) -> Specimen:
        """Return one structure of both, with the second moved by [3] Å. It has the first's rest."""
        fields, atoms = dict(first.fields), len(first.numbers)
        for key, values in second.fields.items():
            if self.meta.is_square(key[0]):
                room = [(0, len(values))] * 2 + [(0, 0)] * (values.ndim - 2)
                fields[key] = np.pad(fields[key], room)
                fields[key][atoms:, atoms:] = values
            elif key[0] in self._levels:
                shifted = values + atoms if self._is_index(key) else values
                fields[key] = np.concatenate([fields[key], shifted])
        numbers = np.append(first.numbers, second.numbers)
        positions = np.concatenate([first.positions, second.positions + step])
        return replace(first, numbers=numbers, positions=positions, fields=fields)

    def share(self, first: Specimen, second: Specimen) -> Specimen:
        """Return the second structure with the first's fields of the whole molecule."""
        whole = {key: v for key, v in first.fields.items() if key[0] not in self._levels}
        return replace(second, fields={**second.fields, **whole})

    def _is_index(self, key: Key) -> bool:
        return key[0] in self._levels and self.meta.is_index(key)

    def _atom_axes(self, key: Key) -> tuple[int, ...]:
        return (0, 1) if self.meta.is_square(key[0]) else (0,) * (key[0] == "atoms")


def guess_fields(keys: Sequence[Key], rng: np.random.Generator) -> Iterator[FieldSource]:
    """Yield sources for these keys, with each likely shape and dtype of the unknown ones."""
    known = {
        key: np.array(values) for key, values in _GRAPH_VALUES.items() if keys_under([key], keys)
    }
    unknown = [key for key in keys if not keys_under(known, [key]) and key not in _OWN_KEYS]
    likely = [rng.normal(0, 0.5, (32, *shape)) for shape in ((), (3,), (3, 3), (1,))]
    choices = itertools.product([*likely, np.array([0, 1])], repeat=len(unknown))
    for choice in itertools.islice(choices, 125):
        yield FieldSource(known | dict(zip(unknown, choice, strict=True)), NO_META)


def take_fields(keys: Sequence[Key], batch: Batch) -> FieldSource:
    """Return a source of the values that some molecules have in these fields and levels."""
    part = select_fields(batch, list(keys), None, torch.float64)[0].to("cpu")
    if part.meta.row_indices:
        raise MolbatchError(
            f"check_model cannot make up {show_key(min(part.meta.row_indices)[0])}, which points "
            "into a level other than the atoms."
        )
    examples = {k: part.column(k).numpy(force=True) for k in part.fields if k not in _OWN_KEYS}
    if empty := [key for key, values in examples.items() if not len(values)]:
        raise MolbatchError(f"The data has no values of {show_key(empty[0])}. Give more molecules.")
    return FieldSource(examples, part.meta)


def draw_asymmetric(elements: Sequence[int], rng: np.random.Generator) -> list[Specimen]:
    """Return structures without symmetry: molecules, crystals smaller than a cutoff, and a slab."""

    def specimen(name: str, atoms: int, **geometry: object) -> Specimen:
        sites = 1.5 * np.array(list(itertools.product(range(3), range(2), range(2))))
        positions = sites[:atoms] + rng.uniform(-0.25, 0.25, (atoms, 3))
        return Specimen(name, rng.choice(elements, atoms), positions, **geometry)  # type: ignore[arg-type]

    cell = np.array([[3.3, 0.2, 0.0], [0.7, 3.6, 0.1], [-0.4, 0.3, 3.9]])
    periodic = (True, True, True)
    return [
        specimen("a molecule", 9),
        specimen("a small molecule", 3),
        specimen("a crystal", 3, cell=cell, pbc=periodic),
        specimen("a left-handed crystal", 2, cell=cell[[1, 0, 2]], pbc=periodic),
        specimen("a slab", 4, cell=cell * [[1], [1], [4]], pbc=(True, True, False)),
    ]


def build_degenerate(elements: Sequence[int], cutoff: float) -> list[Specimen]:
    """Return structures in which norms, angles or sums are exactly zero."""
    h, c, o = (number if number in elements else elements[0] for number in (1, 6, 8))
    corners = 0.629 * np.array([[0, 0, 0], [1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])

    def line(name: str, numbers: list[int], z: list[float]) -> Specimen:
        return Specimen(name, np.array(numbers), np.outer(z, [0.0, 0.0, 1.0]))

    return [
        line("a lone atom", [c], [0.0]),
        line("two atoms out of range", [c, o], [0.0, 3 * cutoff]),
        line("a dimer along an axis", [c, o], [0.0, 1.13]),
        line("linear CO2", [o, c, o], [-1.16, 0.0, 1.16]),
        Specimen("perfect methane", np.array([c, h, h, h, h]), corners),
    ]


def build_facing(numbers: np.ndarray, gap: float) -> list[Specimen]:
    """Return two atoms, and two dimers, whose nearest atoms are `gap` apart."""
    positions = np.array([[0, 0, 0], [gap, 0, 0], [-0.9, 0.7, 0.1], [gap + 0.8, -0.3, 0.8]])
    return [
        Specimen("two atoms", numbers[:2], positions[:2]),
        Specimen("two dimers", numbers, positions),
    ]
