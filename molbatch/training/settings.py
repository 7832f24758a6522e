"""Every training setting, declared once for Python, the flags and TOML files."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, get_args, get_origin, get_type_hints

from molbatch.checks import check_choice, check_positive, check_sizes, check_whole, suggest
from molbatch.errors import MolbatchError
from molbatch.options import ReadKeywords, ReadOptions, option
from molbatch.paths import PathLike

if TYPE_CHECKING:
    import torch

    from molbatch.nn.elements import References
    from molbatch.nn.targets import Kinds
    from molbatch.training.loss import LossFunction


# The setting `loss` has this value in a run whose loss is a function of the user's.
OWN_LOSS = "own"


def _table(text: str) -> Any:
    """Declare a mapping in Python and TOML, which is a repeated `name=number` as a flag."""
    return option(None, text, flag_type=list[str])


@dataclass(frozen=True)
class TrainSettings:
    """How to train. None means that the value is off, or chosen from the data's size.

    Numbers must be above zero unless their rule `zero` is set, and under `below`. Text must be
    among any `choices`. A `free` setting may change when a run is resumed.
    """

    model: str | None = option(
        None,
        "moments, painn, schnet, mpnn, or a model file to fine-tune. By default moments, or mpnn "
        "for data without positions.",
    )
    cutoff: float | None = option(
        None, "The neighbour cutoff in Å; by default 5, or up to 10 for clusters of ions."
    )
    features: int | None = option(None, "Channels; for moments 32, or more in a long run.")
    layers: int | None = option(None, "Layers; for moments 2, or more in a long run.")
    radial: int | None = option(
        None, "Radial basis functions; for moments 1.6 an Å, or at least 8."
    )
    revision: int | None = option(None, "Of moments: 2, or 1 for its first design.")
    zbl: bool = option(False, "Add ZBL repulsion at short range.")
    wall: bool | None = option(
        None,
        "Let a repulsive wall take over below the distances in the training data. By default on "
        "for a new built-in model without ZBL.",
    )
    electrostatics: bool | None = option(
        None,
        "Add the Coulomb energy of learnt charges, which reaches past the cutoff. By default on "
        "for a new built-in model if any training frame is charged.",
    )
    targets: tuple[str, ...] = option(
        (),
        "A further field to learn: NAME:KIND, with sum, mean, class, dipole, vector or tensor; or "
        "atoms.NAME, which may have class, vector or tensor. Repeatable.",
        flag_type=list[str],
    )
    references: str | None = option(
        None,
        "Where reference energies come from: fit, isolated (frames tagged as isolated atoms), or "
        "keep (the model's own). By default isolated if such frames cover all elements, else fit.",
        choices=("fit", "isolated", "keep"),
    )
    reference_energies: Mapping[str, float] | None = _table(
        "A given reference energy in eV, as H=-13.6. Repeat it for every element."
    )
    fidelity_key: str | None = option(
        None, "The field that names each frame's source of labels. Each gets references and a head."
    )
    replay_size: float | None = option(
        None, "Frames of --replay to mix in: a number, or a share. By default as many as are new."
    )

    minutes: float | None = option(None, "Limit the whole run's wall time.", free=True)
    epochs: int | None = option(
        None, "Limit the epochs; with no limit 100, or for mpnn 30, or 14 on classes.", free=True
    )
    steps: int | None = option(None, "Limit the optimiser's steps.", free=True)
    patience: int | None = option(
        None, "Stop after this many validations in a row without a new best.", free=True
    )

    validation_size: float | None = option(
        None,
        "Frames to validate on: a number, or a share below 1. By default 10% up to 50 frames, "
        "then 5% up to 1,000.",
        zero=True,
    )
    test_size: float = option(
        0, "Frames held out until the end and then evaluated: a number, or a share.", zero=True
    )
    split_by: str | None = option(
        None, "Keep frames together in the split: by a field, by formula or by scaffold."
    )
    validate_every: int | None = option(
        None, "Steps between validations; by default there are 20, evenly spaced.", free=True
    )
    group_by: str | None = option(None, "Split the errors by this field, such as config_type.")

    outliers: str = option(
        "drop",
        "What to do with frames whose labels lie far from all others: drop or keep.",
        choices=("drop", "keep"),
    )
    loss: str = option(
        "norm", "norm (the length of each error) or squared.", choices=("norm", "squared", OWN_LOSS)
    )
    energy_weight: float | None = option(
        None,
        "Weight of the energy an atom; 0 ignores it. By default 1, or up to 30 where energies "
        "vary more than the forces explain.",
        zero=True,
    )
    forces_weight: float = option(1.0, "Weight of the forces; 0 computes none.", zero=True)
    stress_weight: float = option(5.0, "Weight of the stress; 0 computes none.", zero=True)
    target_weights: Mapping[str, float] | None = _table("Weight of a further target, as gap=0.5.")
    group_weights: Mapping[str, float] | None = _table(
        "Weight of the frames with this value of group-by, as Vacancy=2."
    )
    frame_weight_key: str | None = option(None, "The field that holds each frame's weight.")
    atom_weight_key: str | None = option(None, "The per-atom field that holds atoms' weights.")

    optimizer: str = option("soap", "soap or adam.", choices=("soap", "adam"))
    learning_rate: float | None = option(
        None, "The peak rate, which falls to zero; by default 2.5e-3 to 5e-3, or 1e-3 to fine-tune."
    )
    slow_momentum: float | None = option(
        None,
        "Weight of the long mean of past updates in each step; by default 25 for a new moments "
        "model with soap, else 0 (off).",
        zero=True,
    )
    weight_decay: float | None = option(
        None,
        "Decoupled weight decay on matrices; by default 10 times the learning rate for a new "
        "moments model with a slow momentum, else 0.",
        zero=True,
    )
    clip: float = option(10.0, "The gradient's largest norm; 0 turns clipping off.", zero=True)
    averaging: float | None = option(
        None,
        "Decay of a moving average of the weights; by default 0 (off), or 0.99 for mpnn.",
        zero=True,
        below=1,
    )
    batch_size: int | None = option(None, "Frames a batch and process; by default from the data.")
    max_atoms: int | None = option(None, "Fill each batch up to this many atoms instead.")

    seed: int = option(0, "Seeds the split, the first weights and the order.", zero=True)
    dtype: str | None = option(
        None, "float32 or float64; by default the model's own.", choices=("float32", "float64")
    )
    device: str | None = option(None, "cpu or cuda; by default a GPU if there is one.", free=True)
    compile: bool = option(
        False, "Compile the training step, for a GPU; it takes minutes at first.", free=True
    )
    checkpoint_minutes: float = option(5.0, "The longest time between checkpoints.", free=True)
    tensorboard: bool = option(False, "Write TensorBoard events too.", free=True)
    progress: bool = option(True, "Show the progress bar and the errors.", free=True)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> TrainSettings:
        """Return checked settings from Python values, parsed flags or a TOML table."""
        hints, fields = get_type_hints(cls), {f.name: f for f in dataclasses.fields(cls)}
        _refuse_unknown(values, fields)
        settings = cls(
            **{
                name: _check_setting(name, value, hints[name], fields[name].metadata)
                for name, value in values.items()
                if value is not None
            }
        )
        check_sizes(vars(settings))
        for first, second in _ALTERNATIVES:
            if getattr(settings, first) is not None and getattr(settings, second) is not None:
                raise MolbatchError(f"Give either {first} or {second}, not both.")
        if settings.group_weights and settings.group_by is None:
            raise MolbatchError("group_weights needs group_by, the field whose values it names.")
        return settings


class RoundKeywords(ReadKeywords, total=False):
    """These are the settings that `mb.learn` passes on to training, as a type checker sees them."""

    cutoff: float | None
    features: int | None
    layers: int | None
    radial: int | None
    revision: int | None
    zbl: bool | None
    wall: bool | None
    electrostatics: bool | None
    targets: str | Sequence[str] | Kinds | None
    references: str | None
    reference_energies: References | Sequence[str] | None
    fidelity_key: str | None
    replay_size: float | None
    epochs: int | None
    steps: int | None
    patience: int | None
    validation_size: float | None
    test_size: float | None
    split_by: str | None
    validate_every: int | None
    group_by: str | None
    outliers: str | None
    loss: str | LossFunction | None
    energy_weight: float | None
    forces_weight: float | None
    stress_weight: float | None
    target_weights: Mapping[str, float] | Sequence[str] | None
    group_weights: Mapping[str, float] | Sequence[str] | None
    frame_weight_key: str | None
    atom_weight_key: str | None
    optimizer: str | None
    learning_rate: float | None
    slow_momentum: float | None
    weight_decay: float | None
    clip: float | None
    averaging: float | None
    batch_size: int | None
    max_atoms: int | None
    dtype: str | torch.dtype | None
    device: str | torch.device | None
    compile: bool | None
    checkpoint_minutes: float | None
    tensorboard: bool | None
    progress: bool | None


class TrainKeywords(RoundKeywords, total=False):
    """These are all the settings of `mb.train`, as a type checker sees them."""

    minutes: float | None
    seed: int | None


_ALTERNATIVES = (("batch_size", "max_atoms"), ("references", "reference_energies"))
_CONFIG_BYTES = 2**24
# tomllib's memory grows as the square of the parts in a dotted key.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){32}""")
# Python's own limit on recursion is no guard, since torch.compile raises it.
_ENDLESS_VALUE = re.compile(r"(?:\[\s*|\{[^{}=]{1,80}=\s*){32}")
FREE_ON_RESUME = {f.name for f in dataclasses.fields(TrainSettings) if f.metadata.get("free")}


def overlay(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with the values that `given` sets. An alternative displaces the other."""
    given = {name: value for name, value in given.items() if value is not None}
    displaced = {name for pair in _ALTERNATIVES if given.keys() & set(pair) for name in pair}
    return {**{name: value for name, value in base.items() if name not in displaced}, **given}


def separate(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the training settings and the reading options among `values`."""
    own = {field.name for field in dataclasses.fields(TrainSettings)}
    _refuse_unknown(values, [*own, *(field.name for field in dataclasses.fields(ReadOptions))])
    return (
        {name: value for name, value in values.items() if name in own},
        {name: value for name, value in values.items() if name not in own},
    )


def read_config(path: PathLike) -> dict[str, Any]:
    """Return the settings and reading options in a TOML file. Dashes count as underscores."""
    try:
        if Path(path).stat().st_size > _CONFIG_BYTES:
            raise MolbatchError("A file of settings can hold at most 16 MiB. Check the name.")
        text = Path(path).read_text(encoding="utf-8-sig")
        if _ENDLESS_KEY.search(text) or _ENDLESS_VALUE.search(text):
            raise RecursionError
        table = tomllib.loads(text)
        values = {name.replace("-", "_"): value for name, value in table.items()}
        TrainSettings.of(separate(values)[0])
    except OSError as error:
        raise MolbatchError(f"Cannot read the settings in {path}: {error.strerror}.") from None
    except RecursionError:
        raise MolbatchError(
            f"{path} is nested too deeply. A setting is one value, or one list or table of values."
        ) from None
    except (ValueError, OverflowError) as error:
        raise MolbatchError(f"{path} is not valid TOML: {error}.") from None
    except MolbatchError as error:
        raise MolbatchError(f"In {path}: {error}") from None
    return values


def as_toml(values: Mapping[str, Any]) -> str:
    """Return text that `read_config` turns back into these values."""
    return "".join(f"{name} = {_toml_value(v)}\n" for name, v in values.items() if v is not None)


def _toml_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return (
            "{ "
            + ", ".join(f"{_toml_value(k)} = {_toml_value(v)}" for k, v in value.items())
            + " }"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    text = json.dumps(value, ensure_ascii=False, default=str)
    # A file's name may hold bytes that are not UTF-8.
    return text.encode(errors="replace").decode()


def _refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    known = sorted(known)
    for name in names:
        if name not in known:
            hint = suggest(name, known) or f" There are: {', '.join(known)}."
            raise MolbatchError(f"There is no setting {name!r}.{hint}")


def _check_setting(name: str, value: Any, hint: Any, rules: Mapping[str, Any]) -> Any:
    if isinstance(hint, UnionType):
        (hint,) = (kind for kind in get_args(hint) if kind is not NoneType)
    kind = get_origin(hint) or hint
    if kind is Mapping:
        return _check_table(name, value)
    if kind is tuple:
        if isinstance(value, Mapping):  # Targets, in the form that a model takes them.
            names = (".".join(key) if isinstance(key, tuple) else key for key in value)
            value = [f"{target}:{how}" for target, how in zip(names, value.values(), strict=True)]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_check_setting(name, item, str, rules) for item in items)
    what, zero = f"The setting {name}", rules.get("zero", False)
    if kind is int:
        return check_whole(what, value, 0 if zero else 1, below=2**63)
    if kind is float:
        return check_positive(what, value, zero, rules.get("below", math.inf))
    if kind is str and type(value).__module__ == "torch":  # A dtype or a device.
        value = str(value).removeprefix("torch.")
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, kind):
        wanted = "true or false" if kind is bool else "text"
        raise MolbatchError(f"The setting {name} must be {wanted}, not {value!r}.")
    return check_choice(what, value, rules["choices"]) if "choices" in rules else value


def _check_table(name: str, value: Any) -> dict[str, float]:
    """Return numbers by name, from a mapping or from the flags' list of "name=number"."""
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
