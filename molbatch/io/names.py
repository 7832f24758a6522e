"""The usual names of labels and of the other standard fields."""

from __future__ import annotations

from molbatch.keys import Key
from molbatch.options import ReadOptions

LABELS = {"energy": ("energy",), "forces": ("forces", "gradient"), "stress": ("stress", "virial")}
"""Each label, and the quantities that it can be read from."""


def _with_prefixes(*stems: str) -> frozenset[str]:
    prefixes = ("", "ref_", "dft_", "total_", "dft_total_", "calculator_")
    return frozenset(prefix + stem for prefix in prefixes for stem in stems)


USUAL = {
    "energy": _with_prefixes("energy") | {"potential_energy", "totenergy"},
    "forces": _with_prefixes("forces", "force") | {"atomic_forces"},
    "gradient": _with_prefixes("gradient", "gradients"),
    "stress": _with_prefixes("stress", "stresses"),
    "virial": _with_prefixes("virial", "virials"),
    "dipole": _with_prefixes("dipole") | {"scf_dipole"},
    "charge": frozenset(["charge", "total_charge", "net_charge"]),
    "multiplicity": frozenset(["multiplicity", "spin_multiplicity", "mult"]),
}
SPIN_NAMES = ("spin", "total_spin")

# A file that can only hold them per frame still means one row an atom by these endings.
PER_ATOM_ENDINGS = ("charges", "force", "forces", "gradient", "gradients", "magmoms", "spins")


def chosen_key(label: str, options: ReadOptions) -> tuple[str, str] | None:
    """The quantity and key that the user named for a label."""
    for quantity in LABELS[label]:
        if (name := getattr(options, f"{quantity}_key")) is not None:
            return quantity, name
    return None


def means_none(name: str) -> bool:
    return name.lower() in ("", "none")


def quantity_of(key: Key, options: ReadOptions) -> str | None:
    """Which label quantity a field stands for, by the user's choice or else its usual name."""
    if key[:-1] not in ((), ("atoms",)):
        return None
    name = key[-1].lower()
    usual = None
    for label, quantities in LABELS.items():
        if len(key) == 2 and label != "forces":
            continue
        choice = chosen_key(label, options)
        if choice is None:
            usual = usual or next((q for q in quantities if name in USUAL[q]), None)
        elif choice[1].lower() == name:
            return choice[0]
    return usual
