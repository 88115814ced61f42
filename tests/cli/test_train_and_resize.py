"The command line: continuing a run, and images of any size."
import shutil
from pathlib import Path

import torch
from helpers import (
    get_max_error,
    make_images,
    make_unet_sampler,
    read_image,
    save_images,
)
from torchvision.transforms.functional import to_pil_image

import fastdiffusion.all as fd
from fastdiffusion.cli import main


def test_train_reports_quality_and_continues_with_more(monkeypatch, capsys):
    monkeypatch.setattr('fastdiffusion.evaluation.metrics._load_extractor', lambda name: torch.nn.AdaptiveAvgPool2d(2))
    save_images(make_images(600, 3, 16, 16), Path('d'))
    assert main('train d --out m --epochs 4 --flip --quality'.split()) == 0
    out = capsys.readouterr().out
    assert 'kid' in out
    assert 'near-copies of one of 570 training images' in out
    shutil.copytree('m', 'before')
    assert main('train d --out m --epochs 1 --more'.split()) == 0
    before, after = (fd.load_sampler(name).model.stem.weight.flatten() for name in ('before', 'm'))
    assert .95 < torch.cosine_similarity(before, after, 0)
    assert get_max_error(before, after) > 0


def test_edit_and_sample_accept_any_size():
    save_images(make_images(8), Path('d')), save_images(make_images(1, 1, 11, 20), Path('mixed'))
    to_pil_image(make_images(1, 1, 5, 6)[0]).save('mixed/small.png')
    make_unet_sampler().save_pretrained('m')
    assert main('train d --cond lowres --epochs 1 --out p'.split()) == 0
    sizes = lambda directory: [read_image(file).size for file in sorted(Path(directory).glob('0*.png'))]
    assert main('edit m mixed --steps 2 --out e'.split()) == 0
    assert sizes('e') == [(20, 11), (6, 5)]
    assert main('sample p --cond mixed --steps 2 --out u'.split()) == 0
    assert sizes('u') == [(40, 22), (12, 10)]
    assert main('sample p --cond mixed/small.png --n 2 --steps 2 --out v'.split()) == 0
    assert sizes('v') == [(12, 10)] * 2
    assert main('sample m --size 6x10 --n 1 --steps 2 --out s'.split()) == 0
    assert sizes('s') == [(10, 6)]
