"""Writes a program out as the source of a Triton kernel.

Every value is a flat vector with one element a thread: a few rows, times the channels rounded up to
a power of two. Triton then has one layout to choose, and moves no value between threads but to sum.

A program whose outputs are on atoms gets a block of threads for each atom, which walks through that
atom's pairs. So there are no atomic additions, and a sum is always taken in the same order.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from molbatch.nn.fusion.programs import AT_I, AT_J, OWN, Operand, Place, Program

_THREADS = 128
_EXPRESSIONS = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "rsqrt": "tl.rsqrt({})",
    "reciprocal": "1.0 / {}",
    "exp": "tl.exp({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "is_positive": "({} > 0).to(real)",
}


class KernelSource:
    """The text of one kernel, which needs the globals `tl`, `load`, `store` and `total`.

    Args:
        program: Either all of its outputs are on atoms, or none is.
        bits: 32 or 64, for the floats.
        channels: How many there are.
        over_pairs: Whether the rows are `HalfPairs`.

    Attributes:
        name: The function's name: the operation, and the order of the derivative.
        text: Its definition.
        parameters: The names of the number of rows; for pairs, of the fields of `HalfPairs`; and
            of the inputs and the outputs, which must be contiguous. Outputs are filled.
        tile: How many rows a block of threads takes at once.
        on_atoms: Whether there is a block for each atom, and not for each tile.
        warps: How many warps a block has.
    """

    def __init__(self, program: Program, bits: int, channels: int, over_pairs: bool) -> None:
        self._program, self._channels, self._over_pairs = program, channels, over_pairs
        self._operands = [*program.inputs, *program.outputs]
        # Here a place counts the outputs on from the inputs.
        self._results = {
            place._replace(operand=len(program.inputs) + place.operand): number
            for place, number in program.results.items()
        }
        self._lanes = 1 << (channels - 1).bit_length()
        self._size = max(self._lanes, _THREADS)
        self.tile, self.warps = self._size // self._lanes, min(self._size // 32, 8)
        self.on_atoms = program.outputs[0].on_atoms
        formula, *derivatives = program.name.split("/")
        self.name = re.sub(r"\W", "", f"{formula.rpartition('_')[0]}_d{len(derivatives)}")
        self.parameters = ["rows", *("i", "j", "atoms", "order", "starts") * over_pairs]
        self.parameters += [f"t{number}" for number in range(len(self._operands))]
        lines = [
            f"def {self.name}({', '.join(self.parameters)}):",
            f"real: tl.constexpr = tl.float{bits}",
            # Offsets pass 2³¹ at about 100,000 atoms.
            "block = tl.program_id(0).to(tl.int64)",
            *(f"{size} = {size}.to(tl.int64)" for size in ("rows", "atoms")[: 1 + over_pairs]),
            f"slot = tl.arange(0, {self._size}) // {self._lanes}",
            f"channel = tl.arange(0, {self._size}) % {self._lanes}",
            f"exists = channel < {channels}",
            *(self._write_atom() if self.on_atoms else self._write_rows()),
        ]
        self.text = "\n    ".join(lines) + "\n"

    def _write_rows(self) -> Iterator[str]:
        yield f"row{OWN} = block * {self.tile} + slot"
        yield f"inside = exists & (row{OWN} < rows)"
        yield "live = inside" + f" & (row{OWN} < tl.load(starts + atoms))" * self._over_pairs
        yield from self._point_at_rows(self._results)
        for lines, place, value in self._write_steps(self._results):
            yield from lines
            value, mask = f"tl.where(live, {value}, 0.0)", "inside"
            if self._operands[place.operand].shared and self._lanes > 1:
                value, mask = self._sum(value, 1), "inside & (channel == 0)"
            yield f"store({self._address(place)}, {value}, {mask})"

    def _write_atom(self) -> Iterator[str]:
        sums = [place for place in self._results if place.end == AT_I]
        for place in sums:
            yield f"sum{place.operand}_{place.entry} = {self._constant(0.0)}"
        for end, start, offset in (AT_I, "block", ""), (AT_J, "atoms + block", " - rows"):
            yield f"at = tl.load(starts + {start})"
            yield f"stop = tl.load(starts + {start} + 1)"
            # The interpreter cannot take a `range` whose bounds are loaded.
            yield "while at < stop:"
            body = ["live = exists & (at + slot < stop)"]
            body += [f"row{OWN} = tl.load(order + at + slot, live){offset}"]
            own = {place: number for place, number in self._results.items() if place.end == end}
            for lines, place, value in self._write_steps(own):
                body += [
                    *lines,
                    f"sum{place.operand}_{place.entry} += tl.where(live, {value}, 0.0)",
                ]
            yield from (f"    {line}" for line in [*body, f"at += {self.tile}"])
        yield f"row{AT_I} = block + tl.full([{self._size}], 0, tl.int64)"
        yield from self._point_at_rows(sums)
        for place in sums:
            value = self._sum(f"sum{place.operand}_{place.entry}", 0)
            mask = "exists & (slot == 0)"
            if self._operands[place.operand].shared:
                value, mask = self._sum(value, 1), "(channel == 0) & (slot == 0)"
            yield f"store({self._address(place)}, {value}, {mask})"

    def _write_steps(self, results: dict[Place, int]) -> Iterator[tuple[list[str], Place, str]]:
        """Yield, for each result in turn, the lines that lead up to it, its place and its name."""
        destinations: dict[int, list[Place]] = {}
        for place, number in results.items():
            destinations.setdefault(number, []).append(place)
        steps = list(self._program.in_order(destinations))
        ends = {AT_I: "i", AT_J: "j"} if self._over_pairs else {}
        lines = [f"row{end} = tl.load({name} + row{OWN}, live)" for end, name in ends.items()]
        lines += self._point_at_rows(step[1] for _, step in steps if step[0] == "load")
        for number, (name, *arguments) in steps:
            if name == "constant":
                expression = self._constant(*arguments)
            elif name == "load":
                expression = f"load({self._address(*arguments)}, live)"
            else:
                expression = _EXPRESSIONS[name].format(*(f"v{a}" for a in arguments))
            lines.append(f"v{number} = {expression}")
            for place in destinations.get(number, ()):
                yield lines, place, f"v{number}"
                lines = []

    def _point_at_rows(self, places: Iterable[Place]) -> Iterator[str]:
        """Yield the lines that point at the start of each row that holds one of the places."""
        for number, end in sorted({place[:2] for place in places}):
            operand = self._operands[number]
            offset = f"row{end} * {operand.width * self._step(operand)}"
            yield f"p{number}_{end} = t{number} + ({offset}{' + channel' * (not operand.shared)})"

    def _address(self, place: Place) -> str:
        operand = self._operands[place.operand]
        plane, column = divmod(place.entry, operand.width)
        rows, step = "atoms" if operand.on_atoms else "rows", self._step(operand)
        to_plane = f" + {rows} * {plane * operand.width * step}" * bool(plane)
        return f"p{place.operand}_{place.end}{to_plane}" + f" + {column * step}" * bool(column)

    def _step(self, operand: Operand) -> int:
        return 1 if operand.shared else self._channels

    def _constant(self, value: float) -> str:
        # A bare number would be rounded to float32.
        return f"tl.full([{self._size}], {float(value)!r}, real)"

    def _sum(self, value: str, axis: int) -> str:
        """Return the sums over the rows (axis 0) or the channels (axis 1), in every thread."""
        shape = [self.tile, self._lanes]
        sums = f"total(tl.reshape({value}, {shape}), {axis}, keep_dims=True)"
        return f"tl.reshape(tl.broadcast_to({sums}, {shape}), [{self._size}])"
