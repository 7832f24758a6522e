"""What `Potential.compile` puts in place of `outputs.compute`: a graph for each kind of call.

A compiled function cannot be differentiated twice, so the forces are traced into the graph along
with the energy. Training then differentiates that graph once.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import Key
from molbatch.nn.compile import agreement, tracing
from molbatch.nn.electrostatics.planning import ROWS
from molbatch.nn.fusion.backends import FORCED
from molbatch.nn.inputs import PackedInputs, Padding, Structures, plan_padding
from molbatch.nn.outputs import Outputs, compute
from molbatch.nn.targets import KINDS
from molbatch.ragged import show_key

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

MOST_GRAPHS = 8
_INPUT_AXES = PackedInputs(*"nnPPPnBB")
_FURTHER_AXES = {
    "positions": "n", "cell": "B", "periodic": "B", "real": "B", "near": "R", "sources": "n",
}  # fmt: skip
_PADDING_AXES = ("Q", "Q", "n", "Q", "BN", "BNK")


class Compiled:
    """Stands in for `outputs.compute`, and falls back on it wherever no graph can serve.

    Args:
        dynamic: Whether one graph serves all sizes. If not, each shape has its own.
        **options: For `torch.compile`.
    """

    def __init__(self, dynamic: bool = True, **options: Any) -> None:
        try:
            torch.compile(lambda: None, **options)
        except (RuntimeError, TypeError) as error:
            raise MolbatchError(
                f"Cannot compile with {options} ({first_line(error)}). The options are those of "
                "torch.compile."
            ) from error
        self._dynamic, self._options = dynamic, options
        self._graphs: dict[Hashable, list[tuple[tracing.Graph, list[Key], list[Key]]]] = {}
        self._failed: set[Hashable] = set()
        self._attempts = 0

    def __call__(
        self,
        model: Potential,
        structures: Structures,
        forces: bool,
        stress: bool,
        differentiable: bool,
    ) -> tuple[Outputs, Outputs]:
        inputs, result = structures.inputs, None
        # Sizes 0 and 1 would become constants, and a Hessian needs one derivative too many.
        if not (
            min(len(inputs.species), 2 if model.cutoff is None else len(inputs.i)) < 2
            or inputs.vectors.requires_grad
            or inputs.positions.requires_grad
            or any(tensor.requires_grad for tensor in (structures.fields or {}).values())
            or tracing.is_transformed(model.device)
            or (state := tracing.State(model)).hooked
        ):
            with torch.set_grad_enabled(differentiable):
                result = self._run(_Call(model, state, structures, forces, stress, differentiable))
        return result or compute(model, structures, forces, stress, differentiable)

    def _run(self, call: _Call) -> tuple[Outputs, Outputs] | None:
        sizes = {name: size for name, size in call.sizes.items() if self._dynamic and size > 1}
        kind = call.kind, tuple(item for item in call.sizes.items() if item[0] not in sizes)
        if kind in self._failed:
            return None
        known = self._graphs.get(kind, ())
        entry = next((entry for entry in known if entry[0].holds_for(sizes)), None)
        if entry is None and not self._may_compile(call.model):
            return None
        # Outside the `try`, so that a fault of the model itself is raised as it always is.
        expected = None if entry else agreement.sample(call.eager, call.without_references())
        try:
            if entry is None:
                assert expected is not None
                entry = self._compile(call, sizes, expected)
                self._graphs.setdefault(kind, []).append(entry)
            graph, fields, masks = entry
            return call.unflatten(graph(*call.arguments), fields, masks)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._failed.add(kind)
            _warn(
                call.model,
                f"{type(error).__name__}: {first_line(error)}. Compiling needs a C++ compiler, "
                "and Triton for a GPU; and an architecture that draws no random numbers and "
                "does not branch on values",
            )
            return None

    def _may_compile(self, model: Potential) -> bool:
        self._attempts += 1
        if self._attempts == MOST_GRAPHS + 1:
            _warn(
                model,
                f"it has compiled {MOST_GRAPHS} times already. Keep its settings the same from "
                "call to call, and with dynamic=False use a loader with fixed_shapes=True",
            )
        return self._attempts <= MOST_GRAPHS

    def _compile(
        self, call: _Call, sizes: dict[str, int], expected: agreement.Sample
    ) -> tuple[tracing.Graph, list[Key], list[Key]]:
        graph = tracing.Graph(call.eager, call.arguments, call.axes, sizes, self._options)
        names = [show_key(key) for key in (*call.fields, *call.masks)]
        found = agreement.sample(graph, call.without_references())
        agreement.require_same(found, expected, names, call.model.dtype)
        return graph, call.fields, call.masks


class _Call:
    """One call of `compute`, as a function from a flat list of tensors to another.

    Attributes:
        arguments: The structures' tensors, then the model's.
        axes: Names the leading axes of the former: B molecules, n atoms and P pairs, of which
            the architecture sees R; and for the padded form N atoms a molecule, K neighbours an
            atom and Q pairs within the cutoff.
        sizes: The size of each of those.
        kind: All else that a graph depends on.
        fields: The keys of the predictions, once `eager` has run.
        masks: Likewise those of the presence masks, which follow them in its results.
    """

    def __init__(
        self,
        model: Potential,
        state: tracing.State,
        structures: Structures,
        forces: bool,
        stress: bool,
        differentiable: bool,
    ) -> None:
        self.model, self._state, self._asked = model, state, (forces, stress, differentiable)
        self._further = _further_inputs(model, structures, stress)
        tensors = [*structures.inputs, *self._further.values()]
        self.axes: list[Any] = [*_INPUT_AXES, *map(_FURTHER_AXES.get, self._further)]
        self._molecules = len(structures.inputs.charge)
        if (fields := structures.fields) is not None:
            tensors += fields.values()
            self.axes += [["n" if a == "atoms" else a for a in fields.axes[key]] for key in fields]
        self._required = fields
        planned, self._plan = pytree.tree_flatten_with_path(structures.coulomb)
        self._planned = [leaf for _, leaf in planned]
        for path, leaf in planned:
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
                # Within one part of the plan, the tensors of one kind of row have one length.
                self.axes.append([pytree.keystr(path[:-1]) + ROWS[pytree.keystr(path[-1:])[1:]]])
        if model.form == "padded":
            own = structures.architecture_inputs()
            tensors += structures.padding or plan_padding(own, model.cutoff or 0.0)
            self.axes += _PADDING_AXES
        elif self._molecules == 1:
            # A second molecule, without atoms, spares the size 1 a graph of its own.
            pairs = zip(tensors, self.axes, strict=True)
            tensors = [torch.cat([t, t]) if axes[0] == "B" else t for t, axes in pairs]
        self.sizes = {
            name: size
            for tensor, axes in zip(tensors, self.axes, strict=True)
            for name, size in zip(axes, tensor.shape, strict=False)
        }
        self.arguments = [*tensors, *state.tensors]
        rows = tuple((t.dtype, t.shape[len(a) :]) for t, a in zip(tensors, self.axes, strict=True))
        plain = (None if isinstance(leaf, Tensor) else leaf for leaf in self._planned)
        names = (*self._further, *(fields or ()), *plain)
        self.kind = self._asked, names, rows, model.device, state.signature, FORCED.get()
        self.fields: list[Key] = []
        self.masks: list[Key] = []

    def eager(self, *arguments: Tensor) -> list[Tensor]:
        forces, stress, differentiable = self._asked
        given = (tensor.detach() for tensor in arguments[: len(self.axes)])
        inputs = PackedInputs(*(next(given) for _ in _INPUT_AXES))
        further: dict[str, Any] = dict.fromkeys(_FURTHER_AXES)
        further |= {name: next(given) for name in self._further}
        if self._required is not None:
            further["fields"] = self._required.with_tensors([next(given) for _ in self._required])
        planned = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._planned]
        further["coulomb"] = self._plan.unflatten(planned)
        padding = Padding(*given) if self.model.form == "padded" else None
        structures = Structures(inputs, **further, padding=padding)
        with (
            self._state.substitute(arguments[len(self.axes) :]),
            torch.set_grad_enabled(differentiable or forces or stress),
        ):
            fields, presence = compute(self.model, structures, *self._asked)
        self.fields, self.masks = list(fields), list(presence)
        return [*fields.values(), *presence.values()]

    def without_references(self) -> list[Tensor]:
        """Return the arguments for a comparison, in which large references would hide an error."""
        buffers = self.model.scaling.named_buffers()
        large = {id(buffer) for name, buffer in buffers if name.endswith("references")}
        return [torch.zeros_like(t) if id(t) in large else t for t in self.arguments]

    def unflatten(
        self, results: Sequence[Tensor], fields: list[Key], masks: list[Key]
    ) -> tuple[Outputs, Outputs]:
        values = dict(zip(fields, results, strict=False))
        presence = dict(zip(masks, results[len(fields) :], strict=True))
        if self.sizes["B"] > self._molecules:
            values = {key: v if key[0] == "atoms" else v[:1] for key, v in values.items()}
            presence = {key: held[:1] for key, held in presence.items()}
        return values, presence


def _further_inputs(model: Potential, structures: Structures, stress: bool) -> dict[str, Tensor]:
    """Return what the call reads besides `inputs`, alike with and without crystals in the batch."""
    positions, size = structures.positions, len(structures.inputs.charge)
    cell, periodic = structures.cell, structures.periodic
    further = {"positions": positions}
    if stress or len(model.terms):
        further["cell"] = positions.new_zeros(size, 3, 3) if cell is None else cell
    if len(model.terms) or any(KINDS[kind].periodic is not None for kind in model.targets.values()):
        further["periodic"] = positions.new_zeros(size).bool() if periodic is None else periodic
    optional = {"real": structures.real, "near": structures.near, "sources": structures.sources}
    return further | {name: tensor for name, tensor in optional.items() if tensor is not None}


def first_line(error: Exception) -> str:
    """Return the cause of one of torch's errors, without its advice and its full stop."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    # Torch names the backend on one line, and the cause on the next.
    return " ".join(lines[: 2 if lines and lines[0].endswith(":") else 1]).rstrip(".")[:300]


def _warn(model: Potential, reason: str) -> None:
    warnings.warn(
        f"{type(model).__name__} runs uncompiled for calls like this one, with the same results: "
        f"{reason}.",
        MolbatchWarning,
        stacklevel=2,
    )
