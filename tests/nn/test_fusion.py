import functools

import pytest
import torch
from fusion_support import (
    force_step,
    needs_triton,
    plain_sample,
    run_sample,
    sample_inputs,
    third_derivative,
)
from nn_support import packed, seeded
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import molbatch as mb
from molbatch.nn.fusion import plans, schedules, team

BACKENDS = ["loops", pytest.param("triton", marks=needs_triton)]


@pytest.fixture
def inputs():
    return sample_inputs()


@pytest.fixture(params=BACKENDS)
def fused(request):
    return functools.partial(run_sample, request.param)


def test_a_kernel_gives_what_its_formula_gives_on_tensors(fused, inputs):
    assert "_Fused" in fused(*inputs)[0].grad_fn.name()
    assert_close(fused(*inputs), plain_sample(*inputs))
    batched = torch.vmap(fused)(*(torch.stack([tensor + 1, tensor]) for tensor in inputs))
    assert_close([output[1] for output in batched], list(plain_sample(*inputs)))


def test_derivatives_match_finite_differences(inputs):
    fused = functools.partial(run_sample, "loops")
    assert gradcheck(fused, inputs, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(fused, inputs, fast_mode=True)


def test_a_third_derivative_matches_the_plain_one(fused, inputs):
    assert_close(third_derivative(fused, inputs), third_derivative(plain_sample, inputs))


def test_a_gradient_that_is_zero_and_has_no_memory(fused, inputs):
    gradients = torch.autograd.grad(fused(*inputs)[1].sgn().sum(), inputs)
    assert not any(gradient.any() for gradient in gradients)


def test_a_wrong_shape_never_reaches_a_kernel(fused, inputs):
    with pytest.raises(ValueError, match=r"needs the shape \(2, 5, 11\)"):
        fused(*inputs[:2], inputs[2][:, :3])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("architecture", [mb.nn.PaiNN, mb.nn.SchNet, mb.nn.Moments])
def test_fused_and_plain_models_agree(monkeypatch, architecture, threads):
    model = seeded(architecture).double().train()
    monkeypatch.setattr(plans, "WORK_PER_SHARD", 1)
    monkeypatch.setattr(plans, "count_threads", lambda: threads)
    calls, in_loop = [], team.run_stages
    monkeypatch.setattr(schedules, "run_stages", lambda *a: calls.append(1) or in_loop(*a))
    with_loops = force_step(model, packed())
    assert calls
    calls.clear()
    with mb.nn.backend("torch"):
        assert_close(with_loops, force_step(model, packed()), equal_nan=True)
    assert not calls


@pytest.mark.parametrize("architecture", [mb.nn.PaiNN, mb.nn.Moments])
def test_autocast_falls_back_to_torch(architecture):
    model = seeded(architecture)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        rough = model(packed())["atoms", "forces"]
    assert_close(rough, model(packed())["atoms", "forces"], atol=0.2, rtol=0.1)
