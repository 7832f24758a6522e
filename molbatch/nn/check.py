"""The tests of physics and of bookkeeping that every model must pass."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from molbatch import ragged
from molbatch.data.opening import Data, open_dataset
from molbatch.errors import MolbatchError
from molbatch.keys import ENERGY, FORCES, NUMBERS, POSITIONS, STRESS, Key
from molbatch.nn import specimens
from molbatch.nn.charges import charges_of
from molbatch.nn.fields import Fields
from molbatch.nn.inputs import PaddedInputs, pad_inputs
from molbatch.nn.outputs import OF_CHARGES, call_per_atom
from molbatch.nn.potential import Potential
from molbatch.nn.prediction import spare_conformers
from molbatch.nn.preparation import prepare
from molbatch.nn.specimens import FieldSource, Specimen
from molbatch.nn.targets import Dipole, targets_of
from molbatch.nn.terms import has_electrostatics, reach_of
from molbatch.ragged import Batch, show_key

# As fractions of the largest value compared. Finite differences are the less exact.
_EXACT, _NUMERICAL = 1e-6, 1e-4
_STEP = 1e-5
Answer = dict[Key, Tensor]


def check_model(model: Potential, skip: Iterable[str] = (), data: Data | None = None) -> list[str]:
    """Test a float64 copy of a model. Return the names of the checks passed, or raise.

    The checks are "rotation", "reflection", "translation", "permutation", "forces", "stress",
    "company", "layouts", "padding", "supercell", "fragments", "cutoff" and "gradients". Those that
    do not apply, such as "forces" without an energy, are left out of the result.

    Args:
        model: Trained or not. It is left unchanged.
        skip: Checks that the model fails by design, such as "fragments" for long-range forces.
        data: Molecules from which to draw the values of the fields that the model requires.
            Without them, each is tried as a number, a vector and a tensor, until the model runs.

    Raises:
        MolbatchError: Names each check that failed, with the structure and the size of the error.
    """
    if not isinstance(model, Potential):
        raise MolbatchError(f"check_model takes an instance of mb.nn.Potential, not {model!r}.")
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := skipped - _CHECKS.keys():
        raise MolbatchError(f"There is no check {sorted(unknown)[0]!r}. They are {list(_CHECKS)}.")
    if model.cutoff is None:
        skipped |= {"cutoff", "fragments"}
    if charges_of(model) is not None:  # Made-up fragments may be ions, which feel each other.
        skipped |= {"fragments"}
    if not model._has_forces:
        skipped |= {"forces", "stress"}
    if not model.supports_periodic:
        skipped |= {"stress", "supercell"}
    names = [name for name in _CHECKS if name not in skipped]
    failures = []
    with torch.inference_mode(False):
        trial = _Trial(model, data)
        for name in names:
            try:
                _CHECKS[name](trial)
            except _Failure as failure:
                failures.append(f"\n  {name}: {failure}")
    if failures:
        count = f"{len(failures)} of {len(names)} checks"
        raise MolbatchError(f"{type(model).__name__} fails {count}:{''.join(failures)}")
    return names


class _Failure(Exception):
    pass


class _Trial:
    """A model's copy, the structures to try it on, and its answers for them."""

    def __init__(self, model: Potential, data: Data | None) -> None:
        self.rng = np.random.default_rng(0)
        self.model = copy.deepcopy(model).double().eval().requires_grad_()
        # Large references would hide small errors, and so would weights that start at zero.
        for source in range(max(len(model.fidelities), 1)):
            for table in self.model.scaling.of_source(source):
                table.zero_()
        if len(model.fidelities) > 1:  # The last one has the most to it.
            self.model.scaling.fitted.fill_(True)
            self.model.fidelity = model.fidelity or model.fidelities[-1]
        for weight in self.model.parameters():
            if not weight.any():
                weight.data.copy_(torch.tensor(self.rng.normal(0, 0.1, weight.shape)))
        general = specimens.draw_asymmetric(model.elements, self.rng)
        self.source = self._find_source(general[:2], data)
        usable = [s for s in general if model.supports_periodic or not any(s.pbc)]
        self.neutral = [self.source.fill(specimen, self.rng) for specimen in usable]
        state: dict[str, Any] = {
            "charge": -1 * model.uses_charge,
            "multiplicity": 1 + model.uses_multiplicity,
        }
        self.specimens = [replace(self.neutral[0], **state), *self.neutral[1:]]
        further = OF_CHARGES if has_electrostatics(model) else ()
        self.targets = [*targets_of(model), *(t for t in further if t.name not in model.targets)]
        self.answers = self.ask(self.specimens)

    def batch(self, structures: Sequence[Specimen]) -> Batch:
        return self.source.as_batch(structures, self.model.device)

    def ask(self, structures: Sequence[Specimen]) -> list[Answer]:
        """Return each structure's predictions, computed alone."""
        return [_split_answers(self.model(self.batch([specimen])))[0] for specimen in structures]

    def expect_same(self, found: Sequence[Answer], when: str) -> None:
        for specimen, got, answer in zip(self.specimens, found, self.answers, strict=True):
            _compare(got, answer, f"{specimen.name} {when}")

    def _find_source(self, examples: Sequence[Specimen], data: Data | None) -> FieldSource:
        """Return what makes up the model's required fields, in shapes that it runs with."""
        keys = self.model._further_keys(())
        if data is not None:
            molecules = open_dataset(
                data, **spare_conformers(data, {}, self.model._needs_positions)
            )
            return specimens.take_fields(keys, molecules.gather(range(min(len(molecules), 64))))
        errors = []
        for source in specimens.guess_fields(keys, self.rng):
            if not keys:
                return source
            try:
                filled = [source.fill(specimen, self.rng) for specimen in examples]
                self.model(source.as_batch(filled, self.model.device))
                return source
            except (RuntimeError, IndexError, ValueError, MolbatchError) as error:
                errors.append(error)
        raise MolbatchError(
            f"{type(self.model).__name__} does not run on made-up values of what it requires "
            f"({errors[0]}). Pass molecules that have those fields, as data=."
        ) from errors[0]


def _split_answers(predicted: object) -> list[Answer]:
    batch = ragged.pack(predicted).to("cpu")
    alone = [batch.take(torch.tensor([position])) for position in range(batch.size)]
    return [{key: one.column(key) for key in one.fields if one.present(key)[0]} for one in alone]


def _compare(found: Answer, expected: Answer, where: str, tolerance: float = _EXACT) -> None:
    for key, value in expected.items():
        error, size = float((found[key] - value).abs().max()), float(value.abs().max())
        if not error <= tolerance * (size + 1e-3):
            raise _Failure(f"{show_key(key)} is off by {error:.1e} in {size:.1e}, for {where}.")


def _rotation(trial: _Trial, determinant: int) -> None:
    matrix = np.linalg.qr(trial.rng.normal(size=(3, 3)))[0]
    matrix *= determinant * np.sign(np.linalg.det(matrix))
    turn = torch.tensor(matrix)
    found = trial.ask([trial.source.rotate(specimen, matrix) for specimen in trial.specimens])
    for answer in found:
        for target in trial.targets:
            if target.shape and target.key in answer:
                back = answer[target.key] @ turn.T
                answer[target.key] = back if target.shape == (3,) else turn @ back
    trial.expect_same(found, "once rotated" if determinant > 0 else "once mirrored")


def _translation(trial: _Trial) -> None:
    step = np.array([7.3, -11.9, 4.1])
    moved = []
    for specimen in trial.specimens:
        positions = specimen.positions + step
        positions[0] += 2 * specimen.cell[0]  # In a crystal, the same site.
        moved.append(replace(specimen, positions=positions))
    found = trial.ask(moved)
    for specimen, answer in zip(moved, found, strict=True):
        for target in trial.targets:
            if isinstance(target, Dipole) and target.key in answer:
                answer[target.key] = answer[target.key] - specimen.charge * torch.tensor(step)
    trial.expect_same(found, "once moved")


def _permutation(trial: _Trial) -> None:
    found = trial.ask([trial.source.roll(specimen) for specimen in trial.specimens])
    back = [{k: v.roll(-1, 0) if k[0] == "atoms" else v for k, v in a.items()} for a in found]
    trial.expect_same(back, "with its atoms in another order")


def _slopes(trial: _Trial, moves: Sequence[Callable[[float], Specimen]]) -> Tensor:
    """Return the energy's central difference along each move."""
    with torch.no_grad():
        batches = [trial.batch([move(step)]) for move in moves for step in (_STEP, -_STEP)]
        energies = torch.cat([trial.model(batch, forces=False)[ENERGY] for batch in batches]).cpu()
    return (energies[::2] - energies[1::2]) / (2 * _STEP)


def _forces(trial: _Trial) -> None:
    for s, answer in zip(trial.specimens, trial.answers, strict=True):
        directions = trial.rng.normal(size=(3, *s.positions.shape))
        moves = [lambda h, s=s, d=d: replace(s, positions=s.positions + h * d) for d in directions]
        found = {FORCES: (torch.tensor(directions) * answer[FORCES]).sum((1, 2))}
        where = f"{s.name}, against finite differences"
        _compare(found, {FORCES: -_slopes(trial, moves)}, where, _NUMERICAL)


def _stress(trial: _Trial) -> None:
    def apply_strain(s: Specimen, strain: np.ndarray) -> Specimen:
        return replace(
            s, positions=s.positions + s.positions @ strain, cell=s.cell + s.cell @ strain
        )

    for s, answer in zip(trial.specimens, trial.answers, strict=True):
        if any(s.pbc):
            strains = trial.rng.normal(size=(3, 3, 3))
            strains = strains + strains.transpose(0, 2, 1)
            moves = [lambda h, s=s, e=e: apply_strain(s, h * e) for e in strains]
            expected = {STRESS: _slopes(trial, moves) / abs(np.linalg.det(s.cell))}
            found = {STRESS: (torch.tensor(strains) * answer[STRESS]).sum((1, 2))}
            _compare(found, expected, f"{s.name}, against finite differences", _NUMERICAL)


def _company(trial: _Trial) -> None:
    batch = trial.batch(trial.specimens)
    trial.expect_same(_split_answers(trial.model(batch)), "in a batch with others")


def _layouts(trial: _Trial) -> None:
    batch = trial.batch(trial.specimens)
    packed = _split_answers(trial.model(batch))
    for layout in ("lazy", "nested", "padded"):
        found = _split_answers(trial.model(ragged.as_layout(batch, layout)))
        for specimen, got, expected in zip(trial.specimens, found, packed, strict=True):
            _compare(got, expected, f"{specimen.name} in the {layout} layout")


def _padding(trial: _Trial) -> None:
    model, batch = trial.model, trial.batch(trial.specimens)
    padded = ragged.pad(batch, value=torch.nan, to=13)
    padded[NUMBERS][~padded["atoms", "mask"]] = 999
    for got, expected in zip(
        _split_answers(model(padded)), _split_answers(model(batch)), strict=True
    ):
        _compare(got, expected, "a wider padded batch with garbage in its padding")
    if model.form != "padded":
        return

    def spoil(values: Tensor, real: Tensor, low: float, high: float) -> Tensor:
        garbage = torch.tensor(trial.rng.uniform(low, high, values.shape)).to(values)
        return torch.where(
            real.view(real.shape + (1,) * (values.ndim - real.ndim)), values, garbage
        )

    structures, widened = (prepare(model, batch, False, spare) for spare in (0, 3))
    tight, wide = (pad_inputs(structures.inputs, model.cutoff or 0.0, n)[0] for n in (0, 3))
    if fields := widened.fields:
        for key, values in fields.items():
            # Indices must stay usable, so only floats get garbage.
            if values.is_floating_point() and (key[0], "mask") in fields:
                fields[key] = spoil(values, fields[key[0], "mask"], -2, 2)
    wide = wide._replace(
        species=spoil(wide.species, wide.mask, 0, len(model.elements)),
        positions=spoil(wide.positions, wide.mask, -3, 3),
        j=spoil(wide.j, wide.pair_mask, 0, wide.mask.shape[1]),
        vectors=spoil(wide.vectors, wide.pair_mask, -2, 2),
    )

    def real_rows(padded: PaddedInputs, fields: Fields | None) -> Answer:
        raw = call_per_atom(model, padded, fields)
        return {(name,): raw[name].detach()[padded.mask] for name in model.targets}

    _compare(
        real_rows(wide, fields),
        real_rows(tight, structures.fields),
        "wider inputs with garbage outside the masks",
    )


def _join_answers(trial: _Trial, first: Answer, second: Answer) -> Answer:
    """Return the answers for two parts as one structure, wherever they follow from the parts."""
    per_atom = {key: torch.cat([first[key], second[key]]) for key in first if key[0] == "atoms"}
    sums = [target.key for target in trial.targets if target.extensive]
    return per_atom | {key: first[key] + second[key] for key in sums}


def _supercell(trial: _Trial) -> None:
    for s in (s for s in trial.neutral if any(s.pbc)):
        doubled = replace(trial.source.combine(s, s, s.cell[0]), cell=s.cell * [[2], [1], [1]])
        one, two = trial.ask([s, doubled])
        _compare(two, one | _join_answers(trial, one, one), f"{s.name} doubled")


def _fragments(trial: _Trial) -> None:
    first, second = trial.neutral[0], trial.source.share(*trial.neutral[:2])
    apart = trial.source.combine(first, second, np.array([10 + 3 * reach_of(trial.model), 0, 0]))
    one, other, both = trial.ask([first, second, apart])
    _compare(both, _join_answers(trial, one, other), "two molecules far apart, against each alone")


def _cutoff(trial: _Trial) -> None:
    numbers = trial.rng.choice(trial.model.elements, 4)
    inside, outside = (
        specimens.build_facing(numbers, trial.model.cutoff + d) for d in (-1e-9, 1e-9)
    )
    inside = [trial.source.fill(specimen, trial.rng) for specimen in inside]
    outside = [replace(far, fields=near.fields) for near, far in zip(inside, outside, strict=True)]
    for specimen, near, far in zip(inside, trial.ask(inside), trial.ask(outside), strict=True):
        _compare(near, far, f"{specimen.name} as they cross the cutoff", _NUMERICAL)


def _gradients(trial: _Trial) -> None:
    for specimen in specimens.build_degenerate(trial.model.elements, trial.model.cutoff or 5.0):
        batch = trial.batch([trial.source.fill(specimen, trial.rng)])
        # Positions that require a gradient keep the graph, without train mode's dropout.
        batch.column(POSITIONS).requires_grad_()
        predicted = trial.model(batch)
        loss = torch.stack([(predicted[key] - 1).square().sum() for key in predicted.fields]).sum()
        if not loss.isfinite():
            raise _Failure(f"the predictions are not finite for {specimen.name}.")
        trial.model.zero_grad()
        if loss.requires_grad:
            loss.backward()
        for name, weight in trial.model.named_parameters():
            if weight.grad is not None and not weight.grad.isfinite().all():
                raise _Failure(f"the loss's gradient in {name} is not finite for {specimen.name}.")


_CHECKS: dict[str, Callable[[_Trial], None]] = {
    "rotation": lambda trial: _rotation(trial, 1),
    "reflection": lambda trial: _rotation(trial, -1),
    "translation": _translation,
    "permutation": _permutation,
    "forces": _forces,
    "stress": _stress,
    "company": _company,
    "layouts": _layouts,
    "padding": _padding,
    "supercell": _supercell,
    "fragments": _fragments,
    "cutoff": _cutoff,
    "gradients": _gradients,
}
