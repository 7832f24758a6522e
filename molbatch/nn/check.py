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
from molbatch.errors import MolbatchError
from molbatch.keys import ENERGY, FORCES, NUMBERS, POSITIONS, STRESS, Key
from molbatch.nn import specimens
from molbatch.nn.inputs import PaddedInputs, pad_inputs
from molbatch.nn.potential import Potential
from molbatch.nn.preparation import prepare
from molbatch.nn.specimens import Specimen
from molbatch.nn.targets import targets_of
from molbatch.nn.terms import reach_of
from molbatch.ragged import Batch, show_key

# As fractions of the largest value compared. Finite differences are the less exact.
_EXACT, _NUMERICAL = 1e-6, 1e-4
_STEP = 1e-5
Answer = dict[Key, Tensor]


def check_model(model: Potential, skip: Iterable[str] = ()) -> list[str]:
    """Test a float64 copy of a model. Return the names of the checks passed, or raise.

    The checks are "rotation", "reflection", "translation", "permutation", "forces", "stress",
    "company", "layouts", "padding", "supercell", "fragments", "cutoff" and "gradients". Those that
    do not apply, such as "forces" without an energy, are left out of the result.

    Args:
        model: Trained or not. It is left unchanged.
        skip: Checks that the model fails by design, such as "fragments" for long-range forces.

    Raises:
        MolbatchError: Names each check that failed, with the structure and the size of the error.
    """
    if not isinstance(model, Potential):
        raise MolbatchError(f"check_model takes an instance of mb.nn.Potential, not {model!r}.")
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := skipped - _CHECKS.keys():
        raise MolbatchError(f"There is no check {sorted(unknown)[0]!r}. They are {list(_CHECKS)}.")
    if "energy" not in model.targets:
        skipped |= {"forces", "stress"}
    if not model.supports_periodic:
        skipped |= {"stress", "supercell"}
    names = [name for name in _CHECKS if name not in skipped]
    failures = []
    with torch.inference_mode(False):
        trial = _Trial(model)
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

    def __init__(self, model: Potential) -> None:
        self.rng = np.random.default_rng(0)
        self.model = copy.deepcopy(model).double().eval().requires_grad_()
        # Large references would hide small errors, and so would weights that start at zero.
        self.model.scaling.references.zero_()
        self.model.scaling.shift.zero_()
        for weight in self.model.parameters():
            if not weight.any():
                weight.data.copy_(torch.tensor(self.rng.normal(0, 0.1, weight.shape)))
        general = specimens.draw_asymmetric(model.elements, self.rng)
        self.neutral = [s for s in general if model.supports_periodic or not any(s.pbc)]
        state: dict[str, Any] = {
            "charge": -1 * model.uses_charge,
            "multiplicity": 1 + model.uses_multiplicity,
        }
        self.specimens = [replace(self.neutral[0], **state), *self.neutral[1:]]
        self.targets = targets_of(model)
        self.answers = self.ask(self.specimens)

    def batch(self, structures: Sequence[Specimen]) -> Batch:
        return specimens.as_batch(structures, self.model.device)

    def ask(self, structures: Sequence[Specimen]) -> list[Answer]:
        """Return each structure's predictions, computed alone."""
        return [_split_answers(self.model(self.batch([specimen])))[0] for specimen in structures]

    def expect_same(self, found: Sequence[Answer], when: str) -> None:
        for specimen, got, answer in zip(self.specimens, found, self.answers, strict=True):
            _compare(got, answer, f"{specimen.name} {when}")

    def is_vector(self, key: Key) -> bool:
        return any(target.key == key and target.shape == (3,) for target in self.targets)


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
    found = trial.ask(
        [replace(s, positions=s.positions @ matrix, cell=s.cell @ matrix) for s in trial.specimens]
    )
    for answer in found:
        answer.update(
            {key: value @ turn.T for key, value in answer.items() if trial.is_vector(key)}
        )
        if STRESS in answer:
            answer[STRESS] = turn @ answer[STRESS] @ turn.T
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
        for key in answer:
            if trial.is_vector(key) and key != FORCES:
                answer[key] = answer[key] - specimen.charge * torch.tensor(step)
    trial.expect_same(found, "once moved")


def _permutation(trial: _Trial) -> None:
    def roll(s: Specimen) -> Specimen:
        return replace(s, numbers=np.roll(s.numbers, 1), positions=np.roll(s.positions, 1, 0))

    found = trial.ask([roll(specimen) for specimen in trial.specimens])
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

    inputs = prepare(model, batch, trust_pairs=False).inputs
    tight, wide = (pad_inputs(inputs, model.cutoff, spare)[0] for spare in (0, 3))
    wide = wide._replace(
        species=spoil(wide.species, wide.mask, 0, len(model.elements)),
        positions=spoil(wide.positions, wide.mask, -3, 3),
        j=spoil(wide.j, wide.pair_mask, 0, wide.mask.shape[1]),
        vectors=spoil(wide.vectors, wide.pair_mask, -2, 2),
    )

    def real_rows(padded: PaddedInputs) -> Answer:
        raw = model.per_atom(padded)
        return {(name,): raw[name].detach()[padded.mask] for name in model.targets}

    _compare(real_rows(wide), real_rows(tight), "wider inputs with garbage outside the masks")


def _join_answers(trial: _Trial, first: Answer, second: Answer) -> Answer:
    """Return the answers for two parts as one structure, wherever they follow from the parts."""
    per_atom = {key: torch.cat([first[key], second[key]]) for key in first if key[0] == "atoms"}
    sums = [target.key for target in trial.targets if target.extensive]
    return per_atom | {key: first[key] + second[key] for key in sums}


def _combine(first: Specimen, second: Specimen, step: np.ndarray) -> Specimen:
    positions = np.concatenate([first.positions, second.positions + step])
    return replace(first, numbers=np.append(first.numbers, second.numbers), positions=positions)


def _supercell(trial: _Trial) -> None:
    for s in (s for s in trial.neutral if any(s.pbc)):
        doubled = replace(_combine(s, s, s.cell[0]), cell=s.cell * [[2], [1], [1]])
        one, two = trial.ask([s, doubled])
        _compare(two, one | _join_answers(trial, one, one), f"{s.name} doubled")


def _fragments(trial: _Trial) -> None:
    first, second = trial.neutral[:2]
    apart = _combine(first, second, np.array([10 + 3 * reach_of(trial.model), 0, 0]))
    one, other, both = trial.ask([first, second, apart])
    _compare(both, _join_answers(trial, one, other), "two molecules far apart, against each alone")


def _cutoff(trial: _Trial) -> None:
    numbers = trial.rng.choice(trial.model.elements, 4)
    inside, outside = (
        specimens.build_facing(numbers, trial.model.cutoff + d) for d in (-1e-9, 1e-9)
    )
    for specimen, near, far in zip(inside, trial.ask(inside), trial.ask(outside), strict=True):
        _compare(near, far, f"{specimen.name} as they cross the cutoff", _NUMERICAL)


def _gradients(trial: _Trial) -> None:
    for specimen in specimens.build_degenerate(trial.model.elements, trial.model.cutoff):
        batch = trial.batch([specimen])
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
