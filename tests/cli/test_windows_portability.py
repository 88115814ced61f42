"Behavior that Windows requires, tested on any system."
import io
import sys
from pathlib import Path

import torch
from helpers import get_max_error, make_images, make_unet_sampler

import fastdiffusion.all as fd
from fastdiffusion.cli import main


def test_calibration_is_not_memory_mapped():
    "Windows cannot replace a file that is mapped. Elsewhere, a mapped tensor changes with its file."
    sampler = make_unet_sampler()
    sampler.calibrate(2), sampler.save_pretrained('model')
    loaded, file = fd.load_sampler('model', dtype=torch.float32), Path('model/calibration.safetensors')
    with open(file, 'r+b') as stream: stream.write(bytes(file.stat().st_size))
    assert get_max_error(loaded.sample(2, steps=2, seed=0), sampler.sample(2, steps=2, seed=0)) <= 1


def test_output_encodes_in_any_code_page(monkeypatch):
    assert repr(fd.compare_images(make_images(4), make_images(4), torch.nn.Flatten())).isascii()
    make_unet_sampler().save_pretrained('model')
    monkeypatch.setattr(sys, 'stdout', io.TextIOWrapper(io.BytesIO(), 'cp932'))
    assert main('sample model --n 1 --out café'.split()) == 0
