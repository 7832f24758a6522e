"""`show` draws molecules as a gallery of captioned pictures."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Literal

import numpy as np
from torch import Tensor

from molbatch.checks import check_positive, check_whole
from molbatch.data.opening import Data, gather_molecules, open_in_place
from molbatch.errors import MolbatchError
from molbatch.keys import CHARGE, FORCES, GEOMETRY_KEYS, NAME, NUMBERS, POSITIONS, UNITS, Key
from molbatch.paths import PathLike, replacing
from molbatch.ragged import Batch, KeyLike, as_key, as_keys, missing_field, show_key
from molbatch.viz import markup
from molbatch.viz.coloring import color_atoms
from molbatch.viz.pictures import interactive_picture, still_picture, structural_formula
from molbatch.viz.scenes import has_geometry, scene_of, title_of

VIEWS = ("3d", "still", "2d")
_FORCES = (FORCES, ("atoms", "predicted_forces"))
_DRAWN_KEYS = (NUMBERS, *GEOMETRY_KEYS, ("bonds",), CHARGE, NAME)
_LONGEST_ARROW = 1.2  # Å


class Gallery:
    """Pictures of molecules, which Jupyter shows and `save` writes as a web page."""

    def __init__(self, html: str, count: int) -> None:
        self._html, self._count = html, count

    def __repr__(self) -> str:
        pictures = markup.plural(self._count, "picture")
        return f"<{pictures}; outside Jupyter, call .save('molecules.html') and open that>"

    def _repr_html_(self) -> str:
        return self._html

    def save(self, path: PathLike) -> None:
        """Write one HTML file."""
        head = '<!doctype html><meta charset="utf-8"><title>Molecules</title>'
        with replacing(path) as temporary:
            page = f'{head}<body style="font-family:sans-serif">{self._html}</body>'
            temporary.write_text(page, encoding="utf-8")


def show(
    x: Data,
    view: Literal["3d", "still", "2d"] = "3d",
    *,
    arrows: KeyLike | bool = True,
    arrow_scale: float | None = None,
    color_by: KeyLike | None = None,
    labels: Iterable[KeyLike] | str = (),
    limit: int = 12,
    size: int = 220,
    script: str | None = None,
) -> Gallery:
    """Draw molecules, each over its position and its name or formula.

    Args:
        x: Any layout, a dataset, or anything else that `mb.Dataset` takes.
        view: "3d" can be turned with the mouse, given py3Dmol; "still" is the same picture without
            a script; "2d" is RDKit's structural formula.
        arrows: A per-atom field of [n, 3] vectors, or False. By default the forces, or else the
            predicted forces, if there are any.
        arrow_scale: Å for each unit of that field. By default the longest arrow is 1.2 Å.
        color_by: A per-atom field to colour the atoms by, on one scale for all pictures. Vectors
            count by their length. By default atoms have the colours of their elements.
        labels: Per-molecule fields to print under each picture.
        limit: The most molecules to draw, from the start.
        size: Each picture's side in pixels.
        script: The address of 3Dmol.js, in place of the public one that py3Dmol uses.
    """
    if view not in VIEWS:
        raise MolbatchError(f"There is no view {view!r}. Use one of {VIEWS}.")
    limit, size = check_whole("limit", limit), check_whole("size", size)
    colored = [] if color_by is None else [_atom_key("color_by", color_by)]
    if colored and view == "2d":
        raise MolbatchError('A structural formula cannot show color_by. Use view="3d" or "still".')
    molecules = open_in_place(x)
    count = min(limit, len(molecules))
    needed = [*_DRAWN_KEYS, *as_keys(labels), *_arrow_candidates(arrows), *colored]
    try:
        batch = gather_molecules(molecules, range(count))
    except MolbatchError:  # Some other field of a lazy stack has no packed form.
        batch = gather_molecules(molecules, range(count), needed)
    for key in (NUMBERS,) if "bonds" in batch.offsets else (NUMBERS, POSITIONS):
        if count and key not in batch.fields:
            raise missing_field(key, batch.fields)
    keys = [_check_label(batch, key) for key in as_keys(labels)] if count else []
    field = _arrow_field(batch, arrows) if count and view != "2d" else None
    notes = []
    if count < len(molecules):
        notes.append(f"The first {count} of {len(molecules):,} molecules; limit= shows more.")
    elif count == 0:
        notes.append("No molecules.")
    scale = 1.0 if field is None else _arrow_scale(batch.column(field), arrow_scale)
    if field is not None:
        unit = batch.meta.units.get(field, UNITS[FORCES] if field in _FORCES else "")
        notes.append(f"Arrows: {field[-1]}, 1 Å for {f'{1 / scale:.3g} {unit}'.strip()}.")
    if view == "2d" and not batch.present("bonds").all():
        notes.append("Bonds that the data lacks are inferred from the positions and the charge.")
    if view == "3d" and find_spec("py3Dmol") is None:
        view = "still"
        notes.append("To turn the molecules with the mouse, pip install py3Dmol.")
    colors, legend = color_atoms(batch, colored[0]) if colored and count else (None, "")
    pictures = draw_cards(
        batch, range(count), view, size,
        labels=keys, arrows=field, scale=scale, colors=colors, script=script,
    )  # fmt: skip
    return Gallery(f"<div>{pictures}{legend}{markup.note(' '.join(notes))}</div>", count)


def draw_cards(
    batch: Batch,
    positions: Iterable[int],
    view: str,
    size: int,
    *,
    labels: Sequence[Key] = (),
    arrows: Key | None = None,
    scale: float = 1.0,
    colors: np.ndarray | None = None,
    script: str | None = None,
    most_atoms: float = math.inf,
) -> str:
    """Return the HTML of a captioned picture for each molecule, numbered by `positions`.

    `colors` has one for each atom of the batch.
    """
    parts = []
    for place, position in enumerate(positions):
        one = batch[place : place + 1]
        lines = [title_of(one, position), *(_label_text(one, key) for key in labels)]
        flat = view == "2d" or not has_geometry(one)
        picture = structural_formula(one, size) if flat and one.rows() <= most_atoms else ""
        if picture and colors is not None:
            lines.append("no positions, so not coloured")
        elif not picture and not has_geometry(one):
            lines.append("no atoms with positions")
        elif not picture and one.rows() > most_atoms:
            lines.append(f"{one.rows():,} atoms; mb.show draws them")
        elif not picture:
            own = None if colors is None else colors[slice(*batch.offsets["atoms"][place:][:2])]
            scene = scene_of(one, arrows, scale, own)
            lines += scene.faults + ["no structural formula"] * (view == "2d")
            if view == "3d":
                picture = interactive_picture(scene, size, script)
            else:
                picture = still_picture(scene, size)
        parts.append(markup.card(picture, lines, size))
    return "".join(parts)


def _arrow_candidates(arrows: KeyLike | bool) -> Sequence[Key]:
    if arrows is None or isinstance(arrows, bool):
        return _FORCES if arrows else ()
    return [_atom_key("arrows", arrows)]


def _atom_key(option: str, name: object) -> Key:
    """Return the key of the per-atom field that an option names, with or without its level."""
    if not isinstance(name, str | tuple | list):
        raise MolbatchError(
            f"`{option}` takes a field's key, not a {type(name).__name__}. Store the values "
            f'first, as in x["atoms", "mine"] = values, and pass {option}="mine".'
        )
    key = as_key(name)
    return key if key[:1] == ("atoms",) else ("atoms", *key)


def _arrow_field(batch: Batch, arrows: KeyLike | bool) -> Key | None:
    candidates = _arrow_candidates(arrows)
    if arrows is True:
        candidates = [key for key in candidates if batch.present(key).any()]
    if not candidates:
        return None
    if (shape := list(batch.column(candidates[0]).shape[1:])) != [3]:
        raise MolbatchError(
            f"Arrows need 3 numbers for each atom, but {show_key(candidates[0])} has {shape}. "
            "Name another field, or pass arrows=False."
        )
    return candidates[0]


def _arrow_scale(vectors: Tensor, scale: float | None) -> float:
    """Return the Å drawn for each unit of [n, 3] vectors: the user's, or one that fits them."""
    if scale is not None:
        return check_positive("arrow_scale", scale)
    lengths = vectors.double().norm(dim=1).numpy()
    longest = lengths.max(initial=0, where=lengths < math.inf)
    return _LONGEST_ARROW / longest if longest > 0 else 1.0


def _check_label(batch: Batch, key: Key) -> Key:
    if key not in batch.fields:
        raise missing_field(key, batch.fields)
    if level := batch.level_of(key):
        raise MolbatchError(
            f"A label has one value a molecule, but {show_key(key)} has one for each row of "
            f"{level!r}. Make one with mb.reduce."
        )
    return key


def _label_text(one: Batch, key: Key) -> str:
    name, column = ".".join(key), one.fields[key]
    if not one.present(key).all():
        return f"{name} absent"
    words = map(_value_text, column.ravel().tolist())
    return f"{name} {', '.join(words)} {one.meta.units.get(key, '')}".strip()


def _value_text(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    # Total energies are large, and differ in their decimals.
    return str(round(value, 3)).removesuffix(".0") if 1 <= abs(value) < 1e9 else f"{value:.3g}"
