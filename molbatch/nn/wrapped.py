"""Any `torch.nn.Module` as a model: it gets a batch, and molbatch does the rest."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self, Unpack

import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from molbatch.checks import check_choice
from molbatch.data.loader.loader import LAYOUTS
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.neighbors import neighbors
from molbatch.geometry.structures import structure_error
from molbatch.keys import (
    CELL,
    CHARGE,
    DATASET_INDEX,
    DEFAULT_STATE,
    ENERGIES,
    ENERGY,
    FORCES,
    MULTIPLICITY,
    POSITIONS,
    STRESS,
    Key,
)
from molbatch.nn.fields import show_gaps
from molbatch.nn.inputs import Structures
from molbatch.nn.outputs import Outputs, blank_absent, pool_target, stress_of
from molbatch.nn.potential import CommonSettings, Potential
from molbatch.nn.preparation import prepare_atoms
from molbatch.nn.targets import KINDS, Mean, Target, targets_of
from molbatch.ragged import Batch, as_layout, show_key
from molbatch.ragged.columns import along_rows
from molbatch.ragged.meta import RESERVED_KEY, keys_under
from molbatch.ragged.tensordicts import is_group, leaves_of

# The key of a result that is one tensor.
OUTPUT: Key = ("output",)
EMBEDDING: Key = ("atoms", "embedding")
_OF_THE_ENERGY = ("energy", "energies", "forces", "stress")
_LINK = "_molbatch_model"
_KIND_OF_SHAPE = {
    (False, 1): "mean", (False, 3): "vector", (False, 9): "tensor",
    (True, 1): "atom", (True, 3): "atom_vector", (True, 9): "atom_tensor",
}  # fmt: skip


class Wrapped(Potential):
    """Scales a module's outputs, adds references, and derives forces and stress from an energy.

    Args:
        elements: Atomic numbers or symbols.
        cutoff: If given, the module's batch has the pairs within this many Å.
        layout: The layout of that batch.
        positions: Whether the data has positions.
        forces: Whether an energy of the module depends on them.
        **common: As for `Potential`.

    Attributes:
        module: The user's module.
    """

    module: nn.Module
    _reads_any_element = _holds_module = True
    # A probe finds out whether the module has an energy, so it must not show that label either.
    _is_probe = False

    def __init__(
        self,
        elements: Iterable[int | str],
        cutoff: float | None = None,
        layout: str = "packed",
        positions: bool = True,
        forces: bool = True,
        **common: Unpack[CommonSettings],
    ) -> None:
        super().__init__(elements, cutoff, **common)
        self.layout, self.positions = check_choice("layout", layout, LAYOUTS), positions
        self.forces = forces
        if len(self.terms) or "dipole" in self.targets.values():
            raise MolbatchError(
                "A module gives its whole energy, and its dipole as a target of the kind 'vector'. "
                "For zbl=True or the kind 'dipole', derive it from mb.nn.Potential."
            )

    @property
    def _needs_positions(self) -> bool:
        return self.positions

    @property
    def _has_forces(self) -> bool:
        return self.forces and super()._has_forces

    def hold(self, module: nn.Module) -> Self:
        """Take a module, and follow its device, its dtype and its mode."""
        self.module = module
        weights = (*module.parameters(), *module.buffers())
        first = next((tensor for tensor in weights if tensor.is_floating_point()), self._like)
        self.scaling.to(first.device)
        self.species_of_number = self.species_of_number.to(first.device)
        self._like = first.new_zeros(()).detach()
        self.training = any(part.training for part in module.modules())
        return self

    def link(self) -> Self:
        """Let the module stand for this model, so that its references are never left off."""
        vars(self.module)[_LINK] = self  # As a plain attribute, it stays out of the state dict.
        return self

    def compile(self, **options: Any) -> None:
        warnings.warn(
            f"{type(self.module).__name__} runs uncompiled: molbatch compiles only architectures "
            "that derive from mb.nn.Potential.",
            MolbatchWarning,
            stacklevel=2,
        )

    def _check_declarations(self) -> None:
        """Accept a model without targets, whose outputs a user's loss may read."""

    def _rebuild(self, settings: dict[str, object]) -> Self:
        return super()._rebuild(settings).hold(self.module)

    def _further_keys(self, available: Collection[Key]) -> list[Key]:
        # A module that could see its labels would fail, or cheat, when it predicts.
        hidden = [ENERGY, ENERGIES, FORCES, STRESS] * (self._is_probe or "energy" in self.targets)
        hidden += [target.key for target in targets_of(self)]
        hidden += [("pairs",), ("triplets",)] * (self.cutoff is not None)
        return [key for key in available if not keys_under([key], hidden)]

    def call_module(self, batch: Batch, reuse_pairs: bool = False) -> dict[Key, Tensor]:
        """Return the module's tensors by key, for a batch that it gets in its layout and dtype."""
        keys = self._further_keys(batch.fields)
        is_paired = self.cutoff is None or (reuse_pairs and batch.meta.cutoff == self.cutoff)
        batch = batch.only([*keys, "pairs"]) if is_paired else batch.only(keys).without(["pairs"])
        if not is_paired:
            pairs = neighbors(batch.detach(), self.cutoff)
            batch = pairs.with_fields(batch.fields, presence=batch.presence)
        states = {CHARGE: self.uses_charge, MULTIPLICITY: self.uses_multiplicity}
        lacking = [key for key in states if states[key] and key not in batch.fields]
        counts = batch.counts()
        batch = show_gaps(
            batch.with_fields({k: torch.full_like(counts, DEFAULT_STATE[k]) for k in lacking})
        )
        floats = {
            key: column.to(self.dtype)
            for key, column in batch.fields.items()
            if isinstance(column, Tensor) and column.is_floating_point()
        }
        batch = batch.with_fields(floats, presence=batch.presence).without([DATASET_INDEX])
        # A module may return its batch, with its results added.
        echoed = {
            *batch.fields,
            *((level, n) for level in batch.offsets for n in ("mask", "batch")),
        }
        result = self.module(as_layout(batch, self.layout))  # type: ignore[arg-type]
        if isinstance(result, Tensor):
            return {OUTPUT: result}
        if not (isinstance(result, Batch) or is_group(result)):
            raise MolbatchError(
                f"{type(self.module).__name__} returned a {type(result).__name__}. Return a "
                "tensor, or a dict of them such as {'energy': energies}."
            )
        leaves = result.fields if isinstance(result, Batch) else leaves_of(result)
        is_echo = POSITIONS in leaves or ("atoms", "numbers") in leaves
        return {
            key: value
            for key, value in leaves.items()
            if isinstance(value, Tensor) and key[0] != RESERVED_KEY
            if not (is_echo and key in echoed)
        }

    def _predict(
        self, batch: Batch, forces: bool, stress: bool | None, differentiable: bool, reuse: bool
    ) -> tuple[Outputs, Outputs]:
        structures = prepare_atoms(self, batch)
        periodic = structures.periodic is not None and bool(structures.periodic.any())
        stress = (forces and periodic) if stress is None else stress
        variables: dict[Key, Tensor] = {}
        # Always with gradients, since a module may derive its forces itself.
        with torch.set_grad_enabled(differentiable or self._has_forces):
            if self._has_forces:
                geometry = {POSITIONS: structures.positions, CELL: structures.cell}
                variables = {
                    k: v.clone().requires_grad_() for k, v in geometry.items() if v is not None
                }
            raw = self._name_outputs(self.call_module(batch.with_fields(variables), reuse))
            fields: Outputs = {}
            presence: Outputs = {}
            for index, (name, kind) in enumerate(self.targets.items()):
                values, is_per_atom = self._read_target(KINDS[kind](name), raw, batch)
                scaled = values * self.scaling.scale[index]
                pool_target(self, name, scaled, None, structures, fields, presence)
                if name == "energy" and not is_per_atom:
                    del fields[ENERGIES]
            own = dict(self._read_output(key, value, batch) for key, value in raw.items())
            if self._has_forces:
                asked = {FORCES: forces, STRESS: stress}
                wanted = [key for key in asked if asked[key] and key not in own]
                own = {key: value for key, value in own.items() if asked.get(key, True)}
                if wanted:
                    derived = self._derive(fields["energy",], variables, batch, differentiable)
                    own[FORCES] = own.get(FORCES, -derived[POSITIONS])
                    if STRESS in wanted:
                        own[STRESS], presence[STRESS] = _find_stress(derived, structures)
                if forces:
                    own[FORCES] = own[FORCES].to(structures.positions.dtype)
                else:
                    own.pop(FORCES, None)
            return blank_absent(own | fields, presence, structures)

    def _derive(
        self, energy: Tensor, variables: dict[Key, Tensor], batch: Batch, differentiable: bool
    ) -> dict[Key, Tensor]:
        """Return the energy's gradient in the positions, and in the cell if there is one."""
        found: Iterable[Tensor | None] = [None] * len(variables)
        if energy.requires_grad:
            inputs = list(variables.values())
            found = torch.autograd.grad(
                energy.sum(), inputs, create_graph=differentiable, allow_unused=True
            )
        name, gradients = type(self.module).__name__, {}
        for key, gradient in zip(variables, found, strict=True):
            if gradient is not None:
                gradients[key] = gradient
            elif key == POSITIONS:
                raise MolbatchError(
                    f"The energy of {name} does not depend on the batch's positions, so it has no "
                    "forces. Do not detach them; or pass forces=False, or forces_weight=0 to train."
                )
            elif (periodic := variables[CELL].detach().flatten(1).any(1)).any():
                raise structure_error(
                    batch,
                    int(periodic.nonzero()[0, 0]),
                    f"is periodic, but {name} does not read the cell, and so misses the periodic "
                    "images. Give cutoff=, and take vectors from mb.pair_vectors(batch).",
                )
        return gradients

    def _name_outputs(self, raw: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """Give a bare tensor the target's name, or its last axis those of several targets."""
        names = list(self.targets)
        if list(raw) != [OUTPUT] or not names or OUTPUT[0] in names:
            return raw
        if len(names) == 1:
            return {(names[0],): raw[OUTPUT]}
        if raw[OUTPUT].shape[-1:] != (len(names),):
            raise MolbatchError(
                f"{type(self.module).__name__} returned shape {list(raw[OUTPUT].shape)} for the "
                f"targets {names}. Return a column for each, or a dict with their names."
            )
        return {(name,): raw[OUTPUT][..., place] for place, name in enumerate(names)}

    def _read_target(
        self, target: Target, raw: dict[Key, Tensor], batch: Batch
    ) -> tuple[Tensor, bool]:
        """Take a target out of `raw` as [n, ...] values, and say if it was given for each atom."""
        name, entry = type(self.module).__name__, target.output_shape
        keys = [(target.name,), ("atoms", target.name), *[ENERGIES] * (target.name == "energy")]
        key = next((key for key in keys if key in raw), None)
        if key is None:
            found = ", ".join(map(show_key, raw))
            raise MolbatchError(f"{name} returned {found}, without the target {target.name!r}.")
        value, size = raw.pop(key), math.prod(entry)
        is_whole = not value.is_nested and value.numel() == batch.size * size
        if len(key) == 1 and not target.per_atom and is_whole:
            values = value.double().reshape(batch.size, *entry)
            if not isinstance(target, Mean):
                values = values / along_rows(batch.counts().clamp(min=1), values)
            return values.index_select(0, batch.batch_ids()), False
        rows = self._atom_rows(value, batch)
        if rows is None or rows.numel() != batch.rows() * size:
            either = f"each of its {batch.size} molecules or " * (not target.per_atom)
            raise MolbatchError(
                f"{name} returned {target.name!r} with shape {list(value.shape)}. It needs "
                f"{f'shape {list(entry)}' if entry else 'one number'} for {either}each of its "
                f"{batch.rows()} atoms."
            )
        return rows.reshape(batch.rows(), *entry), True

    def _read_output(self, key: Key, value: Tensor, batch: Batch) -> tuple[Key, Tensor]:
        """Return the key and the rows of an output that is no target, and so is not scaled."""
        rows = self._atom_rows(value, batch)
        is_of_atoms = key[0] == "atoms" or ("atoms", *key) in (FORCES, ENERGIES, EMBEDDING)
        if rows is not None and is_of_atoms:
            return ("atoms", key[-1]), rows
        if key[0] != "atoms" and not value.is_nested and value.shape[:1] in ((), (batch.size,)):
            return key, value if value.ndim else value.expand(batch.size)
        raise MolbatchError(
            f"{type(self.module).__name__} returned {show_key(key)} with shape "
            f"{list(value.shape)}, for {batch.size} molecules of {batch.rows()} atoms. Give a row "
            f"for each molecule, or one for each atom under the key ('atoms', {key[-1]!r})."
        )

    def _atom_rows(self, value: Tensor, batch: Batch) -> Tensor | None:
        """Return [n, ...] rows from a nested, padded or packed tensor, or None if it is none."""
        if value.is_nested:
            return value.values()
        counts = batch.counts()
        if self.layout == "padded" and batch.size and value.shape[:2] == (batch.size, counts.max()):
            return value[torch.arange(value.shape[1], device=value.device) < counts.unsqueeze(1)]
        return value if value.shape[:1] == (batch.rows(),) else None


def _find_stress(gradients: dict[Key, Tensor], structures: Structures) -> tuple[Tensor, Tensor]:
    """Return the [B, 3, 3] stress and [B] whether it exists. A strain moves atoms and cell."""
    moments = structures.positions.unsqueeze(2) * gradients[POSITIONS].unsqueeze(1)
    by_strain = structures.sum(moments.double())
    if structures.cell is not None and CELL in gradients:
        by_strain = by_strain + structures.cell.double().mT @ gradients[CELL].double()
    return stress_of(by_strain, structures.cell)


def _moves(outputs: dict[Key, Tensor], positions: Tensor) -> bool:
    """Return whether a module gives forces, or an output with a gradient in the positions."""
    sums = [value.sum() for value in outputs.values() if value.requires_grad]
    if any(key[-1] == "forces" for key in outputs) or not sums:
        return any(key[-1] == "forces" for key in outputs)
    return torch.autograd.grad(sums, positions, allow_unused=True)[0] is not None


def linked_model(module: nn.Module) -> Potential | None:
    """Return the model that a module is, or the one that it was trained in, or else None."""
    if isinstance(module, Potential):
        return module
    model = vars(module).get(_LINK)
    return model.hold(module) if isinstance(model, Wrapped) and model.module is module else None


def wrap_module(
    module: nn.Module,
    sample: Batch | None = None,
    layout: str | None = None,
    cutoff: float | None = None,
    kinds: Mapping[str, str] | None = None,
    infer: bool = True,
) -> Wrapped:
    """Return a model that takes a module's outputs as they are, for any element and charge.

    Args:
        sample: Molecules on which to see what the module returns. Without them, it is an energy.
        cutoff: By default the module's own attribute `cutoff`, if it has one.
        kinds: The kind of each target that the user has named.
        infer: Whether a further output is a target if `sample` has a label of its name.
    """
    own = getattr(module, "cutoff", None)
    has_positions = sample is None or POSITIONS in sample.fields
    cutoff = own if cutoff is None and has_positions and isinstance(own, int | float) else cutoff
    kinds = {name: "vector" if kind == "dipole" else kind for name, kind in (kinds or {}).items()}

    def wrap(energy: bool, forces: bool = True) -> Wrapped:
        return Wrapped(
            range(1, len(chemical_symbols)), cutoff, layout or "packed", has_positions, forces,
            targets=dict(kinds), energy=energy, charge=True, multiplicity=True,
        ).hold(module)  # fmt: skip

    if sample is None or not sample.size:
        return wrap(not kinds)
    probe = wrap(False)
    probe._is_probe = True
    modes = [(part, part.training) for part in module.modules()]
    try:
        with torch.inference_mode(False), torch.enable_grad():
            batch = sample.to(probe.device).clone()
            if has_positions:
                batch.column(POSITIONS).requires_grad_()
            outputs = probe.eval().call_module(batch)
            # Where there are forces to learn, an energy that cannot give them is an error later.
            forces = FORCES in sample or (
                has_positions and _moves(outputs, batch.column(POSITIONS))
            )
    finally:
        for part, training in modes:
            part.training = training
    if list(outputs) == [OUTPUT]:
        return wrap(
            not kinds and (infer or any(key in sample for key in ("energy", FORCES))), forces
        )
    for key in outputs if infer else ():
        label = next((k for k in (key, ("atoms", *key)) if k in sample.fields), None)
        column = None if label is None else sample.fields[label]
        if label and isinstance(column, Tensor) and key[-1] not in (*kinds, *_OF_THE_ENERGY):
            shape = label[0] == "atoms", math.prod(column.shape[1:])
            kinds |= {key[-1]: _KIND_OF_SHAPE[shape]} if shape in _KIND_OF_SHAPE else {}
    return wrap(any(key[-1] in ("energy", "energies") for key in outputs), forces)
