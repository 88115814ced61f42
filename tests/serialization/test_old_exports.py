"`learn.export()` files of version 0.1 become model directories with the same samples."
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
from fastai.learner import load_learner
from helpers import get_max_error, make_images, make_small_learner
from safetensors.torch import load_file

import fastdiffusion.all as fd
from fastdiffusion.utils.registry import REGISTRY

pytestmark = pytest.mark.filterwarnings('ignore:load_learner')
EXPORTS = Path(__file__).parent.parent / 'format2_exports'
REQUESTS = {'unet': {}, 'unet calibrated': dict(steps=2), 'unet2d': {}, 'stock': {},
            'dit': dict(label='b', age=3, tags=['y'], sketch=make_images(4, 1, 4, 4), guidance=2),
            'captions': dict(text='a cat', steps=3)}


class ExportedNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 3, padding=1), torch.nn.BatchNorm2d(1))
        self.register_buffer('gain', torch.tensor(.5), persistent=False)

    def forward(self, x, t, cond): return self.gain * self.layers(x) + cond['level'][:, :, None, None]


class ExportedCondition(fd.Condition):
    def __init__(self, values=None, dropout=.1, scale=1.):
        super().__init__(values, dropout)
        self.scale = scale

    def encode(self, values): return self.scale * torch.tensor(values).float().view(-1, 1)
    def not_given(self): return torch.zeros(1)


def compute_sample_error(name, model=None, **options):
    samples = fd.load_sampler('model', model, dtype=torch.float32).sample(4, seed=0, **options)
    return get_max_error(samples, load_file(EXPORTS / 'samples.safetensors')[name])


@pytest.mark.parametrize('name', REQUESTS)
def test_migrated_export_gives_its_samples(name, monkeypatch):
    monkeypatch.setattr('fastdiffusion.encoders.space.get_fastest_dtype', lambda device: torch.float32)
    for directory in 'bert', 'vae': shutil.copytree(EXPORTS.parent / 'format3/captions' / directory, directory)
    fd.migrate_export(EXPORTS / f'{name.split()[0]}.pkl', 'model')
    assert compute_sample_error(name, **REQUESTS[name]) <= 1


@pytest.mark.parametrize('has_config_method', [False, True])
def test_custom_network_and_condition_give_their_samples(has_config_method, monkeypatch):
    if has_config_method: monkeypatch.setattr(ExportedCondition, 'config', lambda self: dict(scale=self.scale))
    fd.migrate_export(EXPORTS / 'custom.pkl', 'model', model=ExportedNetwork())
    assert compute_sample_error('custom', ExportedNetwork(), level=1) <= 1


def test_custom_network_without_model_raises():
    with pytest.raises(ValueError, match='ExportedNetwork.*model='): fd.migrate_export(EXPORTS / 'custom.pkl', 'model')


def test_undefined_condition_raises(monkeypatch):
    monkeypatch.delitem(REGISTRY['condition'], 'custom ExportedCondition')
    with pytest.raises(ValueError, match='ExportedCondition.*define it'):
        fd.migrate_export(EXPORTS / 'custom.pkl', 'model', model=ExportedNetwork())


def test_migration_imports_no_pickled_module(monkeypatch):
    for name in 'fastdiffusion.training.timed_learner', 'fastdiffusion.models.unet', 'fastai.learner':
        monkeypatch.setitem(sys.modules, name, None)  # importing it now raises
    fd.migrate_export(EXPORTS / 'unet.pkl', 'model')
    assert compute_sample_error('unet') <= 1


@pytest.mark.parametrize('content', [b'', b'text', (EXPORTS / 'unet.pkl').read_bytes()[:9000],
                                     (EXPORTS.parent / 'format1_outputs/models/saved.pth').read_bytes()],
                         ids=['empty', 'text', 'truncated', 'weights'])
def test_other_file_raises(content):
    Path('export.pkl').write_bytes(content)
    with pytest.raises(ValueError, match='not a diffusion learner'): fd.migrate_export('export.pkl', 'model')


def test_current_export_needs_no_migration():
    make_small_learner(16).export()
    with pytest.raises(ValueError, match='load_learner'): fd.migrate_export('export.pkl', 'model')


@pytest.mark.parametrize('file_name', ['unet.pkl', 'stock.pkl'])
def test_load_learner_names_migrate_export(file_name):
    with pytest.raises(pickle.UnpicklingError, match='migrate_export'): load_learner(EXPORTS / file_name)
