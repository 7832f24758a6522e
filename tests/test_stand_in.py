"""The stand-in device is an instrument, so it is held to what CUDA is documented to do."""

import copy

import pytest
import torch
from stand_in import stand_in


@pytest.fixture
def gpu():
    with stand_in() as device:
        yield device


def test_it_gives_the_numbers_of_the_cpu_through_second_derivatives(gpu):
    def gradients(network, x):
        x = x.requires_grad_()
        (slope,) = torch.autograd.grad(network(x)[1:, ::2].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), network[0].weight)[0]

    network, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.SiLU()), torch.randn(5, 3)
    there = gradients(copy.deepcopy(network).to(gpu.device), x.to(gpu.device))
    assert type(there) is torch.Tensor and there.device == gpu.device
    assert torch.equal(there.cpu(), gradients(network, x))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.ones(()).add_(x[0]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: x.numpy(),
    ],
)
def test_it_refuses_what_cuda_refuses(gpu, mix):
    with pytest.raises((RuntimeError, TypeError), match=r"cpu|CPU"):
        mix(torch.ones(3, device=gpu.device))


@pytest.mark.parametrize(
    ("call", "reads"),
    [
        (lambda x: x * torch.tensor(2.0) + 1, 0),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 0),
        (lambda x: x.repeat_interleave(x.long(), output_size=3), 0),
        (lambda x: torch.linalg.inv_ex(x.diag()), 0),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 2]], 1),
        (lambda x: x.long().bincount(), 1),
        (lambda x: x.repeat_interleave(x.long()), 1),
        (lambda x: x.new_tensor([1.0]), 1),
        (lambda x: torch.linalg.inv(x.diag()), 1),
    ],
)
def test_it_counts_reads(gpu, call, reads):
    x = torch.ones(3, device=gpu.device)
    with gpu.count() as counts:
        call(x)
    assert counts.reads == reads, counts.waits


def test_it_counts_launches_and_memory_and_runs_out():
    with stand_in(limit=3 * 4096) as gpu:
        x = torch.ones(1024, device=gpu.device)
        with gpu.count() as counts:
            ((x + 1).view(2, -1).T * 2).sum()
            torch._foreach_add_([x[:5], x[5:]], 1)
            gpu.as_kernel(lambda host: host.numpy().fill(7))(x)
        assert (counts.launches, counts.peak_bytes) == (5, 2 * 4096) and x[0] == 7
        with pytest.raises(torch.OutOfMemoryError):
            x.repeat(3)
