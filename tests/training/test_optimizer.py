"Muon against PyTorch's implementation, and against the exact polar factor."
import pytest
import torch
from helpers import get_max_error

import fastdiffusion.all as fd
from fastdiffusion.training import optimizer


@pytest.mark.parametrize('shape', [(24, 24), (16, 40), (24, 16, 3, 3)], ids=str)
def test_muon_matches_pytorch(shape, monkeypatch):
    monkeypatch.setattr(optimizer, 'get_fastest_dtype', lambda device: torch.bfloat16)  # as PyTorch's does
    start = torch.randn(shape)
    actual = start.clone(memory_format=torch.channels_last if len(shape) == 4 else torch.contiguous_format)
    actual, reference = actual.requires_grad_(), start.flatten(1).clone().requires_grad_()
    optimizers = (fd.fused_opt([actual], .05, wd=.2, muon=4.),
                  torch.optim.Muon([reference], .2, weight_decay=.05, ns_steps=4, eps=1e-12))
    for _ in range(4):
        actual.grad = torch.randn_like(actual)
        reference.grad = actual.grad.flatten(1)
        for opt in optimizers: opt.step()
    assert get_max_error(actual.flatten(1), reference) < .03 * get_max_error(actual, start)


def test_tall_matrix_approximates_polar_factor():
    gradient = torch.randn(48, 16) * torch.logspace(-1, 0, 16)
    u, _, v = torch.linalg.svd(gradient, full_matrices=False)
    get_similarity = lambda x: torch.cosine_similarity(x.flatten(), (u @ v).flatten(), 0)
    assert get_similarity(optimizer.orthogonalize(gradient[None]).float()) > .97 > .9 > get_similarity(gradient)


@pytest.mark.parametrize('shape', [(16, 144), (64, 16), (24, 24)], ids=str)
@pytest.mark.parametrize('smallest', [-1, -8])
def test_float32_singular_values_match_polynomial(shape, smallest, monkeypatch):
    monkeypatch.setattr(optimizer, 'get_fastest_dtype', lambda device: torch.float32)
    u, _, v = torch.linalg.svd(torch.randn(shape).double(), full_matrices=False)
    values = torch.logspace(0, smallest, min(shape)).double()
    gradient, values = u * values @ v, values / values.norm()
    for _ in range(4): values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert get_max_error(optimizer.orthogonalize(gradient[None].float())[0], u * values @ v) < 1e-3
