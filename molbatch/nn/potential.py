"""The one wrapper: what every model does around its architecture."""

from __future__ import annotations

import functools
import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, Literal, Self, TypeVar, cast

import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import UNITS, Key
from molbatch.nn.outputs import Compute, compute
from molbatch.nn.preparation import INPUT_KEYS, as_elements, pack_inputs, prepare, symbol_of
from molbatch.nn.scaling import Scaling
from molbatch.nn.terms import ZBL
from molbatch.ragged import Batch, Meta, like

TARGET_KINDS = ("sum", "mean", "atom", "dipole")
_Init = TypeVar("_Init", bound=Callable[..., None])
_TAKEN_NAMES = ("energies", "forces", "stress", "atoms", "pairs", "bonds", "mask", "batch")


def _recording_settings(init: _Init) -> _Init:
    """Make a constructor keep its arguments, defaults included, so that a file can rebuild it."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def recording(self: Potential, *arguments: Any, **named: Any) -> None:
        with torch.inference_mode(False):
            init(self, *arguments, **named)
        bound = signature.bind(self, *arguments, **named)
        bound.apply_defaults()
        inherited, self.settings = list(getattr(self, "settings", {}).items()), {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                self.settings.update(value)
            elif kind is inspect.Parameter.VAR_POSITIONAL:
                self.settings.update(inherited[: len(value)])  # Passed on, and named by the parent.
            else:
                self.settings[name] = value
        if "elements" in self.settings:
            self.settings["elements"] = list(self.elements)

    return cast(_Init, recording)


class Potential(nn.Module):
    """A model. An architecture derives from this, sets `form` and defines `per_atom`.

    Args:
        elements: Atomic numbers or symbols. Any other element in the input is an error.
        cutoff: How far an atom sees, in Å.
        targets: What to predict besides the energy, by field name: "sum" or "mean" (a scalar a
            molecule, over its atoms), "atom" (a scalar an atom) or "dipole".
        energy: False for a model of `targets` alone, which has no forces either.
        charge: Whether the model takes a total charge. If not, one other than 0 is an error.
        multiplicity: Whether it takes a multiplicity. If not, one other than 1 is an error.
        zbl: Whether to add the screened repulsion of nuclei at short range.
        units: The unit of each further target, where known.

    Attributes:
        form: "packed" or "padded": which inputs `per_atom` gets.
        supports_periodic: False for an architecture that takes distances from positions, and so
            cannot see periodic images. A periodic structure is then an error.
        targets: The kind of every target, "energy" included.
        terms: Modules that map `PackedInputs` to [n] energies in eV, added to the learnt ones.
        settings: The arguments that the model was built with, which a model file keeps.
    """

    form: Literal["packed", "padded"] = "packed"
    supports_periodic = True
    elements: tuple[int, ...]
    cutoff: float
    targets: dict[str, str]
    units: dict[str, str]
    uses_charge: bool
    uses_multiplicity: bool
    scaling: Scaling
    terms: nn.ModuleList
    settings: dict[str, Any]
    species_of_number: Tensor
    _like: Tensor
    _compiled: Compute | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in cls.__dict__:
            cls.__init__ = _recording_settings(cls.__init__)  # type: ignore[method-assign]

    @_recording_settings
    def __init__(
        self,
        elements: Iterable[int | str],
        cutoff: float = 5.0,
        *,
        targets: Mapping[str, str] | None = None,
        energy: bool = True,
        charge: bool = False,
        multiplicity: bool = False,
        zbl: bool = False,
        units: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.elements = as_elements(elements)
        if not self.elements:
            raise MolbatchError("A model needs at least one element, as in elements=[1, 6, 8].")
        if not isinstance(cutoff, Real) or not 0 < float(cutoff) < math.inf:
            raise MolbatchError(f"The cutoff must be a positive distance in Å, not {cutoff!r}.")
        self.cutoff = float(cutoff)
        self.targets = _checked_targets(targets or {}, energy)
        if zbl and "energy" not in self.targets:
            raise MolbatchError("ZBL adds to the energy, which this model lacks. Drop zbl=True.")
        self.uses_charge, self.uses_multiplicity = bool(charge), bool(multiplicity)
        self.units = dict(units or {})
        # Until training measures it: a loose organic cluster has about 0.04 atoms in an Å³.
        self.scaling = Scaling(len(self.targets), len(self.elements), max(self.cutoff**3 / 6, 1.0))
        self.terms = nn.ModuleList([ZBL(self.elements, self.cutoff)] if zbl else [])
        table = torch.full((len(chemical_symbols) + 1,), -1)
        table[list(self.elements)] = torch.arange(len(self.elements))
        self.register_buffer("species_of_number", table, persistent=False)
        self.register_buffer("_like", torch.zeros(()), persistent=False)

    def per_atom(self, inputs: Any) -> dict[str, Tensor]:
        """Each target for each atom: [n] from `PackedInputs`, or [B, N] from `PaddedInputs`.

        Values should be of order one; the wrapper scales them. For a dipole they are point
        charges, and `name + "_vectors"` may add [..., 3] dipoles of the atoms themselves.
        """
        raise MolbatchError(f"{type(self).__name__} must define per_atom(self, inputs).")

    def forward(
        self,
        x: Any,
        *,
        forces: bool | None = None,
        stress: bool | None = None,
        reuse_pairs: bool = False,
    ) -> Any:
        """Predictions alone, in the layout of `x`; differentiable in train mode.

        The result has "energy" [B] and ("atoms", "energies") in float64, ("atoms", "forces") in
        the dtype of the positions, "stress" [B, 3, 3] for periodic molecules, and each further
        target under its name. All are absent for filler molecules.

        Args:
            x: Molecules in any layout, or a single one.
            forces: Whether to compute forces. By default, if the model has an energy.
            stress: Whether to compute stress. By default, with forces, if anything is periodic.
            reuse_pairs: Use the pairs of `x` if they reach the cutoff, and skip the search. The
                caller vouches for them: nothing can see that a tensor was changed in place.
        """
        if torch.compiler.is_dynamo_compiling():
            # Torch would compile pieces between the checks, and none could be trained on forces.
            whole = torch.compiler.disable(Potential.forward)
            return whole(self, x, forces=forces, stress=stress, reuse_pairs=reuse_pairs)
        if "energy" not in self.targets and (forces or stress):
            raise MolbatchError(
                f"The model predicts {list(self.targets)} and no energy, so it has no forces or "
                "stress. Use a model that was trained on energies or forces."
            )
        forces = "energy" in self.targets if forces is None else forces
        grad_enabled = torch.is_grad_enabled()
        source = pack_inputs(x)
        # Leaving inference mode also turns gradients on.
        with torch.inference_mode(False):
            batch = _outside_inference(source)
            differentiable = grad_enabled and (self.training or _tracks_geometry(batch))
            with torch.set_grad_enabled(differentiable):
                structures = prepare(self, batch, trust_pairs=reuse_pairs)
            if stress is None:
                periodic = structures.periodic
                stress = forces and periodic is not None and bool(periodic.any())
            with torch.set_grad_enabled(differentiable or forces or stress):
                run = self._compiled or compute
                fields, presence = run(self, structures, forces, stress, differentiable)
        if not differentiable:
            fields = {key: value.detach() for key, value in fields.items()}
        offsets = {"atoms": source.level_offsets("atoms")}
        units = {key: unit for key in fields if (unit := self._unit_of(key))}
        return like(Batch(batch.size, {**fields}, offsets, presence, Meta(units=units)), x)

    def compile(
        self, *, dynamic: bool | None = None, disable: bool = False, **options: Any
    ) -> None:
        """From now on, compute all predictions, forces and stress included, in one compiled graph.

        The first call of each kind compiles, and is checked against the uncompiled model. If either
        fails, there is a warning and the model runs as before. Copies and files are not compiled.

        Args:
            dynamic: By default one graph serves all sizes. With False, each shape has its own,
                which suits a loader with `fixed_shapes=True`.
            disable: Go back to running uncompiled.
            **options: As for `torch.compile`, such as `mode="reduce-overhead"` for CUDA graphs.
        """
        self._compiled = None if disable else compiled_compute(dynamic is not False, **options)

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    @property
    def average_neighbors(self) -> Tensor:
        """[] pairs an atom in the training data, by which architectures normalise their sums."""
        return self.scaling.average_neighbors

    @property
    def is_calibrated(self) -> bool:
        """Whether `calibrate` has been called, as it has for any trained model."""
        return bool(self.scaling.calibrated)

    def references(self, target: str = "energy") -> dict[int, float]:
        """Each element's reference value of a target, by atomic number."""
        values = self.scaling.references[self._target_index(target)].tolist()
        return dict(zip(self.elements, values, strict=True))

    def calibrate(
        self,
        target: str = "energy",
        *,
        references: Mapping[Any, float] | None = None,
        scale: float | None = None,
        shift: float | None = None,
        average_neighbors: float | None = None,
    ) -> None:
        """Set what is fitted before training: an atom has `scale * output + shift + reference`.

        Whatever is not given stays, the references of other elements included. A dipole has only
        a scale, and `average_neighbors` belongs to no target.
        """
        given = {} if references is None else by_element(references)
        numbers = {"scale": scale, "shift": shift, "average_neighbors": average_neighbors}
        for name, value in numbers.items():
            if value is not None:
                _finite(name, value)
        if unknown := [symbol_of(number) for number in given if number not in self.elements]:
            raise MolbatchError(
                f"The model has no element {', '.join(unknown)}. Add it with model.with_elements."
            )
        if given or scale is not None or shift is not None:
            index = self._target_index(target)
            for number, value in given.items():
                self.scaling.references[index, self.elements.index(number)] = value
            if scale is not None:
                self.scaling.scale[index] = float(scale)
            if shift is not None:
                self.scaling.shift[index] = float(shift)
        if average_neighbors is not None:
            self.scaling.average_neighbors.fill_(max(float(average_neighbors), 1.0))
        self.scaling.calibrated.fill_(True)

    def with_elements(self, elements: Iterable[int | str]) -> Self:
        """A copy that also takes these elements, for fine-tuning, with the same answers as before.

        New elements come last in `elements`, with fresh weights and references of zero.
        """
        from molbatch.nn.rebuilding import grow

        return grow(self, as_elements([*self.elements, *as_elements(elements)]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `mb.load_model` reads."""
        from molbatch.nn.files import save_model

        save_model(self, path)

    def extra_repr(self) -> str:
        symbols = " ".join(map(symbol_of, self.elements))
        return f"elements={symbols}, cutoff={self.cutoff}, targets={self.targets}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_compiled", None)
        return state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Weights that were cast in inference mode could give no forces.
        with torch.inference_mode(False):
            return super()._apply(fn, recurse)

    def _target_index(self, target: str) -> int:
        if target not in self.targets:
            raise MolbatchError(f"The model has no target {target!r}, only {list(self.targets)}.")
        return list(self.targets).index(target)

    def _unit_of(self, key: Key) -> str | None:
        is_dipole = self.targets.get(key[-1]) == "dipole"
        return self.units.get(key[-1]) or UNITS.get(key) or ("e·Å" if is_dipole else None)


def compiled_compute(dynamic: bool, **options: Any) -> Compute | None:
    """A compiling stand-in for `compute`; or None, with a warning, if this torch cannot trace."""
    try:
        from molbatch.nn.compile.graphs import Compiled
    except ImportError as error:
        warnings.warn(
            f"The model runs uncompiled, since molbatch cannot trace with torch "
            f"{torch.__version__} ({error}). Upgrade molbatch.",
            MolbatchWarning,
            stacklevel=3,
        )
        return None
    return Compiled(dynamic, **options)


def by_element(values: Mapping[Any, float]) -> dict[int, float]:
    """Finite values by atomic number, from values by number or symbol."""
    if not isinstance(values, Mapping):
        raise MolbatchError("Give each element its reference, as in {'H': -13.6, 'C': -1029.9}.")
    table: dict[int, float] = {}
    for element, value in values.items():
        (number,) = as_elements([element])
        if number in table:
            raise MolbatchError(f"{symbol_of(number)} is given two references. Keep one of them.")
        table[number] = _finite(symbol_of(number), value)
    return table


def _finite(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        if math.isfinite(value):
            return float(value)
    raise MolbatchError(f"The value for {name} must be finite, not {value!r}.")


def _checked_targets(targets: Mapping[str, str], energy: bool) -> dict[str, str]:
    if not isinstance(targets, Mapping):
        raise MolbatchError("Give each target its kind, as in targets={'gap': 'mean'}.")
    for name, kind in targets.items():
        if kind not in TARGET_KINDS:
            raise MolbatchError(
                f"The target {name!r} has kind {kind!r}. Use one of {TARGET_KINDS}."
            )
        if (
            not isinstance(name, str)
            or name in _TAKEN_NAMES
            or (name == "energy" and kind != "sum")
        ):
            raise MolbatchError(f"A target cannot be named {name!r}. Rename that field.")
    if not (targets or energy):
        raise MolbatchError("With energy=False, a model needs targets, as in {'gap': 'mean'}.")
    return {"energy": "sum", **targets} if energy else dict(targets)


def _tracks_geometry(batch: Batch) -> bool:
    keys = (("atoms", "positions"), ("cell",))
    return any(getattr(batch.fields.get(key), "requires_grad", False) for key in keys)


def _outside_inference(batch: Batch) -> Batch:
    """Autograd cannot save a tensor that was made in inference mode, but it can save a copy."""
    tensors = (*batch.fields.values(), *batch.offsets.values(), *batch.presence.values())
    if not any(isinstance(tensor, Tensor) and tensor.is_inference() for tensor in tensors):
        return batch
    return batch.only([*INPUT_KEYS, "pairs"]).clone()
