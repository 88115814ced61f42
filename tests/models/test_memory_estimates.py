"The adapters' estimates against what autograd stores."

import pytest
import torch
from helpers import make_unet2d

import fastdiffusion.all as fd
from fastdiffusion.models.adapters import get_adapter


@pytest.mark.parametrize('make, size', [
    (lambda: fd.Unet(32, norm=False), 32), (lambda: fd.Unet(64, 3, (1, 2, 2), 1, 2, 2, .1), 48),
    pytest.param(lambda: fd.load_sampler('google/ddpm-cifar10-32').model, 32, marks=pytest.mark.download),
    (lambda: make_unet2d(3, block_out_channels=(32, 64), up_block_types=['AttnUpBlock2D', 'UpBlock2D'],
                         down_block_types=['DownBlock2D', 'AttnDownBlock2D']), 64)])
def test_memory_estimate_matches_saved_tensors(make, size):
    net, saved_tensors = make().train(), {}
    def record_tensor(tensor):
        if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
            saved_tensors[tensor.untyped_storage().data_ptr()] = tensor
    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda _: None):
        net(torch.randn(2, 3, size, size), torch.ones(2))
    measured = sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors.values()) / 2
    assert .8 < get_adapter(net).estimate_training_bytes((3, size, size)) / measured < 1.6
