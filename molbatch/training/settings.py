"""Every training setting, declared once for Python, the flags and TOML files."""

from __future__ import annotations

import dataclasses
import json
import math
import numbers
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from molbatch.errors import MolbatchError
from molbatch.options import ReadOptions


def _setting(default: Any, text: str, **rules: Any) -> Any:
    """Numbers must be above zero unless `zero` is set, and under `below`; text among `choices`.

    A `free` setting may change when a run is resumed.
    """
    return dataclasses.field(default=default, metadata={"help": text, **rules})


def _table(text: str) -> Any:
    """A mapping in Python and TOML, and a repeated flag `name=number` on the command line."""
    return _setting(None, text, flag_type=list[str])


@dataclass(frozen=True)
class TrainSettings:
    """How to train. None means that the value is off, or chosen from the data's size."""

    model: str | None = _setting(
        None, "moments (the default), painn, schnet, or a model file to fine-tune."
    )
    cutoff: float | None = _setting(None, "The neighbour cutoff in Å; by default 5.")
    features: int | None = _setting(None, "Channels; for moments 32, or 48 from 15 minutes up.")
    layers: int | None = _setting(None, "Layers; for moments 2, or 3 from 15 minutes up.")
    radial: int | None = _setting(None, "Radial basis functions; for moments 8.")
    zbl: bool = _setting(False, "Add ZBL repulsion at short range.")
    targets: tuple[str, ...] = _setting(
        (),
        "A further field to learn: NAME or NAME:sum, NAME:mean, atoms.NAME, or dipole. Repeatable.",
        flag_type=list[str],
    )
    references: str | None = _setting(
        None,
        "Where reference energies come from: fit, isolated (frames tagged as isolated atoms), or "
        "keep (the model's own). By default isolated if such frames cover all elements, else fit.",
        choices=("fit", "isolated", "keep"),
    )
    reference_energies: Mapping[str, float] | None = _table(
        "A given reference energy in eV, as H=-13.6. Repeat it for every element."
    )

    minutes: float | None = _setting(None, "Limit the whole run's wall time.", free=True)
    epochs: int | None = _setting(None, "Limit the epochs; 100 if no limit is given.", free=True)
    steps: int | None = _setting(None, "Limit the optimiser's steps.", free=True)
    patience: int | None = _setting(
        None, "Stop after this many validations in a row without a new best.", free=True
    )

    validation_size: float | None = _setting(
        None,
        "Frames to validate on: a number, or a share below 1. By default 10% up to 50 frames, "
        "then 5% up to 1,000.",
        zero=True,
    )
    test_size: float = _setting(
        0, "Frames held out until the end and then evaluated: a number, or a share.", zero=True
    )
    split_by: str | None = _setting(
        None, "Keep frames together in the split: by a field, by formula or by scaffold."
    )
    validate_every: int | None = _setting(
        None, "Steps between validations; by default there are 20, evenly spaced.", free=True
    )
    group_by: str | None = _setting(None, "Split the errors by this field, such as config_type.")

    loss: str = _setting(
        "norm", "norm (the length of each error) or squared.", choices=("norm", "squared")
    )
    energy_weight: float = _setting(1.0, "Weight of the energy an atom; 0 ignores it.", zero=True)
    forces_weight: float = _setting(1.0, "Weight of the forces; 0 computes none.", zero=True)
    stress_weight: float = _setting(5.0, "Weight of the stress; 0 computes none.", zero=True)
    target_weights: Mapping[str, float] | None = _table("Weight of a further target, as gap=0.5.")
    group_weights: Mapping[str, float] | None = _table(
        "Weight of the frames with this value of group-by, as Vacancy=2."
    )
    frame_weight_key: str | None = _setting(None, "The field that holds each frame's weight.")
    atom_weight_key: str | None = _setting(None, "The per-atom field that holds atoms' weights.")

    optimizer: str = _setting("soap", "soap or adam.", choices=("soap", "adam"))
    learning_rate: float | None = _setting(
        None, "The peak rate, which falls to zero; by default 2.5e-3 to 5e-3, or 1e-3 to fine-tune."
    )
    weight_decay: float = _setting(0.0, "Decoupled weight decay on matrices.", zero=True)
    clip: float = _setting(10.0, "The gradient's largest norm; 0 turns clipping off.", zero=True)
    averaging: float = _setting(
        0.0, "Decay of a moving average of the weights, such as 0.99; 0 is off.", zero=True, below=1
    )
    batch_size: int | None = _setting(None, "Frames a batch and process; by default from the data.")
    max_atoms: int | None = _setting(None, "Fill each batch up to this many atoms instead.")

    seed: int = _setting(0, "Seeds the split, the first weights and the order.", zero=True)
    dtype: str | None = _setting(
        None, "float32 or float64; by default the model's own.", choices=("float32", "float64")
    )
    device: str | None = _setting(None, "cpu or cuda; by default a GPU if there is one.", free=True)
    compile: bool = _setting(
        False, "Compile the training step, for a GPU; it takes minutes at first.", free=True
    )
    checkpoint_minutes: float = _setting(5.0, "The longest time between checkpoints.", free=True)
    tensorboard: bool = _setting(False, "Write TensorBoard events too.", free=True)
    progress: bool = _setting(True, "Show the progress bar and the errors.", free=True)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> TrainSettings:
        """Checked settings from Python values, parsed flags or a TOML table."""
        hints, fields = get_type_hints(cls), {f.name: f for f in dataclasses.fields(cls)}
        _refuse_unknown(values, fields)
        settings = cls(
            **{
                name: _checked(name, value, hints[name], fields[name].metadata)
                for name, value in values.items()
                if value is not None
            }
        )
        for first, second in _ALTERNATIVES:
            if getattr(settings, first) is not None and getattr(settings, second) is not None:
                raise MolbatchError(f"Give either {first} or {second}, not both.")
        if settings.group_weights and settings.group_by is None:
            raise MolbatchError("group_weights needs group_by, the field whose values it names.")
        return settings


_ALTERNATIVES = (("batch_size", "max_atoms"), ("references", "reference_energies"))
FREE_ON_RESUME = {f.name for f in dataclasses.fields(TrainSettings) if f.metadata.get("free")}


def overlay(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with the values that `given` sets. One of two alternatives displaces the other."""
    given = {name: value for name, value in given.items() if value is not None}
    displaced = {name for pair in _ALTERNATIVES if given.keys() & set(pair) for name in pair}
    return {**{name: value for name, value in base.items() if name not in displaced}, **given}


def separate(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The training settings and the reading options among `values`."""
    own = {field.name for field in dataclasses.fields(TrainSettings)}
    _refuse_unknown(values, [*own, *(field.name for field in dataclasses.fields(ReadOptions))])
    return (
        {name: value for name, value in values.items() if name in own},
        {name: value for name, value in values.items() if name not in own},
    )


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings and reading options in a TOML file. Dashes in names count as underscores."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        values = {name.replace("-", "_"): value for name, value in table.items()}
        TrainSettings.of(separate(values)[0])
    except OSError as error:
        raise MolbatchError(f"Cannot read the settings in {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise MolbatchError(f"{path} is not valid TOML: {error}.") from None
    except MolbatchError as error:
        raise MolbatchError(f"In {path}: {error}") from None
    return values


def as_toml(values: Mapping[str, Any]) -> str:
    """Text that `read_config` turns back into these values."""
    return "".join(f"{name} = {_toml(v)}\n" for name, v in values.items() if v is not None)


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    text = json.dumps(value, ensure_ascii=False, default=str)
    # A file's name may hold bytes that are not UTF-8.
    return text.encode(errors="replace").decode()


def _refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    known = sorted(known)
    for name in names:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(known)}."
            raise MolbatchError(f"There is no setting {name!r}. {hint}")


def _checked(name: str, value: Any, hint: Any, rules: Mapping[str, Any]) -> Any:
    if isinstance(hint, UnionType):
        (hint,) = (kind for kind in get_args(hint) if kind is not NoneType)
    kind = get_origin(hint) or hint
    if kind is Mapping:
        return _numbers_by_name(name, value)
    if kind is tuple:
        if isinstance(value, Mapping):  # Targets, in the form that a model takes them.
            value = [f"{target}:{how}" for target, how in value.items()]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked(name, item, str, rules) for item in items)
    if kind in (int, float):
        return _number(name, value, kind, rules)
    if kind is str and type(value).__module__ == "torch":  # A dtype or a device.
        value = str(value).removeprefix("torch.")
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, kind):
        wanted = "true or false" if kind is bool else "text"
        raise MolbatchError(f"The setting {name} must be {wanted}, not {value!r}.")
    if value not in rules.get("choices", [value]):
        raise MolbatchError(
            f"The setting {name} must be one of {', '.join(rules['choices'])}, not {value!r}."
        )
    return value


def _number(name: str, value: Any, kind: type, rules: Mapping[str, Any]) -> Any:
    zero, below = rules.get("zero", False), rules.get("below", 2**63)
    number: Any = value if isinstance(value, numbers.Real) else math.nan
    in_range = (number > 0 or (zero and number == 0)) and number < below
    if isinstance(value, bool) or not in_range or (kind is int and number != int(number)):
        wanted = "a whole number" if kind is int else "a number"
        wanted += " of at least 0" if zero else " above 0"
        wanted += f" and below {below}" if "below" in rules else ""
        raise MolbatchError(f"The setting {name} must be {wanted}, not {value!r}.")
    return kind(number)


def _numbers_by_name(name: str, value: Any) -> dict[str, float]:
    """A mapping, or the flags' form: a list of "name=number"."""
    try:
        if isinstance(value, Mapping):
            pairs: list[Any] = list(value.items())
        else:
            items = [value] if isinstance(value, str) else value
            pairs = [item.rsplit("=", 1) for item in items]
        table = {str(key): float(number) for key, number in pairs}
    except (TypeError, ValueError, AttributeError):
        raise MolbatchError(
            f"The setting {name} must give a number for each name, as in name=1.5, not {value!r}."
        ) from None
    if len(table) < len(pairs):
        raise MolbatchError(f"The setting {name} gives one name twice, in {value!r}. Keep one.")
    for key, number in table.items():
        if not math.isfinite(number) or (number < 0 and name.endswith("_weights")):
            raise MolbatchError(f"The setting {name} cannot give {key!r} the value {number}.")
    return table
