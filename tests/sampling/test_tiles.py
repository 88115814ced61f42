"Editing uses the same sampler at every image size."
import pytest
import torch
from helpers import get_max_error, make_images, make_oracle_sampler, make_unet_sampler, randomize_zeros

import fastdiffusion.all as fd


@pytest.mark.parametrize('edit', [
    lambda sampler, x: sampler.img2img(x, 1., seed=0), lambda sampler, x: sampler.predict(x[0], seed=0),
    lambda sampler, x: sampler.inpaint(x, torch.ones(x.shape[2:]), seed=0)], ids=['img2img', 'predict', 'inpaint'])
def test_high_frequency_noise_does_not_depend_on_size(edit):
    "The data's native noise is below the model's sigma_min, so only the reversible sampler would reproduce it."
    sampler = make_oracle_sampler(std=.03, shape=(1, 32, 32), space=fd.Space(), lowest_noise=.12,
                                  reversible_solver='unipc',
                                  sampling_function=fd.DPMSolver_P_Sampling(n_steps=12, eta=1.))
    gray = torch.full((1, 1, 32, 34), 128, dtype=torch.uint8)
    native, tiled = (fd.plain(edit(sampler, gray[..., :width])).float().std() for width in (32, 34))
    assert tiled < 1.1 * native


@pytest.mark.parametrize('width', [8, 11])
@pytest.mark.parametrize('strength', [0, .5])
def test_img2img_returns_n_variations_of_one_image(width, strength):
    variations = make_unet_sampler().img2img(make_images(1, 1, 8, width), strength, n=4, steps=2, seed=0)
    assert variations.shape == (4, 1, 8, width)
    assert (get_max_error(variations[0], variations[1]) > 0) == (strength > 0)


class Silhouette(fd.Condition):
    "A user's condition with the role of a paired image."
    role = 'image'
    def encode(self, values): return torch.as_tensor(values).float()
    def not_given(self): return torch.zeros(1, 8, 8)
    def size(self, space, shape): return 1


def test_editing_accepts_custom_image_condition():
    network = randomize_zeros(fd.Unet(8, 1, (1,), cond_channels=1))
    sampler = fd.Diffusion_P_Sampler(network, space=fd.Space(), shape=(1, 8, 8), conditions=dict(outline=Silhouette()))
    first, second = (sampler.img2img(make_images(1), outline=torch.full((1, 1, 8, 8), value), steps=2, seed=0)
                     for value in (0., 1.))
    assert get_max_error(first, second) > 0
