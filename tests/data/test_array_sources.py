"Arrays, IDX files, NumPy files and named data sets."
import gzip
import struct

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_images
from hypothesis import assume, given
from hypothesis import strategies as st

import fastdiffusion.all as fd
from fastdiffusion.data import sources
from fastdiffusion.data.arrays import as_images
from fastdiffusion.data.sources import read_source
from fastdiffusion.data.tensors import fit_tensor_space

Loaders = fd.DiffusionDataLoaders
IMAGES, LABELS = make_images(3, 1, 28, 28)[:, 0].numpy(), np.array([9, 0, 9], np.uint8)


@given(st.sampled_from([1, 3, 4]), st.integers(5, 9), st.integers(5, 9), st.booleans(), st.sampled_from([
    lambda x: x, lambda x: x / 255, lambda x: x / 127.5 - 1, lambda x: x.astype(np.int64),
    lambda x: x.astype(np.float16), lambda x: x.astype(np.uint16) * 257, torch.tensor]))
def test_layout_and_value_range_are_inferred(channels, height, width, channels_last, convert):
    x = np.random.default_rng(0).integers(0, 256, (3, channels, height, width), dtype=np.uint8)
    assert (as_images(convert(x.transpose(0, 2, 3, 1) if channels_last else x)) == x).all()


@pytest.mark.parametrize('x, y, message', [
    (np.zeros((4, 8)), None, 'Expected images'), (np.zeros((0, 8, 8)), None, 'Expected images'),
    (np.full((2, 8, 8), np.nan), None, 'NaN'), (np.zeros((2, 3, 3, 3)), None, 'channels_last'),
    (np.zeros((2, 8, 8)), [1], '2 images but 1 labels')])
def test_invalid_image_array_raises(x, y, message):
    with pytest.raises(ValueError, match=message): Loaders.from_arrays(x, y)


@given(st.integers(0, 3), st.floats(-1e12, 1e12), st.floats(1e-3, 1e6), st.integers(0, 9))
def test_standardization_round_trips(spatial_ndim, mean, std, seed):
    "Channel 0 is continuous, channel 1 is integer and channel 2 is constant."
    assume(abs(mean) < 1e14 * std)  # above this, the float64 rounding error of the mean is comparable to `std`
    x = np.random.default_rng(seed).normal(mean, std, (20, 3, *[2] * spatial_ndim))
    x[:, 1], x[:, 2] = x[:, 1].round(), mean
    space = fit_tensor_space(x)
    encoded = space.encode(torch.tensor(x))
    assert encoded[:, 0].std(correction=0) == pytest.approx(1, abs=.01)
    assert not encoded[:, 2].any()
    decoded = space.decode(encoded).double().numpy()
    assert np.abs(decoded - x)[:, 0].max() < .01 * x[:, 0].std()
    assert (decoded[:, 1] % 1 == 0).all()
    assert (decoded[:, 2] == mean).all()


@pytest.mark.parametrize('x, message', [
    (pd.DataFrame(dict(area=range(9), town='Ely')), "not numeric: 'town'"),
    (pd.DataFrame(dict(area=range(9), rooms=pd.NA)).astype('Float64'), "'rooms' has 9"),
    (pd.DataFrame(np.eye(3), columns=list('abb')), "Several columns are named 'b'"),
    (np.zeros(9), 'Expected .N, F.'), (np.zeros((2,) * 6), 'Expected'), (np.zeros((0, 2)), 'Expected'),
    (np.array([[[1., 2.], [np.inf, 0.]]]), 'channel 1 has 1'), (np.ma.masked_less(np.eye(2), 1), 'column 0 has 1')])
def test_invalid_tensor_raises_with_cause(x, message):
    with pytest.raises(ValueError, match=message): Loaders.from_tensors(x)


def write_idx(directory, is_compressed=False):
    "Write `IMAGES` and `LABELS` to `directory`, as both the training and the test set."
    directory.mkdir(parents=True)
    for split in 'train', 't10k':
        for name, array in ('images-idx3', IMAGES), ('labels-idx1', LABELS):
            data = struct.pack(f'>I{array.ndim}I', 0x800 + array.ndim, *array.shape) + array.tobytes()
            if is_compressed: (directory / f'{split}-{name}-ubyte.gz').write_bytes(gzip.compress(data))
            else: (directory / f'{split}-{name}-ubyte').write_bytes(data)
    return directory


@pytest.mark.parametrize('source', ['raw', 'compressed', 'splits.npz'])
def test_idx_and_npz_give_training_set(tmp_path, source):
    write_idx(tmp_path / 'raw'), write_idx(tmp_path / 'compressed', is_compressed=True)
    np.savez('splits.npz', x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:1], y_test=LABELS[:1])
    images = read_source(source, labels=True)
    assert (images.x[:, 0] == IMAGES).all()
    assert images.labels == [9, 0, 9]


def test_named_data_set_has_class_names(tmp_path, monkeypatch):
    write_idx(tmp_path / 'FashionMNIST' / 'raw')
    monkeypatch.setattr(sources, 'CACHE_DIR', tmp_path)  # torchvision finds the files, and so downloads nothing
    assert Loaders.from_name('fashion', labels=True).vocab == ['Ankle boot', 'T-shirt/top']


def test_from_idx_resizes(tmp_path):
    assert Loaders.from_idx(write_idx(tmp_path / 'raw'), size=32).one_batch().x.shape[1:] == (1, 32, 32)


def test_truncated_idx_file_raises(tmp_path):
    (write_idx(tmp_path / 'raw') / 'train-images-idx3-ubyte').write_bytes(b'\0\0\x08\x03short')
    with pytest.raises(ValueError, match='not a valid IDX file'): read_source('raw')
