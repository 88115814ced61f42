"The conversion of arrays to images, by their range of values."

import numpy as np
import pytest
import torch
from helpers import make_images
from PIL import Image

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.data.arrays import as_images
from fastdiffusion.data.sources import read_source


@pytest.mark.parametrize('low, high', [(-.02, .02), (0, .02), (.5, .52), (-1e-6, 1e-6)])
def test_narrow_range_floats_are_not_quantized(low, high):
    x = np.random.default_rng(0).uniform(low, high, (8, 1, 8, 8)).astype(np.float32)
    assert (as_images(x) == x).all()


def test_dark_float_images_convert_to_uint8():
    dark = (make_images(8) // 20).numpy()
    assert (as_images(dark / 255) == dark).all()


def test_no_pixels_flag_keeps_floats():
    np.save('x.npy', make_images(8, 3, 3, 3).numpy() / 255)
    assert main('train x.npy --epochs 1 --out o --no-pixels --no-channels-last'.split()) == 0
    assert fd.load_sampler('o').sample(1).dtype == torch.float32


def test_binary_images_scale_to_255(tmp_path):
    binary = (make_images(3) > 128).byte().numpy()
    for i, image in enumerate(binary): Image.fromarray(image[0]).save(f'{i}.png')
    assert (as_images(binary) == binary * 255).all()
    assert (read_source(tmp_path).x == binary * 255).all()
    assert binary.max() == 1
