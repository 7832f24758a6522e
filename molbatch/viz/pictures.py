"""One molecule is drawn as a still SVG, as a viewer that turns, or as a structural formula."""

from __future__ import annotations

import uuid
from urllib.parse import quote

import numpy as np
import torch
from ase.data import chemical_symbols

from molbatch.errors import MolbatchError
from molbatch.geometry.structures import is_periodic
from molbatch.io.objects import to_rdkit
from molbatch.keys import CHARGE
from molbatch.ragged import Batch
from molbatch.viz.markup import image
from molbatch.viz.scenes import ARROW_COLOR, Scene

# Whole numbers on a canvas of this side are precise enough, and keep notebooks small.
_SIDE = 1000
_LEAST_SPAN = 4.5  # Å
# The search for bond orders grows exponentially with the number of heteroatoms.
_MOST_TRIES = 2000


def still_picture(scene: Scene, size: int) -> str:
    """Return an <img> of balls, sticks and arrows, `size` pixels square. It needs no script."""
    points = np.concatenate([scene.positions, *scene.arrows, *scene.edges])[:, :2]
    low, high = (points.min(0), points.max(0)) if len(points) else np.zeros((2, 2))
    zoom = _SIDE / max((high - low).max() + 2.4 * scene.radii().max(initial=0), _LEAST_SPAN)

    def to_canvas(point: np.ndarray) -> np.ndarray:
        return (point[:2] - (low + high) / 2) * (zoom, -zoom) + _SIDE / 2

    def line(start: np.ndarray, end: np.ndarray, kind: str) -> str:
        return f'<path class="{kind}" d="M{_xy(to_canvas(start))} {_xy(to_canvas(end))}"/>'

    radii = scene.radii()
    shapes = [(-np.inf, line(start, end, "e")) for start, end in scene.edges]
    for at, radius, color in zip(scene.positions, radii, scene.colors, strict=True):
        x, y = to_canvas(at)
        ball = f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{radius * zoom:.0f}" fill="{color}"/>'
        shapes.append((at[2], ball))
    for i, j in scene.bonds:
        # From the surface of one ball to that of the other, so that depth alone orders the shapes.
        start, end = scene.positions[[i, j]]
        length = np.linalg.norm(end - start)
        if length > radii[i] + radii[j]:
            along = 0.9 * (end - start) / length
            stick = line(start + radii[i] * along, end - radii[j] * along, "b")
            shapes.append(((start[2] + end[2]) / 2 - 1e-3, stick))
    shapes.sort(key=lambda shape: shape[0])
    arrows = [_arrow(to_canvas(tail), to_canvas(tip), 0.2 * zoom) for tail, tip in scene.arrows]
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_SIDE} {_SIDE}"><style>'
        f"circle{{stroke:#333;stroke-width:{0.035 * zoom:.2f}}}.e{{stroke:#999;stroke-width:4}}"
        f".b{{stroke:#666;stroke-width:{0.13 * zoom:.2f};stroke-linecap:round}}"
        f".a{{stroke:{ARROW_COLOR};fill:{ARROW_COLOR};stroke-width:{0.06 * zoom:.2f}}}</style>"
        f'<rect width="{_SIDE}" height="{_SIDE}" fill="#fff"/>'
        f"{''.join(shape for _, shape in shapes)}{''.join(arrows)}</svg>"
    )
    return image(svg.encode(), "svg+xml", "balls and sticks", size)


def _arrow(tail: np.ndarray, tip: np.ndarray, head: float) -> str:
    length = float(np.linalg.norm(tip - tail))
    if length < 0.3 * head:
        return ""
    back = (tail - tip) / length * min(head, 0.6 * length)
    neck, aside = tip + back, 0.35 * np.array([-back[1], back[0]])
    outline = " ".join(map(_xy, (neck + aside, tip, neck - aside)))
    return f'<path class="a" d="M{_xy(tail)} {_xy(neck)}M{outline}z"/>'


def _xy(point: np.ndarray) -> str:
    return f"{point[0]:.0f},{point[1]:.0f}"


def interactive_picture(scene: Scene, size: int, script: str | None) -> str:
    """Return a 3Dmol.js viewer over the still picture, which remains where no script runs."""
    import py3Dmol  # It is optional.

    source = {} if script is None else {"js": quote(script, safe=":/@?=&%+")}
    view = py3Dmol.view(width=size, height=size, **source)
    neighbours: list[list[int]] = [[] for _ in scene.numbers]
    for i, j in scene.bonds.tolist():
        neighbours[i].append(j)
        neighbours[j].append(i)
    atoms = [
        {"elem": chemical_symbols[number], **_xyz(at), "bonds": to, "bondOrder": [1] * len(to)}
        for number, at, to in zip(scene.numbers, scene.positions, neighbours, strict=True)
    ]
    view.addModel()
    view.getModel().addAtoms([{**atom, "index": index} for index, atom in enumerate(atoms)])
    alike: dict[tuple[float, str], list[int]] = {}
    for index, look in enumerate(zip(scene.radii().round(2).tolist(), scene.colors, strict=True)):
        alike.setdefault(look, []).append(index)
    for (radius, color), indices in alike.items():
        ball, stick = {"radius": radius, "color": color}, {"radius": 0.08, "color": "#888888"}
        view.setStyle({"index": indices}, {"sphere": ball, "stick": stick})
    for tail, tip in scene.arrows:
        if (length := float(np.linalg.norm(tip - tail))) > 0.05:
            shape = {
                "radius": 0.05,
                "radiusRatio": 2.4,
                "mid": round(max(1 - 0.25 / length, 0.4), 2),
            }
            view.addArrow({"start": _xyz(tail), "end": _xyz(tip), "color": ARROW_COLOR, **shape})
    for start, end in scene.edges:
        view.addLine({"start": _xyz(start), "end": _xyz(end), "color": "#777777"})
    view.setViewStyle({"style": "outline", "color": "#333333", "width": 0.03})
    # 3Dmol's own fit leaves a small molecule a speck in the middle.
    view.setConfig({"minimumZoomToDistance": 2.5})
    view.zoomTo()
    view.zoom(0.9)

    # py3Dmol names its viewers by the clock, which may not tick between two of them.
    name, page = uuid.uuid4().hex[:12], view.write_html()
    code = page[page.index("<script>") :].replace(view.uniqueid, name)
    return (
        f'<div id="3dmolviewer_{name}" style="position:relative;width:{size}px;height:{size}px">'
        f"{still_picture(scene, size)}</div>{code}"
    )


def _xyz(point: np.ndarray) -> dict[str, float]:
    return dict(zip("xyz", point.round(3).tolist(), strict=True))


def structural_formula(one: Batch, size: int) -> str:
    """Return an <img> for a batch of one molecule, or "" if it has no formula, as a crystal.

    Where the data has no bonds, RDKit infers them from the positions and the charge.
    """
    # RDKit is slow to import.
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdDepictor, rdDetermineBonds
    from rdkit.Chem.Draw import rdMolDraw2D

    if is_periodic(one).any():
        return ""
    try:
        with rdBase.BlockLogs():
            [mol] = to_rdkit(one.without(one.offsets.keys() - {"atoms", "bonds"}))
            if not one.present("bonds").all() and mol.GetNumBonds() == 0:
                charge = round(float(one.column_or(CHARGE, torch.zeros(1))))
                rdDetermineBonds.DetermineBonds(mol, charge=charge, maxIterations=_MOST_TRIES)
            mol = Chem.RemoveHs(mol)
            rdDepictor.Compute2DCoords(mol)
            drawer = rdMolDraw2D.MolDraw2DSVG(size, size * 3 // 4)
            drawer.drawOptions().fixedBondLength = size / 6
            rdMolDraw2D.PrepareAndDrawMolecule(drawer, mol)
            drawer.FinishDrawing()
    except (MolbatchError, ValueError, RuntimeError, IndexError):
        return ""
    return image(drawer.GetDrawingText().encode(), "svg+xml", "structural formula", size)
