import pytest
import torch
from stand_in import stand_in

import molbatch as mb
from molbatch.training import soap
from molbatch.training.compiled_step import Captured
from molbatch.training.soap import Soap


def descend(optimizer, loss, steps, rate):
    for step in range(steps):
        optimizer.gather(torch.autograd.grad(loss(), optimizer.parameters, allow_unused=True))
        optimizer.step(rate(step))


def random_parameters(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()
        for shape in shapes
    ]


def test_without_rotation_it_is_torchs_adamw():
    ours, theirs = random_parameters((3, 4), (2, 3, 2)), random_parameters((3, 4), (2, 3, 2))
    descend(
        Soap(ours, 0.1, widest=0), lambda: sum(p.pow(4).sum() for p in ours), 50, lambda _: 0.01
    )
    adam = torch.optim.AdamW(theirs, 0.01, (soap.MOMENTUM, soap.MEMORY), soap.EPSILON, 0.1)
    for _ in range(50):
        adam.zero_grad()
        sum(p.pow(4).sum() for p in theirs).backward()
        adam.step()
    torch.testing.assert_close(ours, theirs)


def test_a_slow_momentum_adds_the_long_mean_of_the_updates():
    (ours,), (theirs,) = random_parameters((3, 4)), random_parameters((3, 4))
    descend(Soap([ours], widest=0, slow_momentum=2), lambda: ours.pow(4).sum(), 150, lambda _: 0.01)
    theirs, first, second, slow = theirs.detach(), 0, 0, 0
    for step in range(1, 151):
        gradient = 4 * theirs**3
        first, second = 0.7 * first + 0.3 * gradient, 0.98 * second + 0.02 * gradient**2
        update = first / (second.sqrt() + 1e-10)
        slow = slow + (update - slow) / (1 + step / 4)
        unbiased = (1 - 0.98**step) ** 0.5 / (1 - 0.7**step)
        theirs = theirs - 0.01 * unbiased * (update + min(2, step / 50) * slow) / 3**0.5
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("backend", ["loops", "torch"])
@pytest.mark.parametrize(("later_loss", "weight"), [(0.01, 8), (0.25, 6), (0.9, 2), (-1.0, 2)])
def test_the_slow_momentum_grows_only_as_far_as_the_loss_falls(backend, later_loss, weight):
    (parameter,) = random_parameters((3, 4))
    with mb.nn.backend(backend):
        optimizer = Soap([parameter], widest=0, slow_momentum=8)
        for step in range(600):
            before, loss = parameter.detach().clone(), 1.0 if step < 50 else later_loss
            optimizer.gather([torch.ones_like(parameter)])
            optimizer.step(1.0, torch.tensor([loss, 2 * loss]))
    # With a steady gradient, Adam's update and its long mean are both about 1.
    moved = (before - parameter).mean().item()
    assert moved == pytest.approx((1 + weight) / 3, rel=0.01)


def test_stacked_matrices_move_as_they_would_alone():
    shapes = (4, 3), (5,), (4, 3), (1, 6), (2, 9), (9, 2), ()
    together, alone = random_parameters(*shapes), random_parameters(*shapes)

    def loss(p):
        return p.flatten().cumsum(0).sin().sum()

    descend(Soap(together, widest=8), lambda: sum(map(loss, together)), 70, lambda _: 0.01)
    for p in alone:
        descend(Soap([p], widest=8), lambda p=p: loss(p), 70, lambda _: 0.01)
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)


def test_padded_and_captured_on_a_gpu_it_takes_the_steps_of_a_cpu():
    shapes = (4, 3), (5,), (2, 4, 3), (3, 6), (2, 9), (3, 9), (5, 5)

    def descended(device, **options):
        parameters = [p.detach().to(device).requires_grad_() for p in random_parameters(*shapes)]
        optimizer, noise = Soap(parameters, 0.1, 8, **options), torch.Generator().manual_seed(1)
        for step in range(3 * soap.REFRESH_EVERY + 2):
            optimizer.gradient.copy_(torch.randn(len(optimizer.gradient), generator=noise))
            with gpu.count() as counts:
                optimizer.step(0.01 / (1 + step))
        return [p.cpu() for p in parameters], counts.launches

    with stand_in() as gpu:
        found, launches = descended(gpu.device, capture=lambda work: Captured(work, gpu.device))
        torch.testing.assert_close(found, descended("cpu")[0], atol=1e-9, rtol=0)
    assert launches == 3


def test_it_beats_adam_on_a_regression_with_correlated_inputs():
    mixing, target = (p.detach() for p in random_parameters((12, 12), (12, 8)))
    mixing = torch.logspace(0, -2.5, 12).double().diag() @ torch.linalg.qr(mixing)[0]

    def distance(widest):
        weights = torch.zeros_like(target, requires_grad=True)
        generator = torch.Generator().manual_seed(1)

        def loss():
            inputs = torch.randn(8, 12, generator=generator).double() @ mixing
            return (inputs @ (weights - target)).norm(dim=1).mean()

        descend(Soap([weights], widest=widest), loss, 600, lambda step: 0.2 * (1 - step / 600))
        return (weights - target).norm()

    assert distance(1024) < 0.3 * distance(0)


def test_unused_and_frozen_parameters_stay():
    used, unused, frozen = random_parameters((3, 3), (3, 3), (3, 3))
    frozen.requires_grad_(False)
    before = [unused.clone(), frozen.clone()]
    descend(Soap([used, unused, frozen]), lambda: (used * frozen).sum(), 50, lambda _: 0.1)
    assert torch.equal(unused, before[0]) and torch.equal(frozen, before[1])
    assert used.isfinite().all()
