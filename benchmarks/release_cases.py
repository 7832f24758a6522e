"""The cases of release.py, which runs this file once in the release and once in the working tree.

A case uses only public names that both versions have. The release alone calls a case's `write`.
Then each version calls its `answer` in a copy of that folder, and the results are compared.
"""

import dataclasses
import inspect
import json
import os
import pickle
import re
import subprocess
import sys
import time
import tomllib
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import chdir, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import ase.build
import numpy as np
import torch
import typer.main
from harness import ARCHITECTURES
from tensordict import TensorDict, TensorDictBase

import molbatch as mb
from molbatch.training.settings import TrainSettings

ELEMENTS, POSITIONS = [1, 6, 7, 8], ("atoms", "positions")
# The fused loops compile once for each width and dtype, so the cases share one small size.
SIZE = {"cutoff": 3.5, "features": 16, "layers": 2}
# The largest relative difference allowed in stored values, a model's answers and trained weights.
EXACT, FLOAT64, TRAINED, FLOAT32 = 0.0, 1e-10, 1e-7, 1e-3
TURN_SECONDS = 0.02


class Case(NamedTuple):
    answer: Callable[[], object]
    tolerance: float = EXACT
    write: Callable[[], object] = lambda: None


# Data


def make_frames(count=40, seed=0, names=("H2O", "CH4", "CH3OH", "NH3", "HCN"), plain=False):
    """Return seeded molecules with random labels, as dicts.

    Unless `plain`, there are also crystals and slabs with stress, ions, and missing labels.
    """
    rng, frames = np.random.default_rng(seed), []
    molecules, diamond = [ase.build.molecule(name) for name in names], ase.build.bulk("C")
    for n in range(count):
        periodic = not plain and n % 4 == 3
        atoms = diamond if periodic else molecules[n % len(molecules)]
        rows = {
            "numbers": atoms.numbers,
            "positions": atoms.positions + rng.normal(0, 0.04, (len(atoms), 3)),
            "forces": rng.normal(0, 0.5, (len(atoms), 3)),
            "partial": rng.normal(0, 0.2, len(atoms)),
            "trust": rng.uniform(0.5, 2, len(atoms)),
        }
        frame = {name: np.float64(rng.uniform(0.5, 2)) for name in ("heat", "gap", "weight")}
        frame |= {"atoms": rows, "config_type": "crystal" if periodic else "molecule"}
        frame["energy"] = rng.normal(0, 0.3) - 0.5 * atoms.numbers.sum()
        if periodic:
            stress = rng.normal(0, 0.02, (3, 3))
            frame["cell"] = atoms.cell.array + rng.normal(0, 0.03, (3, 3))
            frame |= {"pbc": np.array([True, True, n % 8 == 3]), "stress": stress + stress.T}
        else:
            frame["dipole"] = rng.normal(0, 0.3, 3)
        if not plain:
            frame["charge"] = np.int64(0 if periodic else (1, -1, 0, 0, 0, 0)[n % 6])
            if n % 7 == 5:
                del rows["forces"], frame["gap"]
            if n % 7 == 6:
                del frame["energy"]
        frames.append(frame)
    return frames


def make_data(*arguments, **options):
    return mb.Dataset(mb.pack(make_frames(*arguments, **options)))


def make_isolated_atoms():
    return [
        {
            "atoms": {"numbers": np.array([number]), "positions": np.zeros((1, 3))},
            "energy": np.float64(-0.4 * number),
            "config_type": "IsolatedAtom",
        }
        for number in ELEMENTS
    ]


def make_model(architecture="moments", **options):
    """Return a float64 model in which no weight is left at a constant, such as zero."""
    torch.manual_seed(0)
    model = getattr(mb.nn, ARCHITECTURES[architecture])(ELEMENTS, **SIZE, **options).double()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)
    model.calibrate(references={"H": -0.5, "O": -4.0}, scale=1.2, average_neighbors=6.0)
    return model.eval()


def flatten(value, name="result"):
    """Yield the name and the value of each array and plain value in a result."""
    if isinstance(value, mb.Dataset):
        value = {
            "fingerprint": value.fingerprint(),
            "units": value.meta.units,
            "molecules": value.gather(range(len(value))),
        }
    elif isinstance(value, mb.Batch | TensorDictBase):
        batch = mb.pack(value)
        # Frames of periodic dynamics have gained these.
        added = {"volume", "density", "pressure"} if "md_seed" in batch else set()
        keys = sorted({*batch.keys()} - added, key=str)
        kind = "TensorDict" if isinstance(value, TensorDict) else type(value).__name__
        value = {"type": kind, "keys": repr(keys), "atoms": mb.counts(batch)}
        value |= {key: {"values": batch[key], "present": mb.present(batch, key)} for key in keys}
    if isinstance(value, list | tuple):
        value = {"length": len(value), **dict(enumerate(value))}
    if isinstance(value, Mapping):
        yield name, "a table"
        for key, item in value.items():
            yield from flatten(item, f"{name} / {key}")
    elif isinstance(value, torch.Tensor):
        yield name, value.detach().numpy().copy()
    elif isinstance(value, float | np.ndarray | np.number):
        yield name, np.asarray(value)
    elif isinstance(value, str | int | None):
        yield name, value
    else:
        raise TypeError(f"{name} is a {type(value).__name__}, which cannot be compared.")


# Surface


def describe_call(function):
    """Return how each parameter may be passed, as facts that later versions can only add to."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    facts, required = {}, []
    for position, parameter in enumerate(parameters):
        kind = parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts[f"{kind.description} parameters"] = True
            continue
        facts[f"parameter {parameter.name}"] = about = {}
        if kind != parameter.KEYWORD_ONLY:
            about["position"] = position
        if kind != parameter.POSITIONAL_ONLY:
            about["by keyword"] = True
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        elif dataclasses.is_dataclass(parameter.default):  # It may gain fields.
            about["default"] = {
                name: repr(value) for name, value in vars(parameter.default).items()
            }
        else:
            about["default"] = re.sub(r" at 0x\w+", "", repr(parameter.default))
    return {**facts, "required": ", ".join(required)}


def describe_members(thing):
    """Return the public attributes and methods of a class or an instance."""
    owner = thing if isinstance(thing, type) else type(thing)
    members = {name: getattr(owner, name, None) for name in dir(thing) if name[0] != "_"}
    protocols = "call", "getitem", "setitem", "delitem", "len", "iter", "contains", "add"
    return {
        **{f"__{name}__": True for name in protocols if f"__{name}__" in dir(thing)},
        **{
            name: describe_call(it) if inspect.isroutine(it) else {} for name, it in members.items()
        },
    }


def describe_names():
    facts = {}
    for module in (mb, mb.nn, mb.viz):
        for name in module.__all__:
            thing = getattr(module, name)
            facts[f"{module.__name__}.{name}"] = about = describe_call(thing)
            if isinstance(thing, type):
                about["members"] = describe_members(thing)
                outside = (base for base in thing.__mro__ if "molbatch" not in base.__module__)
                about["bases"] = {base.__name__: True for base in outside}
    return facts


def describe_objects():
    """Describe what public calls return, since its class need have no public name."""
    data, model = make_data(8), make_model(charge=True)
    audit = mb.inspect(data + data)
    objects = {
        "dataset": data, "view": data[:2], "meta": data.meta, "report": data.report,
        "batch": data.gather([0]), "lazy stack": mb.stack(make_frames(2)), "model": model,
        "splits": data.split(a=2, b=None), "loader": mb.Loader(data), "inspection": audit,
        "finding": audit.findings[0], "metrics": mb.evaluate(model, data),
        "calculator": mb.Calculator(model), "history": mb.History(2, ["gap"]),
        "gallery": mb.show(data[:1], "still"),
    }  # fmt: skip
    return {name: describe_members(thing) for name, thing in objects.items()}


def describe_commands():
    from molbatch.cli import app

    facts = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        facts[name] = about = {
            "arguments": [(p.nargs, p.required) for p in arguments],
            "required": " ".join(p.opts[0] for p in command.params[len(arguments) :] if p.required),
        }
        for option in (p for p in command.params if p not in arguments):
            # A flag whose default is None leaves it to the function, and its help states it.
            stated = re.search(r"\[default: (.*)\]", option.help or "")
            default = stated[1] if stated else option.default
            kind = {"is_flag": option.is_flag, "multiple": option.multiple}
            kind["default"] = str(bool(default) if option.is_flag and not stated else default)
            about |= dict.fromkeys([*option.opts, *option.secondary_opts], kind)
    return facts


SURFACE = {
    "names and parameters": Case(describe_names),
    "returned objects": Case(describe_objects),
    "commands": Case(describe_commands),
}


# Files


def write_stores():
    mb.write("frames.xyz", mb.pack(make_frames()))
    mb.convert("frames.xyz", "converted.store")
    make_data(12).map(lambda batch: mb.neighbors(batch, 3.0), out="pairs.store")
    # The appended molecules bring new fields, so the first part is rewritten.
    make_data(9, plain=True).save("appended.store").append(make_data(11, seed=1))


def open_stores():
    stores = {path.name: mb.Dataset(path) for path in sorted(Path().glob("*.store"))}
    before = {name: dict(flatten([data, data.report.lines()])) for name, data in stores.items()}
    stores["appended.store"].append(make_data(5, seed=2))
    return before, mb.Dataset("appended.store")


def write_file(name):
    frames = make_frames()
    if name.endswith(".sdf"):
        Path("table.csv").write_text("smiles,gap\nCCO,1.5\n[NH4+],\nC[C@H](N)C(=O)[O-],0.25\n")
        frames = mb.read("table.csv", conformers=1)
    mb.write(name, mb.pack(frames))


def open_file(name):
    data = mb.Dataset(name)
    return {"dataset": data, "report": data.report.lines(), "read": mb.read(name)}


def split_three_ways(data):
    sizes = {"train": None, "validation": 0.2, "test": 5, "seed": 3}
    return [data.split(**sizes, by=by) for by in (None, "formula", "weight")]


def write_splits():
    random, by_formula, _ = split_three_ways(make_data().save("data.store"))
    random.save()
    by_formula.save("formula.npz")


def open_splits():
    data = mb.Dataset("data.store")
    found = [data.load_split(), make_data().load_split("formula.npz"), *split_three_ways(data)]
    return [{"positions": splits.positions, "test": splits["test"]} for splits in found]


def write_models(architecture):
    targets = {"heat": "sum", "gap": "mean", "partial": "atom", "dipole": "dipole"}
    full = {"zbl": True, "charge": True, "multiplicity": True, "units": {"gap": "eV"}}
    make_model(architecture, targets=targets, **full).save("full.safetensors")
    make_model(architecture).save("plain.safetensors")


def open_models():
    full, plain = mb.load_model("full.safetensors"), mb.load_model("plain.safetensors")
    molecules = mb.pack(make_frames(6, plain=True))
    molecules["multiplicity"] = torch.tensor([1, 2, 3, 1, 1, 2])
    # Squeezed atoms come within the reach of ZBL.
    molecules[POSITIONS] = 0.7 * molecules[POSITIONS]
    neutral = make_data(12).filter(lambda batch: batch["charge"] == 0)
    return {
        "weights": [full.state_dict(), plain.state_dict()],
        "references": full.references(),
        "full": full(molecules),
        "plain": plain(neutral.gather(range(len(neutral)))),
        "committee": mb.predict(["plain.safetensors", plain], mb.pad(neutral.gather([0, 1]))),
    }


def open_sources():
    """Return a dataset of every kind, by name."""
    store, memory = mb.Dataset("data.store"), make_data(24, seed=1)
    return {
        "store": store,
        "memory": memory,
        "slice": store[5:],
        "list": memory[[*range(23, 0, -1), 4]],
        "filter": store.filter(lambda batch: mb.counts(batch) > 2),
        "shard": store.shard(rank=1, world_size=2),
        "concat": store[::2] + memory,
        "interleave": mb.Dataset.interleave([store, memory]),
        "zip": mb.Dataset.zip(store, other=memory),
    }


def make_loaders():
    settings = {
        "count": {"batch_size": 4, "transforms": [mb.Center(), mb.RandomRotation()]},
        "pairs": {"max_atoms": 16, "max_pairs": 300, "cutoff": 3.0},
        "padded": {"max_padded_atoms": 20, "layout": "padded"},
        "ranks": {"max_atoms": 10, "rank": 1, "world_size": 2, "steps_per_epoch": "auto"},
    }
    return {
        f"{source}, {name}": mb.Loader(data, shuffle=True, with_index=True, **options)
        for source, data in open_sources().items()
        for name, options in settings.items()
    }


def write_loader_states():
    make_data().save("data.store")
    states = {}
    for name, loader in make_loaders().items():
        loader.set_epoch(1)
        deque(islice(loader, 2))
        states[name] = loader.state_dict()
    Path("states.json").write_text(json.dumps(states))


def resume_loaders():
    states, results = json.loads(Path("states.json").read_text()), {}
    for name, loader in make_loaders().items():
        loader.load_state_dict(states[name])
        results[name] = {
            "length": len(loader),
            "rest": list(loader),
            "next epoch": [batch["dataset_index"] for batch in loader],
            "state": loader.state_dict(),
        }
    return results


def run_dynamics(path, steps, **options):
    start = mb.pack(make_frames(4))
    return mb.dynamics("model.safetensors", start, steps, trajectory=path, every=2, **options)


def write_trajectory(path, ensemble):
    make_model(charge=True).save("model.safetensors")
    run_dynamics(path, 5, ensemble=ensemble, temperature=[100, 200, 300, 400], timestep=0.4, seed=7)


def resume_trajectory(path):
    # A fingerprint would see rounding in the new frames, so they are compared as a batch.
    before = dict(flatten(mb.Dataset(path)))
    return before, run_dynamics(path, 10, resume=True), mb.read(path)


def push_frames(history, seeds):
    return [history.push(mb.pack(make_frames(5, seed))) for seed in seeds]


def write_history():
    history = mb.History(3, [POSITIONS, "heat"])
    push_frames(history, range(4))
    history.reset([1])
    torch.save(history.state_dict(), "history.pt")


def resume_history():
    history = mb.History(3, [POSITIONS, "heat"])
    history.load_state_dict(torch.load("history.pt", weights_only=True))
    return push_frames(history, [4, 5])


def write_pickles():
    mb.write("frames.xyz", mb.pack(make_frames(8)))
    batch = mb.neighbors(mb.pack(mb.read("frames.xyz")), 3.0)
    layouts = [batch, mb.stack(batch), mb.pad(batch), mb.densify(batch)]
    Path("layouts.pickle").write_bytes(pickle.dumps(layouts))


def open_pickles():
    layouts = pickle.loads(Path("layouts.pickle").read_bytes())
    return [[x, mb.select(x, [6, 3]), mb.Dataset(x)] for x in layouts]


# Training


def train(data, out="run", **settings):
    """Train for a few steps, and return the weights and all that the run's folder says."""
    if not settings.get("resume"):
        new = {} if "." in settings.get("model", "") else SIZE
        usual = {"steps": 10, "batch_size": 5, "validate_every": 4, "dtype": "float64", "seed": 1}
        settings = {**new, **usual, "energy_weight": 1.0, **settings}
        # What later versions add to a new model by default.
        later = {"wall", "electrostatics"} & vars(TrainSettings()).keys()
        settings |= dict.fromkeys(later, False)
        if "revision" in vars(TrainSettings()):
            is_moments = settings.get("model", "moments") == "moments"
            settings |= {"slow_momentum": 0, "revision": 1 if is_moments else None}
    model = mb.train(data, out, device="cpu", progress=False, **settings)
    lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    summary = json.loads(Path(out, "summary.json").read_text())
    for record in (*lines, summary):
        del record["seconds"]
        record.pop("waiting_seconds", None)
    bound = data[data.counts() > 1]  # The release's lone atoms were far from their references.
    return {
        "split": data.load_split(Path(out, "split.npz")).positions,
        "settings": tomllib.loads(Path(out, "settings.toml").read_text()),
        "metrics": lines,
        "summary": summary,
        "weights": model.state_dict(),
        "saved weights": mb.load_model(Path(out, "model.safetensors")).state_dict(),
        "evaluation": mb.evaluate(model, bound, group_by="config_type").to_dict(),
    }


def training_case(data=make_data, tolerance=TRAINED, **settings):
    return Case(lambda: train(data(), **settings), tolerance)


def checkpoint_case(**settings):
    """Return a case that resumes a run in mid-epoch, between two updates of SOAP's basis."""
    return Case(
        lambda: train(make_data(), resume=True, steps=75),
        TRAINED,
        lambda: train(make_data(), steps=34, validate_every=20, **settings),
    )


def make_view():
    return (make_data(30).save("data.store")[::-1] + make_data(30, seed=1)[3:]).shard(0, 2)


TARGETS = ["heat", "gap:mean", "atoms.partial", "dipole"]
TRAINING = {
    **{name: training_case(model=name) for name in ARCHITECTURES},
    # Eigenvectors of nearly equal eigenvalues magnify rounding, to some 2e-4 here.
    "past SOAP's first basis": training_case(tolerance=5e-3, steps=50, validate_every=25),
    "default model in float32": training_case(
        tolerance=FLOAT32, steps=3, **dict.fromkeys([*SIZE, "dtype", "batch_size"])
    ),
    "isolated references": training_case(
        lambda: mb.Dataset(mb.pack(make_frames() + make_isolated_atoms())), references="isolated"
    ),
    "given references, ZBL": training_case(
        reference_energies={"H": -0.4, "C": -2.5, "N": -3.0, "O": -3.5}, zbl=True
    ),
    # A new model's dipole has local charges, which the release's lacked.
    "further targets": training_case(targets=TARGETS[:-1], target_weights={"gap": 0.5}),
    "a target alone": training_case(
        targets=["gap:mean"], energy_weight=0, forces_weight=0, stress_weight=0
    ),
    "weights and groups": training_case(
        frame_weight_key="weight", atom_weight_key="trust", group_by="config_type",
        group_weights={"crystal": 2.0}, loss="squared", energy_weight=3.0,
    ),
    "a test part, split by formula": training_case(test_size=6, split_by="formula"),
    "Adam, averaging, a budget": training_case(
        optimizer="adam", averaging=0.9, weight_decay=0.01, clip=0.5, batch_size=None, max_atoms=24
    ),
    # The compositions fix every reference. Where they do not, the release moved the old elements'.
    "fine-tuning with a new element": training_case(
        partial(make_data, names=("CH3Cl", "H2O", "HCN", "CH4", "NH3")), model="base.safetensors"
    )._replace(write=lambda: make_model(charge=True).save("base.safetensors")),
    "a view": training_case(make_view),
}  # fmt: skip

FILES = {
    "stores": Case(open_stores, write=write_stores),
    **{
        name: Case(partial(open_file, name), write=partial(write_file, name))
        for name in ("frames.parquet", "frames.xyz", "frames.sdf")
    },
    "splits": Case(open_splits, write=write_splits),
    "fingerprints": Case(open_sources, write=lambda: make_data().save("data.store")),
    "loader states": Case(resume_loaders, FLOAT64, write_loader_states),
    "History": Case(resume_history, write=write_history),
    "pickles": Case(open_pickles, write=write_pickles),
    **{
        f"{name} model": Case(open_models, FLOAT64, partial(write_models, name))
        for name in ARCHITECTURES
    },
    "checkpoint, SOAP": checkpoint_case(test_size=4, targets=TARGETS),
    "checkpoint, Adam": checkpoint_case(model="schnet", optimizer="adam", averaging=0.9),
    **{
        f"{ensemble} in {path}": Case(
            partial(resume_trajectory, path), FLOAT64, partial(write_trajectory, path, ensemble)
        )
        for ensemble in ("langevin", "nve")
        for path in ("md.store", "md.xyz")
    },
}


# Speed


class StepsDone(Exception):
    """A timed run has taken its steps, and need not validate or plot."""


def take_steps(data, steps):
    """Run `mb.train` until it has taken so many steps and calls the model for the next."""
    calls = iter(range(steps))

    class Stopping(mb.nn.Moments):
        def per_atom(self, inputs):
            if self.training and next(calls, None) is None:
                raise StepsDone
            return super().per_atom(inputs)

    with suppress(StepsDone):
        model = Stopping(ELEMENTS)
        mb.train(data, "run", model, steps=10**6, overwrite=True, device="cpu", progress=False)


def make_timed_calls():
    """Return each hot path as a function of no arguments."""
    names = "CH3CH2OH", "C6H6", "CH3CONH2", "C5H5N", "isobutane", "CH3COOH", "H2O"
    packed = mb.pack(make_frames(4096, names=names, plain=True))
    mb.write("timed.xyz", packed)
    store, batch, few = mb.Dataset(packed).save("timed.store"), packed[:128], packed[:8]
    lazy, small = mb.stack(batch), store[:200]
    index = torch.randperm(4096, generator=torch.Generator().manual_seed(0))
    half, drawn = index[index < 128][:64], index[:128]
    cells = mb.pack(make_frames(512)[3::4])
    torch.manual_seed(0)
    models = {name: getattr(mb.nn, it)(ELEMENTS).eval() for name, it in ARCHITECTURES.items()}
    model, atoms = models["moments"], ase.build.molecule("CH3CH2OH")
    calculator, rng = mb.Calculator(model), np.random.default_rng(0)
    start = atoms.positions.copy()

    def call_calculator():
        atoms.positions = start + rng.normal(0, 0.002, start.shape)
        calculator.get_forces(atoms)

    def run_epoch(**options):
        deque(mb.Loader(store, 128, shuffle=True, dtype=torch.float32, **options), maxlen=0)

    def run_python(*arguments):
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

    spread = mb.vmap(lambda one: (one[POSITIONS] - one[POSITIONS].mean(0)).square().sum())
    return {
        "pack": partial(mb.pack, lazy),
        "pad": partial(mb.pad, batch),
        "densify": partial(mb.densify, batch),
        "select": partial(mb.select, batch, half),
        "cat": partial(mb.cat, [batch, few, batch]),
        "vmap": partial(spread, batch),
        "neighbours in molecules": partial(mb.neighbors, batch, 5.0),
        "neighbours in cells": partial(mb.neighbors, cells, 5.0),
        "reading xyz": partial(mb.Dataset, "timed.xyz"),
        "gather from a store": partial(store.gather, drawn),
        "loader epoch": run_epoch,
        "loader epoch with pairs": partial(run_epoch, cutoff=5.0),
        **{f"{name} call": partial(it, few) for name, it in models.items()},
        "time to the first training step": partial(take_steps, store, 0),
        "40 training steps": partial(take_steps, small, 40),
        "calculator call": call_calculator,
        "relax": partial(mb.relax, model, few, 1e-9, max_steps=10),
        "20 MD steps": partial(mb.dynamics, model, few, 20),
        "import for --help": partial(run_python, "-m", "molbatch", "--help"),
        "import for training": partial(run_python, "-c", "from molbatch import train"),
    }


# Requests from release.py


class Server:
    """A request from release.py names one of these methods."""

    def __init__(self):
        self.cases = {"surface": SURFACE, "files": FILES, "training": TRAINING}

    def case_names(self, part):
        if part == "speed":
            self.cases[part] = make_timed_calls()
        return list(self.cases[part])

    def write(self, part, name, folder):
        folder.mkdir()
        with chdir(folder):
            self.cases[part][name].write()

    def answer(self, part, name, folder):
        case = self.cases[part][name]
        with chdir(folder):
            return dict(flatten(case.answer())), case.tolerance

    def prepare(self, name):
        self.timed = self.cases["speed"][name]
        self.timed()

    def take_turn(self):
        """Return the median seconds of the prepared call, over one call or `TURN_SECONDS`."""
        times = []
        while sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            self.timed()
            times.append(time.perf_counter() - start)
        return float(np.median(times))


def main(root):
    if Path(mb.__file__).parent != root / "molbatch":
        sys.exit(f"This process should have the molbatch in {root}, but imported {mb.__file__}.")
    warnings.simplefilter("ignore", mb.MolbatchWarning)
    # Whatever a case prints goes to standard error, and leaves the pipe to the replies.
    replies, server = os.fdopen(os.dup(1), "wb"), Server()
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(server, method)(*arguments), None
        except Exception:
            reply = None, traceback.format_exc(limit=-4)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
