"""Tests use the CPU on any machine. Those marked `gpu` or `cuda` run instead when TEST_DEVICE is 'cuda' or 'mps'.

Tests that are marked `download` need the Hugging Face Hub, and are skipped if HF_HUB_OFFLINE is set.
"""
import os
import random
import signal

os.environ.setdefault('MPLBACKEND', 'agg')
TEST_DEVICE = os.environ.setdefault('TEST_DEVICE', 'cpu')
if TEST_DEVICE != 'cuda': os.environ['CUDA_VISIBLE_DEVICES'] = ''  # for subprocesses too

import matplotlib.pyplot as plt
import pytest
import torch
from fastai.torch_core import defaults
from helpers import make_images, save_images
from hypothesis import settings

settings.register_profile('quick', max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile('quick')
if TEST_DEVICE == 'cpu' and torch.mps.is_available(): defaults.use_cuda = False  # which rules out MPS too


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    devices = ['cuda'] if 'cuda' in marks else ['cuda', 'mps'] if 'gpu' in marks else ['cpu', 'sim']
    if TEST_DEVICE not in devices: pytest.skip(f'needs TEST_DEVICE={" or ".join(devices)}')
    if 'download' in marks and os.environ.get('HF_HUB_OFFLINE') == '1': pytest.skip('needs the Hugging Face Hub')


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    "Each test runs seeded, in a directory of its own."
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    random.seed(0)  # `sample()` draws its default seed from it
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    yield
    plt.close('all')


@pytest.fixture(scope='session')
def image_directory(tmp_path_factory):
    "A directory of 160 color PNGs in the subdirectories `cat` and `dog`."
    directory = tmp_path_factory.mktemp('images')
    for label, images in zip(('cat', 'dog'), make_images(160, 3, 16, 16).chunk(2), strict=True):
        save_images(images, directory / label)
    return directory


@pytest.fixture(scope='session')
def autoencoder(tmp_path_factory):
    from diffusers import AutoencoderKL
    directory = tmp_path_factory.mktemp('autoencoder')
    AutoencoderKL(block_out_channels=(8, 8), down_block_types=['DownEncoderBlock2D'] * 2,
                  up_block_types=['UpDecoderBlock2D'] * 2, norm_num_groups=4).save_pretrained(directory)
    return str(directory)
