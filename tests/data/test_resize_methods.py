"Transparency is kept, and images of another aspect ratio are padded or cropped."
from pathlib import Path

import numpy as np
import pytest
from fastai.vision.all import FlipItem
from helpers import make_images, read_image, save_images
from PIL import Image

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.data.sources import read_source

Loaders = fd.DiffusionDataLoaders
# A bar of 8x2 with red ends, on a transparent background of 8x4.
SPRITE = np.zeros((4, 8, 4), np.uint8)
SPRITE[1:3], SPRITE[1:3, [0, -1]] = (0, 0, 255, 255), (255, 0, 0, 255)
PADDED = np.pad(SPRITE, [(2, 2), (0, 0), (0, 0)]).transpose(2, 0, 1)


def save_array(pixels, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize('options', [{}, dict(size=8), dict(size=8, item_tfms=FlipItem(0))])
def test_sprites_keep_alpha_and_are_padded(options, recwarn):
    save_array(SPRITE, 'data/a.png'), save_array(SPRITE[1:], 'data/b.png')
    x = Loaders.from_folder('data', **options).train_ds.x
    assert x.shape == (2, 4, 8, 8)
    assert (x[0] == PADDED).all()
    assert not recwarn


def test_transparency_is_detected_in_any_file_and_mode():
    save_images(make_images(40, 3), Path('data'))
    Image.new('RGBA', (8, 8), 'red').save('data/opaque.png')
    assert read_source('data', size=8).x.shape[1] == 3
    for image, options in (Image.new('P', (8, 8)), dict(transparency=0)), (Image.new('LA', (8, 8), (9, 0)), {}):
        image.save('data/z.png', **options)
        alpha = read_source('data', size=8).x[:, 3]
        assert alpha[:-1].min() == 255
        assert alpha[-1].max() == 0


def test_rgb_sprites_are_padded_with_white():
    save_array(SPRITE, 'data/a.png')
    expected = np.where(PADDED[3] == 0, 255, PADDED[:3])
    assert (read_source('data', size=8, channels=3).x[0] == expected).all()
    assert (fd.load_pixels('data/a.png', size=8).numpy() == expected).all()


def resize_opaque_image(size, method):
    "`SPRITE` without alpha, read from a directory that also holds a square image."
    save_array(SPRITE[..., :3], 'data/a.png'), save_array(SPRITE[:, :4, :3], 'data/square.png')
    return Loaders.from_folder('data', size, resize_method=method).train_ds.x[0]


def test_explicit_resize_method_does_not_warn(recwarn):
    assert (resize_opaque_image(8, 'pad') == PADDED[:3]).all()
    assert not resize_opaque_image(4, 'crop')[0].any()
    assert resize_opaque_image(4, 'squish')[0, 1:3, [0, -1]].min() > 100
    assert not [each for each in recwarn if each.category is UserWarning]


def test_opaque_images_are_cropped_by_default_with_warning():
    with pytest.warns(UserWarning, match='Center-cropped 1 of 2 images to 4x4.*a.png.*--resize-method'):
        assert (resize_opaque_image(4, None) == SPRITE[:, 2:6, :3].transpose(2, 0, 1)).all()


def test_unknown_resize_method_raises():
    with pytest.raises(ValueError, match='choose from crop, pad, squish'): resize_opaque_image(4, 'stretch')


def test_arrays_are_resized_like_files():
    read = lambda x, **options: Loaders.from_arrays(x[None], size=8, channels_last=True, **options).train_ds.x[0]
    assert (read(SPRITE) == PADDED).all()
    assert (read(SPRITE[..., :3], resize_method='pad') == PADDED[:3]).all()
    with pytest.warns(UserWarning, match='Center-cropped 1 of 1'): read(SPRITE[..., :3])


@pytest.mark.filterwarnings('ignore:Center-cropped')
def test_paired_image_is_resized_like_target():
    for name, target in ('sprite', SPRITE), ('photo', SPRITE[..., :3]):
        save_array(target, f'data/{name}.png'), save_array(SPRITE[..., 0], f'red/{name}.png')
    dataset = Loaders.from_folder('data', 8, cond='red').train_ds
    assert (dataset.cond[:, 0] == dataset.x[:, 0]).all()
    assert dataset.x[:, 0].max(axis=(1, 2)).tolist() == [0, 255]


def test_command_line_keeps_alpha():
    save_array(SPRITE, 'sprites/a.png')
    assert main('train sprites --size 8 --epochs 1 --out model'.split()) == 0
    assert main('sample model --n 1 --steps 2 --out new'.split()) == 0
    assert read_image('new/00000.png').mode == 'RGBA'


def test_resize_method_flag_silences_crop_warning(recwarn):
    save_array(SPRITE[..., :3], 'photos/a.png')
    count_crop_warnings = lambda: sum('Center-cropped' in str(warning.message) for warning in recwarn)
    assert main('train photos --size 8 --epochs 1 --out padded --resize-method pad'.split()) == 0
    assert count_crop_warnings() == 0
    assert main('train photos --size 8 --epochs 1 --out cropped'.split()) == 0
    assert count_crop_warnings() == 1
