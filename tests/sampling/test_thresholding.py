"Clipping of the denoiser's estimates."
import pytest
import torch
from fastai.vision.core import cifar_stats
from helpers import get_max_error, make_oracle_sampler

import fastdiffusion.all as fd


@pytest.mark.parametrize('clip', ['static', 'dynamic'])
def test_clipping_preserves_black_and_white_under_normalization(clip):
    space = fd.Space(*map(tuple, cifar_stats))
    checkerboard = (torch.arange(9).view(1, 1, 3, 3) % 2 * 255).byte().expand(1, 3, 3, 3)
    sampler = make_oracle_sampler(space.encode(checkerboard), 0., shape=(3, 3, 3), space=space, clip=clip)
    assert get_max_error(sampler.sample(1), checkerboard) == 0


def test_non_image_tensors_are_not_clipped():
    sampler = make_oracle_sampler(7., 0., space=fd.Space((0.,), (1.,), pixels=False))
    assert get_max_error(sampler.sample(1), torch.tensor(7.)) < 1e-5


def test_noise_is_recomputed_after_clipping():
    sampler = make_oracle_sampler(3., 0., space=fd.Space(), sampling_function=fd.DDIM_P_Sampling(n_steps=2))
    x = torch.randn(1, 1, 8, 8)
    high, low = sampler.q.ns.level(700), sampler.q.ns.level(499)
    assert get_max_error(next(sampler.iter_noise(x, 700)), low.alpha + low.sigma * (x - high.alpha) / high.sigma) < 1e-5
