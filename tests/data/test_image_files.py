"Reading image files and directories of them."
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import get_max_error, make_images, save_images
from PIL import Image

import fastdiffusion.all as fd
from fastdiffusion.data import images
from fastdiffusion.data.sources import read_source

Loaders = fd.DiffusionDataLoaders
COLOR = make_images(1, 3, 24, 32)[0]
IMAGE = Image.fromarray(COLOR.permute(1, 2, 0).numpy())
GRAY = torch.tensor(np.array(IMAGE.convert('L')))[None]


@pytest.mark.parametrize('mode, name, tolerance', [
    ('RGB', 'a.png', 0), ('RGBA', 'a.png', 0), ('RGB', 'A.JPG', 8), ('CMYK', 'a.jpeg', 8), ('CMYK', 'a.tiff', 0),
    ('RGB', 'a.bmp', 0), ('RGB', 'a.webp', 12), ('P', 'a.png', 16), ('P', 'a.gif', 16), ('L', 'a.png', 0),
    ('LA', '猫 a.png', 0)])
def test_modes_and_formats_decode(tmp_path, mode, name, tolerance):
    options = {} if 'tiff' in name else dict(quality=98, subsampling=0)
    (IMAGE.quantize() if mode == 'P' else IMAGE.convert(mode)).save(tmp_path / name, **options)
    expected, actual = GRAY if mode[0] == 'L' else COLOR, read_source(tmp_path).x
    assert actual.shape[1:] == expected.shape
    assert get_max_error(torch.tensor(actual[0]), expected) <= tolerance


@pytest.mark.parametrize('name', ['a.png', 'a.tif'])
def test_16_bit_images_are_scaled_to_uint8(name):
    Image.fromarray(GRAY[0].numpy().astype(np.uint16) * 257).save(name)
    assert get_max_error(fd.load_pixels(name), GRAY) == 0


@pytest.mark.parametrize('channels, expected', [(None, [127, 127, 255]), (4, [0, 0, 255, 128])])
def test_alpha_is_composited_on_white_unless_requested(channels, expected):
    Image.new('RGBA', (2, 2), (0, 0, 255, 128)).save('a.png')
    assert fd.load_pixels('a.png', channels=channels)[:, 0, 0].tolist() == expected


@pytest.mark.filterwarnings('ignore:1 of 1 images use few of their 16 bits')
def test_transparent_color_key_becomes_white():
    Image.new('P', (2, 2)).save('palette.png', transparency=0)
    Image.fromarray(np.array([[0, 257]], np.uint16)).save('16bit.png', transparency=0)
    assert fd.load_pixels('palette.png').min() == 255
    assert fd.load_pixels('16bit.png').flatten().tolist() == [255, 1]


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    IMAGE.rotate(90, expand=True).save('rotated.png', exif=exif)
    IMAGE.save('upright.png')
    assert get_max_error(torch.tensor(read_source(tmp_path).x), COLOR) == 0


def test_grayscale_stored_as_rgb_has_one_channel(tmp_path):
    for mode in 'L', 'RGB', 'P': IMAGE.convert('L').convert(mode).save(f'{mode}.png')
    assert read_source(tmp_path).x.shape == (3, 1, 24, 32)


@pytest.mark.filterwarnings('ignore:Skipped 1 file|Center-cropped')
def test_symlinks_are_followed_once_and_system_files_ignored(tmp_path):
    root = tmp_path / 'data'
    save_images(make_images(2, 3, 20, 50), root / 'outer' / 'inner')
    (root / 'link').symlink_to(save_images(make_images(1, 1, 30, 20), tmp_path / 'elsewhere'))
    (root / 'outer' / 'loop').symlink_to(root)
    (root / '__MACOSX').mkdir()
    for name in '._a.jpg', '__MACOSX/a.jpg', 'a.svg', 'Thumbs.db': (root / name).write_text('not an image')
    assert read_source(root).x.shape == (3, 3, 20, 20)


@pytest.fixture
def partly_corrupt(tmp_path):
    "A directory with two images in `good` and three unreadable files in `bad`."
    save_images(make_images(2, 3, 32, 32), tmp_path / 'good')
    (bad := tmp_path / 'bad').mkdir()
    (bad / 'truncated.png').write_bytes((tmp_path / 'good' / '000.png').read_bytes()[:200])
    (bad / 'empty.jpg').touch()
    (bad / 'dangling.png').symlink_to('missing')
    return tmp_path


def test_error_lists_unreadable_files(partly_corrupt):
    with pytest.raises(ValueError, match=r'(?s)3 of 5.*dangling.png.*empty.jpg.*truncated.png'):
        Loaders.from_folder(partly_corrupt)


def test_skip_bad_drops_unreadable_files_and_their_labels(partly_corrupt):
    with pytest.warns(UserWarning, match='Skipped 3 of 5'):
        actual = read_source(partly_corrupt, labels=True, skip_bad=True)
    assert actual.labels == ['good', 'good']
    assert get_max_error(torch.tensor(actual.x), make_images(2, 3, 32, 32)) == 0


def test_color_and_errors_are_detected_after_the_first_headers(tmp_path):
    save_images(make_images(40), tmp_path / 'a'), save_images(make_images(40, 3), tmp_path / 'b')
    (tmp_path / 'b' / 'last.png').touch()
    with pytest.warns(UserWarning, match='Skipped 1 of 81'): actual = read_source(tmp_path, size=8, skip_bad=True)
    assert get_max_error(torch.tensor(actual.x),
                         torch.cat([make_images(40).expand(-1, 3, -1, -1), make_images(40, 3)])) == 0


def test_empty_directory_raises(tmp_path):
    with pytest.raises(ValueError, match=f'no images in {tmp_path}'): Loaders.from_folder(tmp_path)


@pytest.mark.parametrize('size', [0, 5000, (3, 4, 5)])
def test_invalid_size_raises(tmp_path, size):
    IMAGE.save('a.png')
    with pytest.raises(ValueError, match='size must be'): Loaders.from_folder(tmp_path, size)


def test_image_above_pixel_limit_raises(monkeypatch):
    IMAGE.save('a.png')
    monkeypatch.setattr(Image, 'MAX_IMAGE_PIXELS', 100)
    with pytest.raises(ValueError, match='a.png.*exceeds limit'): fd.load_pixels('a.png')


def test_large_data_is_memory_mapped_without_a_persistent_cache(tmp_path, monkeypatch):
    directory = save_images(make_images(8, 3), tmp_path / 'data')
    expected = Loaders.from_folder(directory).one_batch()
    monkeypatch.setattr(images, 'IN_MEMORY_BYTES', 0)
    monkeypatch.setattr(images, 'CACHE_DIR', tmp_path / 'cache')
    dls = Loaders.from_folder(directory)
    assert isinstance(dls.train_ds.x, np.memmap)
    assert get_max_error(dls.one_batch().x, expected.x) == 0
    save_images(make_images(8, 3, seed=1), directory)
    assert get_max_error(torch.tensor(Loaders.from_folder(directory).train_ds.x), make_images(8, 3, seed=1)) == 0
    assert not list((tmp_path / 'cache').iterdir())


def test_paired_directories_match_by_file_name():
    save_images(make_images(3, 3), Path('target')), save_images(make_images(3, seed=1), Path('sketch'))
    assert get_max_error(torch.tensor(Loaders.from_folder('target', cond='sketch').train_ds.cond),
                         make_images(3, seed=1)) == 0


def test_unpaired_image_raises():
    save_images(make_images(3, 3), Path('target')), save_images(make_images(2, seed=1), Path('sketch'))
    with pytest.raises(ValueError, match='002.png'): Loaders.from_folder('target', cond='sketch')
