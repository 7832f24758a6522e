"""The base class of all models, which does everything around the architecture."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypedDict, Unpack, overload

import torch
from ase.data import chemical_symbols
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from molbatch.checks import check_choice, check_finite
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.neighbors import check_cutoff
from molbatch.keys import BOND_I, CELL, ENERGY, PARTIAL_CHARGES, POSITIONS, UNITS, Key
from molbatch.nn.charges import CHARGES, Charges
from molbatch.nn.domain import DOMAIN, set_domain
from molbatch.nn.elements import References, as_elements, as_references, list_symbols, symbol_of
from molbatch.nn.fields import check_requires, direct_bonds, stored_keys
from molbatch.nn.files import save_model
from molbatch.nn.leverage import LEVERAGE, set_leverage
from molbatch.nn.outputs import Compute, Outputs, compute
from molbatch.nn.preparation import input_keys, pack_inputs, prepare
from molbatch.nn.rebuilding import build, grow, record_settings
from molbatch.nn.scaling import Scaling
from molbatch.nn.targets import KINDS, Kinds, check_kinds, has_element_references, targets_of
from molbatch.nn.terms import ZBL, Coulomb
from molbatch.options import ReadKeywords
from molbatch.paths import PathLike
from molbatch.ragged import Batch, KeyLike, Meta, Molecules, SameLayout, as_keys, like

if TYPE_CHECKING:
    from molbatch.data.opening import Data


class CommonSettings(TypedDict, total=False):
    """The keywords of `Potential`, which every architecture passes on."""

    targets: Kinds | None
    energy: bool
    charge: bool
    multiplicity: bool
    zbl: bool
    electrostatics: bool
    local_charges: bool
    units: Mapping[str, str] | None
    fidelity_key: str | None
    fidelities: Sequence[str]


class Potential(nn.Module):
    """A model. An architecture derives from this, sets `form` and defines `per_atom`.

    Args:
        elements: Atomic numbers or symbols. Any other element in the input is an error.
        cutoff: How far an atom sees, in Å. With None there are no pairs, and the data needs no
            positions unless `requires` names them.
        targets: What to predict besides the energy, by field name: "sum" or "mean" (a scalar a
            molecule, over its atoms), "atom" (a scalar an atom), "dipole", "class", "vector" or
            "tensor". The last three with "atom_" before them are for each atom.
        energy: False for a model of `targets` alone, which has no forces either.
        charge: Whether the model takes a total charge. If not, one other than 0 is an error.
        multiplicity: Whether it takes a multiplicity. If not, one other than 1 is an error.
        zbl: Whether to add the screened repulsion of nuclei at short range.
        electrostatics: Whether to add the Coulomb energy of learnt charges, at any distance.
        local_charges: Whether the total charge sits on the ions, and each of several molecules
            keeps its own, in a dipole too. Electrostatics implies it.
        units: The unit of each further target, where known.
        fidelity_key: The field that names each structure's source of labels, if there are several.
        fidelities: The values of that field. Each has its own references and head.

    Attributes:
        form: "packed" or "padded": which inputs `per_atom` gets.
        requires: Further levels and fields, such as "bonds", "triplets", ("atoms", "charges") or
            "field". If there are any, `per_atom` gets them as its second argument.
        supports_periodic: False for an architecture that takes distances from positions, and so
            cannot see periodic images. A periodic structure is then an error.
        targets: The kind of every target, "energy" included.
        terms: Modules that map `PackedInputs` to [n] energies in eV, added to the learnt ones.
        settings: The arguments that the model was built with, which a model file keeps.
    """

    form: Literal["packed", "padded"] = "packed"
    requires: Sequence[KeyLike] = ()
    supports_periodic = True
    # A built-in architecture sets this: its name in `--model` and in model files.
    built_in_name: ClassVar[str]
    elements: tuple[int, ...]
    # It is None without a cutoff. Any spares the architectures that have one from checking that.
    cutoff: float | Any
    fidelity_key: str | None = None
    fidelities: tuple[str, ...] = ()
    fidelity: str | None = None
    # The shape of a row of each required field, once training has seen one.
    _field_shapes: Mapping[Key, Sequence[int]] = MappingProxyType({})
    run_summary: dict[str, Any] | None = None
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
    # Whether the architecture has an answer for an element that is not in `elements`.
    _reads_any_element = False
    # Whether it is a user's module in a wrapper, and not an architecture.
    _holds_module = False
    # Whether a CPU does nearly all of its work on a tape, and so on threads of molbatch's.
    _has_tape = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in cls.__dict__:
            cls.__init__ = record_settings(cls.__init__)  # type: ignore[method-assign]

    @record_settings
    def __init__(
        self,
        elements: Iterable[int | str],
        cutoff: float | None = 5.0,
        *,
        targets: Kinds | None = None,
        energy: bool = True,
        charge: bool = False,
        multiplicity: bool = False,
        zbl: bool = False,
        units: Mapping[str, str] | None = None,
        fidelity_key: str | None = None,
        fidelities: Sequence[str] = (),
        electrostatics: bool = False,
        local_charges: bool = False,
    ) -> None:
        super().__init__()
        self.elements = as_elements(elements)
        if not self.elements:
            raise MolbatchError("A model needs at least one element, as in elements=[1, 6, 8].")
        self.cutoff = None if cutoff is None else check_cutoff(cutoff)
        self.targets = check_kinds(targets or {}, energy)
        if zbl and ("energy" not in self.targets or cutoff is None):
            raise MolbatchError(
                "ZBL adds to the energy within a cutoff, which this model lacks. Drop zbl=True."
            )
        if (electrostatics or local_charges) and cutoff is None:
            raise MolbatchError("Charges flow between neighbours, so they need a cutoff.")
        if electrostatics and "energy" not in self.targets:
            raise MolbatchError(
                "Electrostatics adds to the energy, which this model lacks. Drop it."
            )
        if bool(fidelity_key) != bool(fidelities) or isinstance(fidelities, str):
            raise MolbatchError("Give fidelity_key and a list of its values, fidelities, together.")
        self.fidelity_key, self.fidelities = fidelity_key, tuple(map(str, fidelities))
        self.uses_charge, self.uses_multiplicity = bool(charge), bool(multiplicity)
        self.units = dict(units or {})
        # Until training measures it: a loose organic cluster has about 0.04 atoms in an Å³.
        neighbors, sources = max((self.cutoff or 0) ** 3 / 6, 1.0), len(self.fidelities)
        self.scaling = Scaling(len(self.targets), len(self.elements), neighbors, sources)
        self.terms = nn.ModuleList([ZBL(self.elements, self.cutoff)] if zbl and self.cutoff else [])
        if electrostatics:  # It comes first, so that its weights keep their names if ZBL is added.
            self.terms.insert(0, Coulomb())
        if self.cutoff and (electrostatics or local_charges):
            self.add_module(CHARGES, Charges(self.elements, self.cutoff))
        table = torch.full((len(chemical_symbols) + 1,), -1)
        table[list(self.elements)] = torch.arange(len(self.elements))
        self.register_buffer("species_of_number", table, persistent=False)
        self.register_buffer("_like", torch.zeros(()), persistent=False)

    @classmethod
    def training_defaults(cls, minutes: float | None) -> dict[str, float]:
        """Return the settings that suit a new model in a run of this length, or of no fixed one.

        They are sizes, which replace the constructor's defaults, and "learning_rate", "averaging",
        "batch_size", "epochs", and "class_epochs" for a run that learns only classes.
        """
        return {}

    def per_atom(self, inputs: Any, *fields: Any, **named: Any) -> dict[str, Tensor]:
        """Return each target for each atom: [n] for `PackedInputs`, [B, N] for `PaddedInputs`.

        Define it as `per_atom(self, inputs)`, or with `requires` as `per_atom(self, inputs,
        fields)`. Values should be of order one; the wrapper scales them. A class has a logit, a
        vector [..., 3] and a tensor [..., 3, 3]. For a dipole they are point charges, and
        `name + "_vectors"` may add [..., 3] dipoles of the atoms themselves.
        """
        raise MolbatchError(f"{type(self).__name__} must define per_atom(self, inputs).")

    @overload
    def forward(
        self,
        x: list[Any] | tuple[Any, ...],
        *,
        forces: bool | None = None,
        stress: bool | None = None,
        reuse_pairs: bool = False,
    ) -> LazyStackedTensorDict: ...
    @overload
    def forward(
        self,
        x: dict[Any, Any],
        *,
        forces: bool | None = None,
        stress: bool | None = None,
        reuse_pairs: bool = False,
    ) -> TensorDict: ...
    @overload
    def forward(
        self,
        x: SameLayout,
        *,
        forces: bool | None = None,
        stress: bool | None = None,
        reuse_pairs: bool = False,
    ) -> SameLayout: ...
    def forward(
        self,
        x: Molecules | Sequence[object],
        *,
        forces: bool | None = None,
        stress: bool | None = None,
        reuse_pairs: bool = False,
    ) -> Molecules:
        """Return the predictions alone, in the layout of `x`. Train mode keeps their gradients.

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
        if not self._has_forces and (forces or stress):
            raise MolbatchError(
                "The model's energy depends on no positions, so it has no forces or stress. Use a "
                "model that reads the geometry."
            )
        forces = self._has_forces if forces is None else forces
        grad_enabled = torch.is_grad_enabled()
        source = pack_inputs(self, x)
        # Leaving inference mode also turns gradients on.
        with torch.inference_mode(False):
            batch = _copy_out_of_inference(self, source)
            differentiable = grad_enabled and (self.training or _tracks_inputs(self, batch))
            # Of torch's attention kernels, only the plain one can be differentiated twice.
            twice = differentiable and (forces or stress)
            with sdpa_kernel(SDPBackend.MATH) if twice else nullcontext():
                fields, presence = self._predict(batch, forces, stress, differentiable, reuse_pairs)
        if not differentiable:
            fields = {key: value.detach() for key, value in fields.items()}
        offsets = {"atoms": source.level_offsets("atoms")}
        units = {key: unit for key in fields if (unit := self._unit_of(key))}
        return like(Batch(batch.size, {**fields}, offsets, presence, Meta(units=units)), x)

    if TYPE_CHECKING:
        __call__ = forward  # torch declares that a call returns Any.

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
        self._compiled = None if disable else compile_compute(dynamic is not False, **options)

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    @property
    def average_neighbors(self) -> Tensor:
        """The mean number of pairs of a training atom, by which architectures divide their sums."""
        return self.scaling.average_neighbors

    @property
    def _needs_positions(self) -> bool:
        """Whether the model reads the geometry, as any with a cutoff does."""
        return self.cutoff is not None or POSITIONS in as_keys(self.requires)

    @property
    def _has_forces(self) -> bool:
        """Whether the model has an energy that depends on the positions."""
        return "energy" in self.targets and self._needs_positions

    @property
    def _takes_any_element(self) -> bool:
        """Whether an element outside `elements` gets a warning, in place of an error."""
        return self._reads_any_element and not any(
            has_element_references(self, target) for target in targets_of(self)
        )

    @property
    def is_calibrated(self) -> bool:
        """Whether `calibrate` has been called, as it has for any trained model."""
        return bool(self.scaling.calibrated)

    def references(self, target: str = "energy", fidelity: str | None = None) -> dict[int, float]:
        """Return each element's reference value of a target by atomic number, for one source."""
        table, _ = self.scaling.of_source(self._source_index(fidelity))
        return dict(zip(self.elements, table[self._target_index(target)].tolist(), strict=True))

    def fit_references(
        self,
        data: Data,
        *,
        references: str | None = None,
        reference_energies: References | None = None,
        **reading: Unpack[ReadKeywords],
    ) -> Self:
        """Fit references and scales to data in place, as `mb.train` does before its first step.

        Args:
            data: The training frames: a source as for `mb.read`, a `Dataset`, or any layout.
            references: "fit", "isolated" or "keep", as for `mb.train`.
            reference_energies: Each element's reference energy in eV, as for `mb.train`.
            **reading: The options of `mb.read`.
        """
        from molbatch.training.startup import fit_model  # It is the first part of a training run.

        fit_model(self, data, references, reference_energies, reading)
        return self

    def fit_uncertainty(
        self, training: Data, validation: Data, **reading: Unpack[ReadKeywords]
    ) -> Self:
        """Let the model say how wrong it expects each force to be, until it is trained again.

        `mb.predict`, the calculator and dynamics then give ("atoms", "uncertainties") [n] and each
        structure's largest as "uncertainty" [B], in eV/Å.

        Args:
            training: The frames that the model was trained on. They need no labels.
            validation: Frames with forces that it was not trained on, which set the scale.
            **reading: The options of `mb.read`.
        """
        from molbatch.training.uncertainty_fit import fit_uncertainty  # It goes through datasets.

        fit_uncertainty(self, training, validation, reading)
        return self

    def at_fidelity(self, fidelity: str) -> Self:
        """Return a copy that answers as one source of labels would, whatever the data names."""
        place, copied = self._source_index(fidelity), copy.deepcopy(self)
        copied.fidelity = self.fidelities[place]
        return copied

    def calibrate(
        self,
        target: str = "energy",
        *,
        references: References | None = None,
        scale: float | None = None,
        shift: float | None = None,
        average_neighbors: float | None = None,
        fidelity: str | None = None,
    ) -> None:
        """Set what is fitted before training: an atom has `scale * output + shift + reference`.

        Whatever is not given stays, the references of other elements included. A dipole has only
        a scale, and `average_neighbors` belongs to no target. References and shifts belong to one
        source of labels, `fidelity`. To fit all of these to data, use `fit_references`.
        """
        if not isinstance(target, str) or target not in ("energy", *self.targets):
            shown = repr(target) if isinstance(target, str) else f"a {type(target).__name__}"
            raise MolbatchError(
                f"The model has no target that is {shown}, only {list(self.targets)}. calibrate "
                "sets numbers that you give. To fit them to data, call model.fit_references(data)."
            )
        given = {} if references is None else as_references(references)
        numbers = {"scale": scale, "shift": shift, "average_neighbors": average_neighbors}
        for name, value in numbers.items():
            if value is not None:
                check_finite(f"The value for {name}", value)
        if unknown := given.keys() - set(self.elements):
            raise MolbatchError(
                f"The model has no element {list_symbols(unknown)}. Add it with "
                "model.with_elements."
            )
        if given or shift is not None:
            index, source = self._target_index(target), self._source_index(fidelity)
            table, shifts = self.scaling.of_source(source)
            for number, value in given.items():
                table[index, self.elements.index(number)] = value
                if len(self.fidelities) > 1:
                    self.scaling.fitted[source, self.elements.index(number)] = True
            if shift is not None:
                shifts[index] = float(shift)
        if scale is not None:
            self.scaling.scale[self._target_index(target)] = float(scale)
        if average_neighbors is not None:
            self.scaling.average_neighbors.fill_(max(float(average_neighbors), 1.0))
        self.scaling.calibrated.fill_(True)

    def with_elements(self, elements: Iterable[int | str]) -> Self:
        """Return a copy that also takes these elements, with the same answers as before.

        New elements come last in `elements`, with fresh weights and references of zero.
        """
        return grow(self, elements=list(as_elements([*self.elements, *as_elements(elements)])))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `mb.load_model` reads."""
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

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Tensor], prefix: str, *rest: Any, **named: Any
    ) -> None:
        # No constructor makes a domain or a leverage, so they come and go with the weights.
        if any(key.startswith(f"{prefix}scaling.") for key in state_dict):
            set_domain(self, f"{prefix}{DOMAIN}.starts" in state_dict)
            means = state_dict.get(f"{prefix}{LEVERAGE}.means")
            set_leverage(self, None if means is None else means.shape[-1])
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def _check_declarations(self) -> None:
        """Refuse an unknown form, and requirements that cannot be met, once a model is built."""
        name = type(self).__name__
        check_choice(f"{name}.form", self.form, ("packed", "padded"))
        levels = {key[0] for key in check_requires(self.requires, name)}
        if not self.targets:
            raise MolbatchError("With energy=False, a model needs targets, as in {'gap': 'mean'}.")
        if self.cutoff is None:
            self.supports_periodic = False  # Only pairs reach the periodic images.
            if "triplets" in levels and "bonds" not in levels:
                raise MolbatchError(f"{name} needs a cutoff or 'bonds', to make triplets from.")
        if "dipole" in self.targets.values() and not self._needs_positions:
            raise MolbatchError(f"A dipole needs positions, which {name} does not read.")

    def _further_keys(self, available: Collection[Key]) -> list[Key]:
        """Return the fields and levels that the model reads besides the structure itself."""
        return stored_keys(as_keys(self.requires))

    def _derive_fields(self, batch: Batch) -> Batch:
        """Return what `per_atom` gets, from the required fields. This may read their values."""
        return direct_bonds(batch) if BOND_I in batch.fields else batch

    def _predict(
        self, batch: Batch, forces: bool, stress: bool | None, differentiable: bool, reuse: bool
    ) -> tuple[Outputs, Outputs]:
        """Return the predictions, and a [B] presence mask for each that some molecules may lack."""
        with torch.set_grad_enabled(differentiable):
            structures = prepare(self, batch, trust_pairs=reuse)
        if stress is None:
            periodic = structures.periodic
            stress = forces and periodic is not None and bool(periodic.any())
        with torch.set_grad_enabled(differentiable or forces or stress):
            return (self._compiled or compute)(self, structures, forces, stress, differentiable)

    def _energy_parts(self) -> list[nn.Module] | None:
        """Return the modules that `_trace_energies` calls, or None if the model has no such way."""
        return None

    def _trace_energies(self, vectors: Tensor, one_hot: Tensor, filter_scale: Tensor) -> Tensor:
        """Record the "energy" of `per_atom` for a `ForceTape`."""
        raise NotImplementedError

    def _rebuild(self, settings: dict[str, object]) -> Self:
        """Return a new model of this class with other settings."""
        return build(type(self), settings)

    def _source_index(self, fidelity: object) -> int:
        fidelity = self.fidelity if fidelity is None else fidelity
        if fidelity is None and len(self.fidelities) < 2:
            return 0
        if str(fidelity) not in self.fidelities:
            raise MolbatchError(
                f"Pick a fidelity among {list(self.fidelities)}, not {fidelity!r}."
                if self.fidelities
                else "The model was trained without fidelity_key, so it has no fidelity to pick."
            )
        return self.fidelities.index(str(fidelity))

    def _target_index(self, target: str) -> int:
        if target not in self.targets:
            raise MolbatchError(f"The model has no target {target!r}, only {list(self.targets)}.")
        return list(self.targets).index(target)

    def _unit_of(self, key: Key) -> str | None:
        kind = self.targets.get(key[-1])
        if key == PARTIAL_CHARGES and kind is None:
            return "e"
        default = UNITS.get(key) if kind is None or key == ENERGY else KINDS[kind].default_unit
        return self.units.get(key[-1]) or default


def compile_compute(dynamic: bool, **options: Any) -> Compute | None:
    """Return a compiling stand-in for `compute`, or warn and return None if torch cannot trace."""
    try:
        from molbatch.nn.compile.graphs import Compiled  # It relies on torch's private API.
    except ImportError as error:
        warnings.warn(
            f"The model runs uncompiled, since molbatch cannot trace with torch "
            f"{torch.__version__} ({error}). Upgrade molbatch.",
            MolbatchWarning,
            stacklevel=3,
        )
        return None
    return Compiled(dynamic, **options)


def _tracks_inputs(model: Potential, batch: Batch) -> bool:
    keys = POSITIONS, CELL, *model._further_keys(batch.fields)
    return any(getattr(batch.fields.get(key), "requires_grad", False) for key in keys)


def _copy_out_of_inference(model: Potential, batch: Batch) -> Batch:
    """Copy the tensors that were made in inference mode, since autograd cannot save those."""
    tensors = (*batch.fields.values(), *batch.offsets.values(), *batch.presence.values())
    if not any(isinstance(tensor, Tensor) and tensor.is_inference() for tensor in tensors):
        return batch
    return batch.only([*input_keys(model, batch.fields), "pairs"]).clone()
