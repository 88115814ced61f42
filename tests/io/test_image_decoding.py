"Color spaces, bit depths and file formats decode as an image viewer displays them."
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from fastai.vision.all import DataBlock, get_image_files
from helpers import get_max_error, make_images, run_failing, run_python
from PIL import Image, ImageCms, PngImagePlugin

import fastdiffusion.all as fd
from fastdiffusion.data.arrays import as_images
from fastdiffusion.data.sources import read_source

RGB_IMAGE = make_images(1, 3, 24, 32)[0].permute(1, 2, 0).numpy()
# For each color space, its published matrices from linear RGB to D50 XYZ (as in an ICC profile) and to linear sRGB.
COLOR_SPACES = dict(
    p3=([[.51512, .29198, .15710], [.24120, .69225, .06657], [-.00105, .04189, .78407]],
        [[1.2249, -.2247, 0], [-.0420, 1.0419, 0], [-.0197, -.0786, 1.0979]]),
    adobe=([[.60974, .20528, .14919], [.31111, .62567, .06322], [.01947, .06087, .74457]],
           [[1.3982, -.3982, 0], [0, 1, 0], [0, -.0429, 1.0429]]))


def build_profile(primaries, gamma):
    "A minimal ICC profile, which is grayscale if `primaries` is None."
    xyz = lambda values: b'XYZ \0\0\0\0' + struct.pack('>3i', *(round(v * 65536) for v in values))
    curve, white = b'curv\0\0\0\0' + struct.pack('>IH2x', 1, round(gamma * 256)), xyz([.9642, 1, .8249])
    tags = {b'wtpt': white} | ({b'kTRC': curve} if primaries is None else {
        letter + tag: data for letter, column in zip((b'r', b'g', b'b'), np.transpose(primaries), strict=True)
        for tag, data in ((b'XYZ', xyz(column)), (b'TRC', curve))})
    table, body, start = struct.pack('>I', len(tags)), b'', 132 + 12 * len(tags)
    for name, data in tags.items():
        table, body = table + name + struct.pack('>2I', start + len(body), len(data)), body + data
    header = struct.pack('>I4xI', start + len(body), 0x02100000) + (b'mntrRGB XYZ ' if primaries else b'mntrGRAYXYZ ')
    return ((header.ljust(36, b'\0') + b'acsp').ljust(68, b'\0') + white[8:]).ljust(128, b'\0') + table + body


def encode_srgb(linear):
    linear = linear.clip(0, 1)
    return torch.tensor(255 * np.where(linear < .0031308, 12.92 * linear, 1.055 * linear**(1 / 2.4) - .055))


def read_pixels(file, **options): return fd.load_pixels(file, **options).permute(1, 2, 0)


def save_heic(image, name, **options): pillow_heif.from_pillow(image).save(name, quality=-1, chroma=444, **options)


@pytest.mark.parametrize('space', COLOR_SPACES)
@pytest.mark.parametrize('name, mode', [('a.png', 'RGB'), ('a.png', 'RGBA'), ('a.tif', 'RGB'), ('a.webp', 'RGB')])
def test_icc_profile_is_converted_to_srgb(space, name, mode):
    primaries, matrix = COLOR_SPACES[space]
    Image.fromarray(RGB_IMAGE).convert(mode).save(name, icc_profile=build_profile(primaries, 2.2), lossless=True)
    expected = encode_srgb((RGB_IMAGE / 255)**2.2 @ np.transpose(matrix))
    assert get_max_error(read_pixels(name), expected) <= 2
    assert get_max_error(torch.tensor(RGB_IMAGE), expected) > 20


def test_gray_profile_and_gamma_are_converted_to_srgb():
    gray, chunks = RGB_IMAGE[..., 0], PngImagePlugin.PngInfo()
    chunks.add(b'gAMA', struct.pack('>I', 100_000))
    Image.fromarray(gray).save('profile.png', icc_profile=build_profile(None, 1.))
    Image.fromarray(gray).save('gamma.png', pnginfo=chunks)
    for name in 'profile.png', 'gamma.png':
        assert get_max_error(read_pixels(name)[..., 0], encode_srgb(gray / 255)) <= 1.5


@pytest.mark.parametrize('profile', [
    ImageCms.ImageCmsProfile(ImageCms.createProfile('sRGB')).tobytes(), b'junk', build_profile(None, 1.)],
    ids=['sRGB', 'corrupt', 'other channels'])
def test_identity_or_unusable_profile_is_ignored(profile):
    Image.fromarray(RGB_IMAGE).save('same.png', icc_profile=profile)
    assert get_max_error(read_pixels('same.png'), torch.tensor(RGB_IMAGE)) == 0


def test_heic_profile_and_primaries_are_converted_to_srgb():
    primaries, matrix = COLOR_SPACES['p3']
    save_heic(Image.fromarray(RGB_IMAGE), 'profile.heic', icc_profile=build_profile(primaries, 2.2))
    save_heic(Image.fromarray(RGB_IMAGE), 'primaries.heic', color_primaries=12)
    for name in 'profile.heic', 'primaries.heic':
        assert (read_pixels(name) - encode_srgb((RGB_IMAGE / 255)**2.2 @ np.transpose(matrix))).abs().mean() < 2.5


def test_reading_heic_registers_no_decoder():
    save_heic(Image.fromarray(RGB_IMAGE), 'phone.jpg')
    output = run_python("""import sys, fastdiffusion.all as fd
from PIL import Image
print([name for name in sys.modules if 'heif' in name], *fd.load_pixels('phone.jpg').shape, 'HEIF' in Image.OPEN)""")
    assert output.strip() == '[] 3 24 32 False'


def test_missing_heic_extra_reports_install_command(monkeypatch):
    save_heic(Image.fromarray(RGB_IMAGE), 'a.heic')
    Image.fromarray(RGB_IMAGE).save('b.png')
    monkeypatch.setitem(sys.modules, 'pillow_heif', None)
    error = run_failing('train . --out model --skip-bad')
    assert 'a.heic' in error
    assert 'pip install ".[heic]"' in error


def test_heic_above_pixel_limit_raises(monkeypatch):
    save_heic(Image.fromarray(RGB_IMAGE), 'a.heic')
    monkeypatch.setattr(Image, 'MAX_IMAGE_PIXELS', 100)
    with pytest.raises(ValueError, match='a.heic.*exceeds limit'): read_pixels('a.heic')


def test_supported_formats_load_and_others_warn(tmp_path):
    image = Image.fromarray(RGB_IMAGE)
    save_heic(image, 'a.HEIC')
    for name in 'b.tga', 'c.jp2', 'd.png': image.save(name)
    for name in 'e.cr2', 'f.cr2', 'g.txt': Path(name).touch()
    with pytest.warns(UserWarning, match='Skipped 3 files.*2 .cr2, 1 .txt'): actual = read_source(tmp_path).x
    assert len(actual) == 4
    assert get_max_error(torch.tensor(actual), torch.tensor(RGB_IMAGE).permute(2, 0, 1)) <= 2


def test_multipage_file_warns(tmp_path):
    Image.fromarray(RGB_IMAGE).save('stack.tif', save_all=True, append_images=[Image.fromarray(255 - RGB_IMAGE)])
    with pytest.warns(UserWarning, match='1 of 1 images have several frames'): read_source(tmp_path)


def save_png_16(values, name):
    chunk = lambda kind, data: struct.pack('>I', len(data)) + kind + data + struct.pack('>I', zlib.crc32(kind + data))
    header = struct.pack('>2I5B', values.shape[1], values.shape[0], 16, 2 if values.ndim == 3 else 0, 0, 0, 0)
    rows = zlib.compress(b''.join(b'\0' + row.astype('>u2').tobytes() for row in values))
    Path(name).write_bytes(b'\x89PNG\r\n\x1a\n' + chunk(b'IHDR', header) + chunk(b'IDAT', rows) + chunk(b'IEND', b''))


def save_tiff(values, name, bits=16, photometric=1):
    data = (values.astype('<u2').tobytes() if bits == 16 else
            np.packbits(np.unpackbits(values.astype('>u2').view(np.uint8)).reshape(-1, 16)[:, 4:]).tobytes())
    tags = {256: values.shape[1], 257: len(values), 258: bits, 259: 1, 262: photometric, 273: 8,
            277: values[0, 0].size, 278: len(values), 279: len(data)}
    entries = b''.join(struct.pack('<2HIH2x', tag, 3, 1, value) for tag, value in tags.items())
    Path(name).write_bytes(b'II*\0' + struct.pack('<I', 8 + len(data)) + data + struct.pack('<H', len(tags)) + entries
                           + bytes(4))


@pytest.mark.parametrize('bits', [10, 12, 16])
@pytest.mark.parametrize('kind', ['gray png', 'color png', 'color tif', 'inverted tif', 'array'])
def test_white_level_is_shared_by_data_set(tmp_path, bits, kind):
    bright = RGB_IMAGE if 'color' in kind else RGB_IMAGE[..., 0]
    images, white = np.stack([bright // 20, np.where(bright == bright.max(), 255, bright)]), 2**bits - 1
    stored = (images / 255 * white).round().astype(np.uint16)
    for i, values in enumerate(stored):
        if 'png' in kind: save_png_16(values, f'{i}.png')
        elif kind == 'color tif': save_tiff(values, f'{i}.tif', photometric=2)
        else: save_tiff(white - values, f'{i}.tif', photometric=0)
    actual = as_images(stored) if kind == 'array' else read_source(tmp_path).x
    assert (actual.transpose(0, 2, 3, 1).squeeze() == images).all()


GRAY = RGB_IMAGE[..., 0]
GRAY_12_BIT = (GRAY / 255 * 4095).round().astype(np.uint16)


def test_12_bit_tiff_is_scaled_by_its_header():
    save_tiff(GRAY_12_BIT, 'packed.tif', bits=12)
    assert (read_pixels('packed.tif')[..., 0].numpy() == GRAY).all()


def test_single_12_bit_png_needs_white_level():
    save_png_16(GRAY_12_BIT, 'a.png')
    with pytest.warns(UserWarning, match='white=4095'): fd.load_pixels('a.png')
    assert (read_pixels('a.png', white=4095)[..., 0].numpy() == GRAY).all()


def test_pixels_block_finds_white_level():
    Path('d').mkdir()
    for i in range(3): save_png_16(GRAY_12_BIT, f'd/{i}.png')
    data = DataBlock(fd.PixelsBlock(channels=1), get_items=get_image_files).datasets('d')
    assert get_max_error(data[0][0][0], torch.tensor(GRAY)) == 0


def test_white_sprites_without_alpha_raise(tmp_path):
    sprites = np.full((2, 8, 8, 4), 255, np.uint8)
    sprites[:, :4, :, 3] = 0
    for i, sprite in enumerate(sprites): Image.fromarray(sprite).save(f'{i}.png')
    for read_rgb in lambda: read_source(tmp_path, channels=3), lambda: as_images(sprites, channels=3):
        with pytest.raises(ValueError, match='white on a transparent.*channels=4'): read_rgb()
    assert (read_source(tmp_path).x == sprites.transpose(0, 3, 1, 2)).all()
