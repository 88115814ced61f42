"Mask files, in each way that an image editor saves them."

import numpy as np
import pytest
from helpers import make_unet_sampler
from PIL import Image

import fastdiffusion.all as fd
from fastdiffusion.cli import main

RIGHT_HALF = np.tile(np.arange(8) > 3, (8, 1))


def paint_mask(color, background=(0, 0, 0, 0)):
    return np.where(RIGHT_HALF[..., None], color, background).astype(np.uint8)


@pytest.mark.parametrize('mask', [
    RIGHT_HALF, RIGHT_HALF.astype(np.uint8), RIGHT_HALF.astype(np.uint16), RIGHT_HALF * np.uint8(255),
    paint_mask((255, 255, 255, 255)), paint_mask((255, 255, 255, 255), (255, 255, 255, 0)),
    paint_mask((255, 0, 0, 100)), paint_mask((0, 0, 255), (0, 0, 0))])
def test_edit_changes_only_masked_region(mask):
    make_unet_sampler().save_pretrained('model')
    Image.fromarray(mask).save('mask.png')
    Image.new('L', (8, 8), 3).save('a.png')
    assert main('edit model a.png --mask mask.png --steps 2 --out o'.split()) == 0
    changed = fd.load_pixels('o/00000.png')[0].numpy() != 3
    assert not changed[~RIGHT_HALF].any()
    assert changed[RIGHT_HALF].mean() > .9


@pytest.mark.parametrize('mask, message', [
    (paint_mask((0, 0, 0, 255)), 'Cannot tell'), (RIGHT_HALF & False, 'marks nothing')])
def test_ambiguous_or_empty_mask_raises(mask, message):
    Image.fromarray(mask).save('mask.png')
    with pytest.raises(ValueError, match=message): fd.load_mask('mask.png')
