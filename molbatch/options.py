"""The options that functions and commands share. Nothing here imports torch, so help is quick."""

# `option` returns a dataclass field, and not a shared default.
# ruff: noqa: RUF009

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypedDict

from molbatch.errors import MolbatchError

MAX_CONFORMERS = 10_000


def option(default: object, text: str, **rules: object) -> Any:
    """Declare a field of an options dataclass, from which `cli.flags` makes a flag.

    Args:
        default: The value where the user gives none.
        text: The flag's help.
        **rules: Whatever the dataclass's own checks need, and these for the flag: `flag_type` is
            the type to parse, if not the field's; `metavar` names its value in the help; and
            `switch=True` gives a bool no "--no-" form.
    """
    return field(default=default, metadata={"help": text, **rules})


@dataclass(frozen=True)
class ReadOptions:
    """These say how to read a source. A label's key may be "none", which takes no such label."""

    energy_key: str | None = option(None, "The key of the energy, if it has no usual name.")
    forces_key: str | None = option(None, "The key of the forces.")
    gradient_key: str | None = option(None, "The key of the gradients, which are minus the forces.")
    stress_key: str | None = option(None, "The key of the stress.")
    virial_key: str | None = option(None, "The key of the virial, which is -stress × volume.")
    energy_unit: str | None = option(None, "The file's unit: eV, hartree, kcal/mol, kJ/mol, ...")
    length_unit: str | None = option(None, "The file's unit: angstrom, bohr, nm or pm.")
    stress_unit: str | None = option(None, "The file's unit: eV/angstrom^3, GPa, kbar, ...")
    format: str | None = option(None, "The format, where the file's name does not give it.")
    on_error: str = option("raise", "At a bad record: raise, or skip it and list it.")
    repair: bool = option(False, "Add missing hydrogens, and embed 2D structures in 3D.")
    smiles_key: str | None = option(None, "The column of a table that holds the SMILES.")
    conformers: int = option(1, "Conformers to embed for each SMILES; 0 gives no positions.")
    embed_seed: int = option(0, "The seed for embedding SMILES and 2D structures.")
    matrices: Sequence[str] = option(
        (),
        "Keep this atom-by-atom matrix, such as a Hessian. Repeat it for more.",
        flag_type=list[str],
        metavar="NAME",
    )
    elements: Sequence[str] = option(
        (),
        "The element of each numbered atom type, in order, as in Si,O.",
        flag_type=list[str],
        metavar="SYMBOLS",
    )
    positions_key: str | None = option(None, "The key of the positions, in a file of arrays.")
    numbers_key: str | None = option(None, "The key of the atomic numbers or symbols.")
    cell_key: str | None = option(None, "The key of the cell.")
    charge_key: str | None = option(None, "The key of the total charge.")
    stress_sign: int = option(1, "-1 if the file's stress is positive under compression.")
    encoding: str | None = option(None, "The encoding of text that is not UTF-8, such as cp1251.")
    bonds: bool = option(True, "Read bonds. Without them, RDKit need not accept a record.")

    def __post_init__(self) -> None:
        names = [self.matrices] if isinstance(self.matrices, str) else self.matrices
        if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
            raise MolbatchError(f"The option matrices takes a list of names, not {names!r}.")
        object.__setattr__(self, "matrices", tuple(dict.fromkeys(names)))
        given = [self.elements] if isinstance(self.elements, str) else self.elements
        if not isinstance(given, Sequence):
            raise MolbatchError(
                f'The option elements takes a list like ["Si", "O"], not {given!r}.'
            )
        symbols = " ".join(map(str, given)).replace(",", " ").split()
        object.__setattr__(self, "elements", tuple(symbols))
        for entry in fields(self):
            value = getattr(self, entry.name)
            kind = str if entry.default is None else type(entry.default)
            if not isinstance(value, kind) and not (value is None and entry.default is None):
                raise MolbatchError(
                    f"The option {entry.name} takes a {kind.__name__}, not {value!r}."
                )
        if self.on_error not in ("raise", "skip"):
            raise MolbatchError(f'on_error is "raise" or "skip", not {self.on_error!r}.')
        if self.conformers < 0:
            raise MolbatchError(f"conformers must be 0 or more, not {self.conformers}.")
        if self.conformers > MAX_CONFORMERS:
            raise MolbatchError(
                f"conformers={self.conformers} is over the limit of {MAX_CONFORMERS:,} for each "
                "SMILES. For more, read again with another embed_seed."
            )
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError) as error:
            raise MolbatchError(
                f"There is no encoding {self.encoding!r}. Give one of Python's, such as cp1251, "
                "shift_jis or utf-16-le."
            ) from error
        for one, other in (("forces_key", "gradient_key"), ("stress_key", "virial_key")):
            if getattr(self, one) and getattr(self, other):
                raise MolbatchError(f"{one} and {other} name the same label. Give only one.")

    def to_dict(self) -> dict[str, object]:
        """Return the options by name, for the digest by which a conversion resumes.

        Those from `matrices` on are listed only when given, as older conversions lack them.
        """
        names = [entry.name for entry in fields(self)]
        later, defaults = names[names.index("matrices") :], vars(ReadOptions())
        return {k: v for k, v in vars(self).items() if k not in later or v != defaults[k]}

    @classmethod
    def of(cls, **options: Any) -> ReadOptions:
        """Return the options for a user's keywords. None stands for the default."""
        known = [entry.name for entry in fields(cls)]
        for name in options:
            if name not in known:
                close = ["embed_seed"] if name == "seed" else get_close_matches(name, known, n=1)
                hint = f" Did you mean {close[0]}?" if close else ""
                raise MolbatchError(
                    f"There is no reading option {name!r}.{hint} The options are: "
                    f"{', '.join(known)}."
                )
        return cls(**{name: value for name, value in options.items() if value is not None})


class ReadKeywords(TypedDict, total=False):
    """These are the fields of `ReadOptions`, as a type checker sees them in `**options`."""

    energy_key: str | None
    forces_key: str | None
    gradient_key: str | None
    stress_key: str | None
    virial_key: str | None
    energy_unit: str | None
    length_unit: str | None
    stress_unit: str | None
    format: str | None
    on_error: str | None
    repair: bool | None
    smiles_key: str | None
    conformers: int | None
    embed_seed: int | None
    matrices: Sequence[str] | None
    elements: Sequence[str] | None
    positions_key: str | None
    numbers_key: str | None
    cell_key: str | None
    charge_key: str | None
    stress_sign: int | None
    encoding: str | None
    bonds: bool | None


@dataclass(frozen=True)
class ConvertOptions:
    """These are the options of `mb.convert` and `molbatch convert`."""

    to: str | None = option(None, "The format to write, if the name does not give it.")
    overwrite: bool = option(False, "Replace the destination if it exists.", switch=True)
    append: bool = option(False, "Add to an existing store.", switch=True)
    workers: int = option(1, "Processes that share the work.")
    scheduler: str | None = option(None, "Convert on this Dask cluster.", metavar="ADDRESS")


@dataclass(frozen=True)
class InspectOptions:
    """These are the options of `mb.inspect` and `molbatch inspect`."""

    against: str | None = option(None, "A second set, to look for structures that both have.")


@dataclass(frozen=True)
class DemoOptions:
    """These are the options of `molbatch demo`."""

    out: Path | None = option(None, "The folder to write; by default a new molbatch-demo.")
    minutes: float = option(1.5, "How long the whole demo takes.")
    overwrite: bool = option(False, "Replace the run in --out.", switch=True)


@dataclass(frozen=True)
class EvaluateOptions:
    """These are the options of `mb.evaluate` and `molbatch evaluate`."""

    group_by: str | None = option(None, "Split the errors by this field, such as config_type.")
    split: Path | None = option(None, "A run's folder or a saved split: evaluate one part of it.")
    part: str | None = option(None, "The part of --split; by default test.")
    plot: Path | None = option(None, "Save a parity plot here, or the ROC curves of classes.")
    device: str | None = option(None, "cpu or cuda; by default a GPU if there is one.")
    fidelity: str | None = option(
        None, "The source of labels to answer as; by default a frame's own."
    )
    max_atoms: int | None = option(None, "About how many atoms go through the model at once.")


_MAX_ATOMS_HELP = "The most atoms to compute at once."


@dataclass(frozen=True)
class PredictOptions:
    """These are the options of `mb.predict` and `molbatch predict`."""

    prefix: str = option("predicted_", "Starts the name of each new field.")
    forces: bool | None = option(
        None, "Compute forces and stress, if the model has an energy. [default: True]"
    )
    max_atoms: int | None = option(None, _MAX_ATOMS_HELP)


@dataclass(frozen=True)
class RelaxOptions:
    """These are the options of `mb.relax` and `molbatch relax`."""

    fmax: float = option(0.05, "Stop when no force is this large, in eV/Å.")
    optimizer: str = option("lbfgs", "lbfgs or fire.")
    max_steps: int = option(500, "The most steps for each structure.")
    max_move: float = option(0.2, "An atom's longest step, in Å.")
    cell: bool = option(False, "Relax periodic cells too.", switch=True)
    pressure: float = option(0.0, "On cells that relax, in eV/Å³.")
    rank_by: str | None = option(
        None, "Rank and sort the conformers that share this field, such as smiles."
    )
    max_atoms: int | None = option(None, _MAX_ATOMS_HELP)
    compile: bool = option(False, "Compile the model, for a GPU.", switch=True)


@dataclass(frozen=True)
class DynamicsOptions:
    """These are the options of `mb.dynamics` and `molbatch md`.

    A run that goes on keeps its own value of each `inherited` option. Their defaults are for new
    runs only, so `mb.dynamics` has None in their place.
    """

    steps: int = option(1000, "How many steps to take from SOURCE.")
    ensemble: str = option("langevin", "langevin (or nvt), nve or npt.", inherited=True)
    temperature: float | str = option(
        300, "In K, or a field with one for each structure.", flag_type=str, inherited=True
    )
    pressure: float | str = option(
        0, "For npt, in eV/Å³, or a field with one for each.", flag_type=str, inherited=True
    )
    free_cell: bool = option(False, "For npt: let a solid's cell change shape.", inherited=True)
    barostat_time: float = option(500.0, "For npt, in fs. It sets the inertia.", inherited=True)
    timestep: float = option(0.5, "In fs.", inherited=True)
    friction: float = option(0.01, "In 1/fs.", inherited=True)
    seed: int = option(0, "For momenta and the bath.", inherited=True)
    every: int = option(10, "The steps between frames.")
    max_uncertainty: float | None = option(
        None, "Stop a run at a frame whose uncertainty is above this, in eV/Å.", inherited=True
    )
    resume: bool = option(
        False, "Go on from the end of DESTINATION, to --steps in all.", switch=True
    )
    overwrite: bool = option(False, "Replace DESTINATION.", switch=True)
    max_atoms: int | None = option(None, _MAX_ATOMS_HELP)
    compile: bool = option(False, "Compile a whole step, for a GPU.", switch=True)


def spell_option(name: str, value: str = "...") -> str:
    """Return an option as it is typed in Python and on the command line."""
    return f'{name}="{value}" (--{name.replace("_", "-")})'
