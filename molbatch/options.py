"""The options that functions and commands share. Nothing here imports torch, so help is quick."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, TypedDict

from molbatch.errors import MolbatchError


def option(default: object, text: str, **rules: object) -> Any:
    """Declare a field of an options dataclass, from which `cli.flags` makes a flag."""
    return field(default=default, metadata={"help": text, **rules})


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source. A label's key may be "none", which takes no such label."""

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

    def __post_init__(self) -> None:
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
        for one, other in (("forces_key", "gradient_key"), ("stress_key", "virial_key")):
            if getattr(self, one) and getattr(self, other):
                raise MolbatchError(f"{one} and {other} name the same label. Give only one.")

    @classmethod
    def of(cls, **options: Any) -> ReadOptions:
        """Options from a user's keywords. None stands for the default."""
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
    """The fields of `ReadOptions` as a type checker sees them in `**options`."""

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


def spelled(name: str, value: str = "...") -> str:
    """An option as it is typed in Python and on the command line."""
    return f'{name}="{value}" (--{name.replace("_", "-")})'
