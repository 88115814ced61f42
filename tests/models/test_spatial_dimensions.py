"Networks and layers with one, two and three spatial dimensions."
import pytest
import torch
from helpers import get_max_error
from torch.utils.flop_counter import FlopCounterMode

import fastdiffusion.all as fd
from fastdiffusion.models.adapters import get_adapter
from fastdiffusion.models.backbone import build_convolution


@pytest.mark.parametrize('network, shape', [(fd.DiT(64), (3, 32, 32)), (fd.Unet(32, 1, sides=1), (1, 512)),
                                            (fd.Unet(16, 1, sides=3), (1, 16, 16, 16))])
def test_cost_estimates_match_pytorch_counts(network, shape):
    activations = {}
    def record_activation(tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            activations[tensor.untyped_storage().data_ptr()] = tensor
    with torch.autograd.graph.saved_tensors_hooks(record_activation, lambda _: None):
        with FlopCounterMode(display=False) as counter: network(torch.randn(2, *shape), torch.ones(2))
    bytes_per_sample = sum(tensor.untyped_storage().nbytes() for tensor in activations.values()) / 2
    assert .7 < get_adapter(network).flops(shape) / (counter.get_total_flops() / 2) < 1.4
    assert .8 < get_adapter(network).estimate_training_bytes(shape) / bytes_per_sample < 1.8


@pytest.mark.parametrize('shape', [(1,), (2,), (2, 2), (2, 9), (1, 4, 4), (2, 2, 2), (2, 8, 8), (3, 2, 2)], ids=str)
def test_bfloat16_convolution_matches_float32_output_and_gradient(shape):
    layer = build_convolution(len(shape), 16, 16)
    x, output_gradient = torch.randn(8, 16, *shape), torch.randn(8, 16, *shape)
    expected = getattr(torch.nn.functional, f'conv{len(shape)}d')(x, layer.weight, layer.bias, padding=1)
    with torch.autocast('cpu', torch.bfloat16): actual = layer(x)
    expected_gradient, gradient = (torch.autograd.grad(y, layer.weight, output_gradient)[0] for y in (expected, actual))
    assert get_max_error(expected, actual) < .05
    assert get_max_error(expected_gradient, gradient) < .02 * expected_gradient.abs().max()


def test_unet_width_above_limit_raises():
    with pytest.raises(ValueError, match='limit'): fd.Unet(10**6)
