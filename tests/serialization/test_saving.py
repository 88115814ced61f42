"The check for non-finite weights when a model is saved."
import pytest
import torch
from helpers import make_unet_sampler
from safetensors.torch import load_file


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16])
def test_finite_buffer_with_overflowing_sum_is_saved(dtype):
    sampler, mask = make_unet_sampler(), torch.full((4,), torch.finfo(dtype).min, dtype=dtype)
    sampler.model.register_buffer('mask', mask)
    sampler.save_pretrained('model')
    assert torch.equal(load_file('model/model.safetensors')['mask'], mask)


@pytest.mark.parametrize('value', [torch.nan, torch.inf, -torch.inf])
def test_one_non_finite_weight_raises(value):
    sampler = make_unet_sampler()
    sampler.model.head.bias.data[0] = value
    with pytest.raises(FloatingPointError, match='NaN or infinity'): sampler.save_pretrained('model')
