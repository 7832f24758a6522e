"""Most tests run torch's graph as it is: generating code for it would take minutes."""

import copy
import pickle
import shutil
import sys

import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from nn_support import as_dict, mixed_atoms, packed, seeded, shaken
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import molbatch as mb
from molbatch.nn.compile import tracing
from molbatch.nn.inputs import plan_padding
from molbatch.nn.outputs import compute
from molbatch.nn.preparation import prepare

pytestmark = pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ARCHITECTURES = [mb.nn.PaiNN, mb.nn.SchNet, mb.nn.Moments]
WIDTH = 4
EVERYTHING = {
    "targets": {"dipole": "dipole", "gap": "mean", "charges": "atom"},
    "charge": True,
    "zbl": True,
}


class Springs(mb.nn.Potential):
    """The least that has forces, so that it traces at once."""

    def __init__(self, elements=(1, 6, 8), **common):
        super().__init__(elements, 4.0, **common)
        self.stiffness = nn.Parameter(torch.linspace(0.5, 1.5, len(self.elements)))
        self.finish = nn.Identity()
        self.reach = 0.3

    def per_atom(self, inputs):
        # The derivative of exp reads its result, which autograd saves behind a `detach`.
        stiffness = self.stiffness[inputs.species[inputs.j]]
        pulls = torch.exp(-self.reach * stiffness * inputs.vectors.square().sum(1))
        sums = pulls.new_zeros(inputs.species.shape).index_add(0, inputs.i, pulls)
        return dict.fromkeys(self.targets, self.finish(sums))


class Finish(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, energies):
        return self.function(energies)


class Counter:
    """A backend that counts its graphs and their runs."""

    def __init__(self, model, **options):
        self.graphs = self.runs = 0
        model.compile(backend=self.backend, **options)

    def backend(self, graph, _):
        self.graphs += 1

        def run(*arguments):
            self.runs += 1
            return graph(*arguments)

        return run


def answers(model, x, **asked):
    """Every prediction and its presence, and in train mode the gradients of a loss on all."""
    out = model(x, **asked)
    found = {key: (out.column(key).clone(), out.present(key)) for key in out.fields}
    if model.training:
        loss = sum(out.column(key).nan_to_num().square().sum() for key in out.fields)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        assert all(gradient.isfinite().all() for gradient in gradients)
        found["gradients"] = [gradient.clone() for gradient in gradients]
    return found


def assert_as_eager(model, x, tolerance=1e-9, **asked):
    found, expected = (answers(m, x, **asked) for m in (model, copy.deepcopy(model)))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def small(architecture, **settings):
    return seeded(architecture, **{"features": WIDTH, "layers": 1, **settings}).double().train()


def waters(count):
    return packed(*(shaken(molecule("H2O"), seed) for seed in range(count)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_one_graph_gives_eagers_results_and_gradients_at_all_sizes(architecture):
    model = small(architecture)
    counter = Counter(model)
    # At first, the numbers of molecules, of atoms, of pairs and of features are all equal.
    dimer, lone = Atoms("CO", [[0, 0, 0], [0, 0, 1.1]]), Atoms("C")
    equal = packed(dimer, Atoms(), Atoms(), dimer)
    assert equal.size == equal.rows() == mb.neighbors(equal, 4.0).rows("pairs") == WIDTH
    # Molecules have no volume, and no stress.
    batches = [equal, packed(), waters(1), waters(3), packed(bulk("C")), packed(lone, dimer)]
    for batch in batches:
        assert_as_eager(model, batch, stress=True)
    assert (counter.graphs, counter.runs) == (1, 1 + len(batches))
    for without_pairs in (packed(lone), packed(lone, lone)):
        assert_as_eager(model, without_pairs, stress=True)
    assert model(packed()[:0]).size == 0
    assert counter.graphs == 1


def test_the_padded_form_compiles_once():
    model = small(mb.nn.SchNet, form="padded")
    counter = Counter(model)
    for batch in (waters(3), packed(), waters(2)):
        assert_as_eager(model, batch, stress=False)
    assert (counter.graphs, counter.runs) == (1, 4)


def test_fixed_shapes_compile_once_with_every_kind_of_target():
    model = small(mb.nn.PaiNN, layers=2, **EVERYTHING)
    counter = Counter(model, dynamic=False)
    data = mb.stack([as_dict(a, charge=torch.tensor(n % 2)) for n, a in enumerate(mixed_atoms())])
    for batch in mb.Loader(data[[0, 2, 1, 3, 2]], 2, cutoff=4.0, fixed_shapes=True):
        assert_as_eager(model, batch, stress=True, reuse_pairs=True)
    assert (counter.graphs, counter.runs) == (1, 4)


@pytest.mark.skipif(not any(map(shutil.which, ("g++", "clang++"))), reason="needs a C++ compiler")
def test_generated_code_trains_as_eager_does():
    model = Springs().train()
    model.finish = nn.SiLU()  # Its first derivative has a kernel that has no derivative.
    # Probing for vector instructions would take longer than all the rest.
    model.compile(options={"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
    for batch in (waters(2), waters(1), packed()):
        assert_as_eager(model, batch, 1e-4, stress=False)


def test_prediction_and_simulation_share_one_graph():
    model = Springs().double().eval()
    plain, counter = copy.deepcopy(model), Counter(model)
    atoms = shaken(molecule("CH3CH2OH"))
    uses = [
        lambda m: mb.predict(m, waters(3))["atoms", "predicted_forces"],
        lambda m: mb.relax(m, waters(2), max_steps=2)["atoms", "positions"],
        lambda m: mb.Calculator(m).get_forces(atoms),
        torch.inference_mode()(lambda m: m(waters(2))["atoms", "forces"]),
    ]
    for use in uses:
        runs = counter.runs
        torch.testing.assert_close(use(model), use(plain))
        assert counter.runs > runs
    hessians = [mb.vibrations(m, waters(1)) for m in (model, plain)]
    assert mb.equal(*hessians)
    assert counter.graphs == 1


def test_no_change_to_the_model_leaves_stale_numbers(tmp_path):
    model, x = Springs().double().eval(), waters(2)
    model.save(tmp_path / "before")
    counter = Counter(model, dynamic=False)
    model(x)
    model.save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()
    for graphs, change in [
        (1, lambda: model.calibrate(references={1: -13.6}, scale=2.0, shift=0.1)),
        (1, lambda: model.load_state_dict(Springs().double().state_dict(), assign=True)),
        (1, lambda: model.stiffness.data.mul_(2)),
        (2, lambda: setattr(model, "reach", 0.5)),
        (3, lambda: setattr(model, "finish", nn.Tanh())),
        (4, model.float),
    ]:
        change()
        assert_as_eager(model, x, 1e-6)
        assert counter.graphs == graphs

    runs, expected = counter.runs, answers(copy.deepcopy(model), x)
    for other in (pickle.loads(pickle.dumps(model)), copy.copy(model)):
        torch.testing.assert_close(answers(other, x), expected)
    assert_as_eager(model.with_elements(["N"]), packed(molecule("NH3")))
    seen = []
    with model.finish.register_forward_hook(lambda *call: seen.append(call)):
        model(x)
    model.compile(disable=True)
    model(x)
    assert (len(seen), counter.runs) == (1, runs)


def test_a_branch_on_a_size_is_traced_again_and_a_detach_is_kept():
    model = Springs().double().train()
    model.finish = Finish(lambda e: e * e.detach() if e.shape[0] > 7 else e)
    counter = Counter(model)
    for count in (2, 3, 1, 4):
        assert_as_eager(model, waters(count))
    assert (counter.graphs, counter.runs) == (2, 6)


def broken(graph, _):
    raise RuntimeError("no compiler here")


def slightly_wrong(graph, _):
    return lambda *arguments: [result * 1.001 for result in graph(*arguments)]


def without_gradients(graph, _):
    return lambda *arguments: [0 * result + result.detach() for result in graph(*arguments)]


@pytest.mark.parametrize(
    ("backend", "finish", "reason"),
    [
        (broken, nn.Identity(), "no compiler here"),
        (slightly_wrong, nn.Identity(), "energy.* differs"),
        (without_gradients, nn.Identity(), "gradient differs"),
        ("eager", Finish(lambda e: e if e.max() > 0 else -e), "branch on values"),
    ],
)
def test_a_failure_warns_once_and_runs_uncompiled(backend, finish, reason):
    model = Springs().double().train()
    model.finish = finish
    model.calibrate(references={8: -1e7})
    model.compile(backend=backend, dynamic=False)
    with pytest.warns(mb.MolbatchWarning, match=f"Springs runs uncompiled.*{reason}"):
        assert_as_eager(model, waters(2))
    assert_as_eager(model, waters(2))
    assert model.stiffness.grad is None


def test_ever_new_shapes_stop_compiling(monkeypatch):
    monkeypatch.setattr("molbatch.nn.compile.graphs.MOST_GRAPHS", 1)
    model = Springs().double().eval()
    counter = Counter(model, dynamic=False)
    model(waters(2))
    with pytest.warns(mb.MolbatchWarning, match="fixed_shapes=True"):
        assert_as_eager(model, waters(3))
    for count in (4, 2):
        assert_as_eager(model, waters(count))
    assert (counter.graphs, counter.runs) == (1, 3)


def test_a_torch_without_the_tracer_warns(monkeypatch):
    monkeypatch.setitem(sys.modules, "molbatch.nn.compile.graphs", None)
    model = Springs().eval()
    with pytest.warns(mb.MolbatchWarning, match="cannot trace with torch"):
        model.compile()
    assert_as_eager(model, waters(1))


def test_mistakes_stay_errors():
    model = Springs()
    with pytest.raises(mb.MolbatchError, match=r"options are those of torch\.compile"):
        model.compile(backend="abacus")
    model.finish = Finish(lambda energies: energies[1:])
    model.compile(backend="eager")
    with pytest.raises(mb.MolbatchError, match="one value for each atom"):
        model(waters(2))


def test_torch_compile_around_a_model_changes_nothing():
    model, x = Springs().double().train(), waters(2)
    wrapped = torch.compile(model, backend="aot_eager")
    torch.testing.assert_close(answers(wrapped, x), answers(model, x))


def step_on_fake_tensors(model):
    """Predictions and gradients, on tensors that have a device other than the CPU and no values."""
    # Without CUDA, torch can neither index nor differentiate even fake CUDA tensors.
    device = "cuda" if torch.cuda.is_available() else "meta"
    batch = next(iter(mb.Loader(packed(), 4, cutoff=4.0, fixed_shapes=True)))
    structures = prepare(model, batch, trust_pairs=True)
    structures = structures._replace(padding=plan_padding(structures.inputs, model.cutoff))

    def moved(t):
        return torch.empty(t.shape, dtype=t.dtype, device=device, requires_grad=t.requires_grad)

    state = tracing.State(model)
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        state.substitute([*map(moved, state.tensors)]),
    ):
        fields, presence = compute(
            model, tree_map_only(torch.Tensor, moved, structures), True, True, True
        )
        loss = sum(value.sum() for value in fields.values())
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return {tensor.device.type for tensor in (*fields.values(), *presence.values(), *gradients)}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [*((a, {}) for a in ARCHITECTURES), (mb.nn.SchNet, {"form": "padded"})],
)
def test_no_architecture_reads_a_value_or_mixes_devices(architecture, settings):
    model = small(architecture, layers=2, **EVERYTHING, **settings)
    assert step_on_fake_tensors(model) in ({"cuda"}, {"meta"})


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda e: e / e.max().item(), "local_scalar"), (lambda e: e + torch.ones(len(e)), "device")],
)
def test_fake_tensors_do_catch_those_faults(fault, message):
    model = Springs()
    model.finish = Finish(fault)
    with pytest.raises(RuntimeError, match=message):
        step_on_fake_tensors(model)


@needs_gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("training", [False, True])
def test_a_gpu_gives_eagers_results_at_all_sizes(architecture, training):
    model = seeded(architecture, **EVERYTHING).double().cuda().train(training)
    model.compile()
    for batch in (packed(), waters(1), waters(5)):
        assert_as_eager(model, batch.to("cuda"), 1e-7, stress=True)


@needs_gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cuda_graphs_follow_the_weights_and_keep_earlier_results(architecture):
    model = seeded(architecture).double().cuda().train()
    model.compile(dynamic=False, mode="reduce-overhead")
    data = packed(*mixed_atoms() * 3)
    kept = []
    for batch in mb.Loader(data, 2, cutoff=4.0, fixed_shapes=True, device="cuda"):
        assert_as_eager(model, batch, 1e-7, stress=True, reuse_pairs=True)
        with torch.no_grad():
            forces = model(batch, stress=True, reuse_pairs=True)["atoms", "forces"]
            kept.append((forces, forces.cpu()))
            torch._foreach_mul_(list(model.parameters()), 1.01)
    for forces, copied in kept:
        torch.testing.assert_close(forces.cpu(), copied, equal_nan=True)
