"img2img, inpainting, inversion and interpolation."
import pytest
import torch
from helpers import get_max_error, make_images, make_oracle_sampler, make_stock_learner, make_unet_sampler

import fastdiffusion.all as fd
from fastdiffusion.sampling.multistep import SOLVERS

PROCESSES = [('linear', 'eps'), ('cosine', 'v'), ('flow', 'flow'), ('edm', 'edm'), ('sigmoid', 'x0')]
STOCHASTIC_SOLVERS = [name for name, create in SOLVERS.items() if create().stochastic]


@pytest.fixture(params=PROCESSES, ids='-'.join)
def sampler(request): return make_oracle_sampler(0., .4, *request.param, space=fd.Space())


@pytest.mark.parametrize('solver', SOLVERS)
def test_img2img_strength_ranges_from_identity_to_new_sample(sampler, solver):
    images, options = make_images(2), dict(solver=solver, seed=0, steps=12)
    assert get_max_error(sampler.img2img(images, 0, **options), images) == 0
    assert (fd.plain(sampler.img2img(images, .01, **options)).float() - images).abs().mean() < 14
    assert get_max_error(sampler.img2img(images, 1, **options), sampler.sample(2, **options)) == 0


@pytest.mark.parametrize('solver', SOLVERS)
def test_inpainting_regenerates_only_masked_pixels(sampler, solver):
    images, options = make_images(2), dict(solver=solver, seed=0, steps=12)
    samples, mask = fd.plain(sampler.sample(2, **options)), torch.rand(2, 1, 8, 8) < .5
    assert get_max_error(sampler.inpaint(images, mask & False, **options), images) == 0
    assert get_max_error(sampler.inpaint(images, mask | True, **options), samples) == 0
    assert get_max_error(sampler.inpaint(images, mask, **options), torch.where(mask, samples, images)) == 0


@pytest.mark.parametrize('solver', [name for name in SOLVERS if name not in STOCHASTIC_SOLVERS])
def test_inverted_noise_reconstructs_images(sampler, solver):
    images, options = make_images(2), dict(solver=solver, seed=0, steps=200)
    assert get_max_error(sampler.sample(noise=sampler.invert(images, **options), **options), images) <= 6


@pytest.mark.parametrize('solver', STOCHASTIC_SOLVERS)
def test_inversion_with_stochastic_solver_raises(sampler, solver):
    with pytest.raises(ValueError, match='cannot be inverted'): sampler.invert(make_images(2), solver=solver, steps=12)


def test_inpainted_region_matches_context():
    "Every image is a constant gray, so the masked region must equal the known one."
    sampler = make_oracle_sampler(space=fd.Space())
    def predict_constant_image(x, t):
        _, alpha, sigma = level = sampler.q.ns(t)
        x0 = (alpha * .25 * x.mean((2, 3), keepdim=True) / (alpha**2 * .25 + sigma**2 / 64)).expand_as(x)
        return sampler.q.target(x0, (x - alpha * x0) / sigma, level)
    sampler.model = predict_constant_image
    gray, right = torch.full((32, 1, 8, 8), 200).byte(), (torch.arange(8) > 3).expand(8, 8)
    resampled, once = ((sampler.inpaint(gray, right, seed=0, solver=solver)[..., 4:].float() - 200).abs().mean()
                       for solver in (None, 'ddim'))
    assert resampled < 2
    assert resampled < once / 5


def test_inpainting_returns_n_variations_of_one_image():
    assert len(fd.plain(make_unet_sampler().inpaint(make_images(1), torch.eye(8), n=3, steps=2)).unique(dim=0)) == 3


@pytest.mark.parametrize('edit, message', [
    (lambda sampler: sampler.invert(make_images(1, 1, 9, 9)), r'\(N, 1, 8, 8\)'),
    (lambda sampler: sampler.invert(make_images(1) / 255), 'uint8'),
    (lambda sampler: sampler.inpaint(make_images(1), torch.ones(4, 4)), r'\(8, 8\)'),
    (lambda sampler: sampler.img2img(make_images(1), 1.5), 'strength')], ids=['shape', 'dtype', 'mask', 'strength'])
def test_invalid_input_raises_with_expected_value(edit, message):
    with pytest.raises(ValueError, match=message): edit(make_unet_sampler())


def test_interpolation_reproduces_endpoints():
    sampler, images = make_oracle_sampler(space=fd.Space()), make_images(2)
    between = sampler.interpolate(*images, n=5, steps=50)
    assert len(between) == 5
    assert get_max_error(between[[0, -1]], images) <= 4


def test_stock_learner_predict_is_img2img(image_directory):
    learn, file = make_stock_learner(image_directory), image_directory / 'cat' / '000.png'
    assert get_max_error(learn.predict(file, seed=0), learn.sampler.img2img(file, seed=0)[0]) == 0
