"""How a structure's charge and multiplicity reach a calculator, for which ASE has no one rule."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from numbers import Real

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, InputError

from molbatch.keys import DEFAULT_STATE

_ALIASES = {
    "charge": ("charge", "total_charge", "net_charge", "tot_charge"),
    "multiplicity": ("multiplicity", "spin_multiplicity", "mult"),
}
_ARRAYS = {"charge": "initial_charges", "multiplicity": "initial_magmoms"}
_FROM_ATOMS = ""
# For classes that do not list it among their defaults, the parameter that takes each of the two.
_ROUTES = {
    "ase.ORCA": {"charge": "charge", "multiplicity": "mult"},
    "ase.Gaussian": {"charge": "charge", "multiplicity": "mult"},
    "ase.Psi4": {"charge": "charge", "multiplicity": "multiplicity"},
    "ase.QChem": {"charge": "charge", "multiplicity": "multiplicity"},
    "ase.NWChem": {"charge": "charge"},
    "ase.MOPAC": {"charge": "charge", "multiplicity": _FROM_ATOMS},
    "molbatch.Calculator": {"charge": _FROM_ATOMS, "multiplicity": _FROM_ATOMS},
    "molbatch.MMFF": {"charge": _FROM_ATOMS, "multiplicity": _FROM_ATOMS},
}
_TOLERANCE = 1e-3


@contextmanager
def pass_state(calculators: Sequence[BaseCalculator], atoms: Atoms) -> Iterator[list[str]]:
    """Give calculators the state in `atoms.info` for a while, and yield the warnings to give.

    It changes `atoms`. A state that is impossible, or that clashes with a calculator's own
    setting, is an `InputError`.

    Args:
        calculators: A calculator, and those inside it.
    """
    _require_possible(atoms)
    notices: list[str] = []
    changes: list[dict[str, float]] = [{} for _ in calculators]
    for (name,), default in DEFAULT_STATE.items():
        stated, routes = atoms.info.get(name), [_find_route(c, name) for c in calculators]
        value = default if stated is None else stated
        for calculator, route, change in zip(calculators, routes, changes, strict=True):
            title, own = type(calculator).__name__, _find_own_setting(calculator, name)
            if own is not None and abs(own - value) > _TOLERANCE:
                if stated is not None:
                    raise InputError(
                        f"its {name} is {stated:g}, but the calculator is set to {own:g}. Leave "
                        "that setting out, and it gets each structure's own"
                    )
                notices.append(
                    f"{title} is set to {name} {own:g}, and so computes the structures that have "
                    f"no field {name!r}. A model would take them for {name} {default}. Set that "
                    "field."
                )
            # Without a multiplicity, a calculator goes by the magnetic moments or the electrons.
            elif route and own is None and (stated is not None or name == "charge"):
                change[route] = value
        if value != default and all(route is None for route in routes):
            notices.append(
                f"{type(calculators[0]).__name__} has no parameter for the {name}, and may ignore "
                f"it. It gets each structure's in atoms.info[{name!r}] and through the "
                f"{_ARRAYS[name]}. Check that it reads one of those."
            )
        # Psi4 discards its multiplicity if there are magnetic moments too.
        if stated is not None and not (name == "multiplicity" and all(routes)):
            _spread(atoms, _ARRAYS[name], stated - default)
    if "multiplicity" in atoms.info:
        atoms.info["spin"] = atoms.info["multiplicity"]  # The name in fairchem and MACE.
    with _set_parameters(calculators, changes):
        yield notices


def _require_possible(atoms: Atoms) -> None:
    charge, multiplicity = atoms.info.get("charge", 0), atoms.info.get("multiplicity")
    if not np.isfinite(charge):
        raise InputError(f"its charge is {charge}")
    if multiplicity is None:
        return
    electrons = atoms.numbers.sum() - charge
    is_whole = electrons % 1 == 0 and not atoms.pbc.any()
    if not 1 <= multiplicity <= electrons + 1 or (is_whole and (electrons + multiplicity) % 2 != 1):
        raise InputError(
            f"multiplicity {multiplicity:g} is impossible with {electrons:g} electrons. Correct "
            "it, or the charge"
        )


def _find_route(calculator: BaseCalculator, name: str) -> str | None:
    """Return the parameter that takes "charge" or "multiplicity", or None if none is known."""
    for base in type(calculator).__mro__:
        routes = _ROUTES.get(f"{base.__module__.partition('.')[0]}.{base.__name__}", {})
        if name in routes:
            return routes[name]
    known = {*_parameters_of(calculator), *(getattr(calculator, "default_parameters", None) or ())}
    return next((alias for alias in _ALIASES[name] if alias in known), None)


def _find_own_setting(calculator: BaseCalculator, name: str) -> float | None:
    """Return the "charge" or "multiplicity" that the user has set in a calculator, if any."""
    defaults = getattr(calculator, "default_parameters", None) or {}
    for alias in _ALIASES[name]:
        for value in _find_values(_parameters_of(calculator), alias):
            if isinstance(value, Real) and value != defaults.get(alias):
                return float(value)
        value = vars(calculator).get(alias)
        if isinstance(value, Real) and value != DEFAULT_STATE[name,]:
            return float(value)
    return None


def _find_values(parameters: Mapping[str, object], name: str) -> Iterator[object]:
    """Yield a parameter from any depth, as in NWChem's `dft={"mult": 3}`."""
    for key, value in parameters.items():
        if isinstance(value, Mapping):
            yield from _find_values(value, name)
        elif str(key).lower() == name:
            yield value


def _spread(atoms: Atoms, array: str, total: float) -> None:
    """Make a per-atom array add up to `total`. One that does already is kept."""
    held = atoms.arrays.get(array, np.zeros(len(atoms)))
    if abs(np.linalg.norm(held.sum(0)) - abs(total)) > 1e-9 or (
        held.ndim == 1 and held.sum() * total < 0
    ):
        # Calculators cut the sum to a whole number, and these shares add up without rounding.
        shares = np.full(len(atoms), np.round(total / len(atoms) * 2**20) / 2**20)
        shares[0] += total - shares.sum()
        atoms.arrays[array] = shares


def _parameters_of(calculator: BaseCalculator) -> dict[str, object]:
    parameters = getattr(calculator, "parameters", None)
    return parameters if isinstance(parameters, dict) else {}


@contextmanager
def _set_parameters(
    calculators: Sequence[BaseCalculator], changes: Sequence[Mapping[str, float]]
) -> Iterator[None]:
    """Change parameters for a while. Any that a calculation changes itself go back too."""
    saved = [dict(_parameters_of(calculator)) for calculator in calculators]
    try:
        for calculator, change in zip(calculators, changes, strict=True):
            _update(calculator, change)
        yield
    finally:
        for calculator, change, before in zip(calculators, changes, saved, strict=True):
            with suppress(Exception):  # Some refuse the None that they started with.
                _update(calculator, {key: before[key] for key in change if key in before})
            _parameters_of(calculator).clear()
            _parameters_of(calculator).update(before)


def _update(calculator: BaseCalculator, change: Mapping[str, object]) -> None:
    if not change:
        return
    # ASE's newer file-based calculators refuse `set`, and read their parameters at each run.
    if hasattr(calculator, "set") and not hasattr(calculator, "template"):
        calculator.set(**change)
    else:
        calculator.parameters.update(change)
