"Sampling and editing with inputs of any size and type."
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    get_max_error,
    make_images,
    make_unet_sampler,
)
from PIL import Image
from torchvision.transforms.functional import to_pil_image

import fastdiffusion.all as fd


class Copier(torch.nn.Linear):
    "Predicts its condition, plus an offset that depends on the tile."
    def forward(self, x, t, cond): return cond + self.bias * x.mean((1, 2, 3), keepdim=True).sign()


def create_copier(offset=0.):
    net = Copier(1, 1)
    net.bias.data.fill_(offset)
    return fd.Diffusion_P_Sampler(net, q=fd.DDPM_Q_Sampling(True, 'cosine'), space=fd.Space(), shape=(3, 16, 16),
                                  cond_shape=(3, 8, 8), dtype=torch.float32)


@pytest.mark.parametrize('size', [(5, 3), (8, 9), (61, 40)])
def test_tiled_output_matches_expected_image(size):
    small = make_images(1, 3, *size)
    expected = F.interpolate(small.float(), scale_factor=2, mode='bicubic')
    assert get_max_error(create_copier().sample(cond=small, steps=1), expected) <= 3


def test_differing_tiles_blend_without_seam():
    gray = torch.full((3, 40, 40), 128, dtype=torch.uint8)
    out = fd.plain(create_copier(offset=.1).predict(gray, steps=1, seed=0)).float()
    assert out.max() - out.min() > 20
    assert max(out.diff(dim=axis).abs().max() for axis in (1, 2)) < 10


def test_editing_methods_accept_path_pil_image_or_tensor():
    sampler, image, mask = make_unet_sampler(3), make_images(1, 3)[0], torch.eye(8).bool()
    to_pil_image(image).save('a.png'), to_pil_image(mask.byte() * 255).save('mask.png')
    def run_methods(item, mask):
        options = dict(seed=0, steps=2)
        return (sampler.img2img(item, **options), sampler.inpaint(item, mask, **options), sampler.invert(item, steps=2),
                sampler.interpolate(item, 1, n=2, **options), sampler.predict(item, **options),
                create_copier().sample(cond=item, steps=1))
    for inputs in ('a.png', 'mask.png'), (Path('a.png'), mask.numpy()), (Image.open('a.png'), Image.open('mask.png')):
        assert all(get_max_error(a, b) == 0 for a,
                   b in zip(run_methods(*inputs), run_methods(image, mask), strict=True))
    with pytest.raises(ValueError, match='Cannot read lost.png'): sampler.img2img('lost.png')


def test_inpainting_at_any_size_keeps_unmasked_pixels():
    image, mask = make_images(1, 1, 19, 30), torch.arange(30) > 20
    filled = make_unet_sampler().inpaint(image, mask, steps=4, seed=0)
    assert get_max_error(filled[..., :21], image[..., :21]) == 0
    assert get_max_error(filled, image) > 20


def test_seed_list_matches_single_seeds_at_any_size():
    sample = partial(make_unet_sampler().sample, size=(6, 10), solver='ddpm', steps=3)
    samples = sample(seed=[7, 3])
    assert samples.shape == (2, 1, 6, 10)
    assert get_max_error(samples[1], sample(1, seed=3)[0]) <= 1


def test_samples_save_as_numbered_files():
    samples = make_unet_sampler().sample(2, size=(6, 10), steps=3)
    samples.save('out')
    assert get_max_error(fd.load_pixels('out/00001.png'), samples[1]) == 0
    assert samples.to_pil()[0].size == (10, 6)
    samples[0].save('out', overwrite=True)
    assert sorted(file.name for file in Path('out').glob('*.png')) == ['00000.png']


@pytest.mark.parametrize('size, message', [(0, 'above 0'), ((1, 2, 3), '2 integers'), (10**6, 'GiB')])
def test_invalid_size_raises(size, message):
    with pytest.raises(ValueError, match=message): make_unet_sampler().sample(1, size=size)
