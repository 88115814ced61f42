"`sample`, `trajectory` and calling a sampler directly."
import math

import pytest
import torch
from helpers import get_max_error, make_oracle_sampler, make_unet_sampler
from PIL import Image

import fastdiffusion.all as fd

TENSOR_SPACE = fd.Space((0.,), (1.,), pixels=False)  # samples are not rounded


@pytest.mark.parametrize('solver', ['unipc', 'ddpm', 'dpm++sde'])
def test_sample_depends_only_on_seed_and_index(solver):
    sampler = make_unet_sampler()
    state = torch.get_rng_state()
    first, *rest = (sampler.sample(8, steps=6, seed=0, bs=bs, solver=solver) for bs in (1, 3, 8))
    assert torch.equal(state, torch.get_rng_state())
    assert all(get_max_error(first, other) <= 1
               for other in rest)  # float32 kernels differ by batch size in the last bit
    assert get_max_error(sampler.sample(4, steps=6, seed=0, solver=solver), first[:4]) <= 1
    assert get_max_error(sampler.sample(1, steps=6, seed=1, solver=solver), first[1:2]) > 20


def test_step_noise_is_independent_of_initial_noise():
    class Probe(fd.Solver):
        def step(self, past, to, noise): return past[-1].x * noise()
    assert abs(make_oracle_sampler(space=TENSOR_SPACE).sample(64, steps=1, solver=Probe, seed=0).mean()) < .06


def test_each_item_starts_from_its_own_timestep():
    sampler, x, t = make_unet_sampler(), torch.randn(3, 1, 8, 8), fd.TensorStep([[3], [400], [999]])
    assert get_max_error(sampler(x, t), torch.cat([sampler(x[i:i + 1], t[i]) for i in range(3)])) < 1e-3


@pytest.mark.parametrize('value', [math.nan, math.inf])
def test_non_finite_sample_reports_its_timestep(value):
    sampler = make_oracle_sampler(space=fd.Space())
    sampler.model = lambda x, t: x + (value if t[0] < 500 else 0)
    with pytest.raises(FloatingPointError, match='timestep 499'): sampler.sample(2, solver='ddim', steps=4)


def test_trajectory_ends_at_sample():
    sampler = make_unet_sampler()
    frames = sampler.trajectory(2, frames=5, seed=0)
    assert frames.shape == (5, 2, 1, 8, 8)
    assert get_max_error(frames[-1], sampler.sample(2, seed=0)) == 0


def test_gif_has_every_frame_of_trajectory():
    fd.save_gif(make_unet_sampler().trajectory(2, frames=5, seed=0), 'a.gif')
    with Image.open('a.gif') as gif: assert gif.n_frames == 5
