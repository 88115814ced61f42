"A sampler's inference copy follows its network."

import pytest
import torch
from helpers import (
    get_max_error,
    make_unet2d,
)

import fastdiffusion.all as fd
from fastdiffusion.models import inference


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_inference_copy_is_reused_and_stays_synchronized(monkeypatch, dtype):
    builds, copy_class = [], inference.InferenceCopy
    monkeypatch.setattr(inference, 'InferenceCopy', lambda *args: builds.append(1) or copy_class(*args))
    sampler = fd.Diffusion_P_Sampler(make_unet2d(), 'ddim', shape=(1, 8, 8), dtype=dtype)
    draw_sample = lambda sampler: sampler.sample(1, steps=2, seed=0)
    before = draw_sample(sampler)
    for p in sampler.model.parameters(): p.data.mul_(1.1)
    after = draw_sample(sampler)
    assert len(builds) == 1
    assert get_max_error(after, draw_sample(sampler.with_network(sampler.model))) == 0 < get_max_error(after, before)
    sampler.model.conv_act = torch.nn.Tanh()
    assert get_max_error(draw_sample(sampler), draw_sample(sampler.with_network(sampler.model))) == 0
