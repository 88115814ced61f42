"Training and sampling diffusers' `UNet2DModel`."
import pytest
import torch
from helpers import get_max_error, make_images, make_stock_learner, make_unet2d, randomize_zeros

import fastdiffusion.all as fd


@pytest.mark.parametrize('fast', [False, True])
def test_unet2d_trains_in_stock_learner(image_directory, fast):
    learn = make_stock_learner(image_directory, make_unet2d(3))
    if fast: learn.to_fast()
    learn.fit(3, 3e-3)
    assert learn.recorder.losses[-1] < learn.recorder.losses[0]
    learn.show_results(max_n=2)


def test_gradient_checkpointing_gives_same_weights():
    def train(checkpointing):
        torch.manual_seed(0)
        net = make_unet2d(down_block_types=['AttnDownBlock2D'] * 2, up_block_types=['AttnUpBlock2D'] * 2)
        dls = fd.DiffusionDataLoaders.from_arrays(make_images(16), bs=8, device='cpu')
        fd.diffusion_learner(dls, net, dtype=torch.bfloat16, checkpointing=checkpointing).fit(1)
        return net.conv_in.weight
    assert get_max_error(train(True), train(False)) < 1e-5


def create_labeled_loaders(): return fd.DiffusionDataLoaders.from_arrays(make_images(16), [0, 1] * 8, bs=8)


def test_labels_without_class_embedding_raise():
    with pytest.raises(ValueError, match='num_class_embeds=3'):
        fd.diffusion_learner(create_labeled_loaders(), make_unet2d())


def test_zero_guidance_equals_null_label():
    learn = fd.diffusion_learner(create_labeled_loaders(), randomize_zeros(make_unet2d(num_class_embeds=3)))
    learn.fit(1)
    assert get_max_error(learn.sample(2, label=1, guidance=0, seed=0), learn.sample(2, seed=0)) == 0
