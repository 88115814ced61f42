"Damaged, newer and unsafe files raise a clear error."
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import make_unet_sampler

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.training.checkpoints import list_checkpoints, load_checkpoint

FORMAT_1 = Path(__file__).parent.parent / 'format1'


def iterate_corruptions(value):
    "Yield `value` with each field in turn removed or replaced by an invalid value."
    yield from (None, 'x', -1, [], [3, 8], {})
    if isinstance(value, dict):
        for name in value:
            yield {key: each for key, each in value.items() if key != name}
            yield from (value | {name: bad} for bad in iterate_corruptions(value[name]))


@pytest.mark.parametrize('format', [1, 3])
@pytest.mark.filterwarnings('ignore:This model has the solver')
def test_damaged_config_never_gives_traceback(format):
    if format == 1: shutil.copytree(FORMAT_1 / 'model', 'model')
    else: fd.load_sampler(FORMAT_1 / 'model').save_pretrained('model')
    file, statuses = Path('model/fastdiffusion.json'), []
    for config in iterate_corruptions(json.loads(file.read_text())):
        file.write_text(json.dumps(config))
        statuses.append(main('sample model --out o --n 1 --steps 2 --overwrite'.split()))
    assert statuses.count(1) > 100
    assert set(statuses) == {0, 1}


def edit_config(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


@pytest.mark.parametrize('name, damage, message', [
    ('fastdiffusion.json', edit_config(format=4), 'format 4.*upgrade'),
    ('fastdiffusion.json', lambda data: data[:50], 'json is damaged'),
    ('fastdiffusion.json', lambda data: b'[]', 'json is damaged'),
    ('fastdiffusion.json', edit_config(network_config=dict(dim=2000)), 'damaged'),
    ('fastdiffusion.json', edit_config(shape=[1, 8]), 'damaged.*shape'),
    ('model.safetensors', lambda data: data[:-9], 'model.safetensors is damaged'),
    ('model.safetensors', lambda data: data[:-1] + b'?', 'checksum'),
    ('calibration.safetensors', lambda data: data[:99], 'calibration.*damaged')])
def test_damaged_file_raises(name, damage, message):
    file = Path(shutil.copytree(FORMAT_1 / 'model', 'model'), name)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=message): fd.load_sampler('model')


@pytest.fixture
def checkpoint_file():
    file, = list_checkpoints(shutil.copytree(FORMAT_1 / 'checkpoints', 'saves'))
    return file


def test_newer_checkpoint_raises(checkpoint_file):
    torch.save(torch.load(checkpoint_file) | dict(format=4), checkpoint_file)
    with pytest.raises(ValueError, match='format 4'): load_checkpoint('saves')


def test_loading_checkpoint_runs_no_code(checkpoint_file):
    class Payload:
        def __reduce__(self): return Path.touch, (Path('ran'),)
    torch.save(dict(format=1, payload=Payload()), checkpoint_file)
    with pytest.warns(UserWarning, match='damaged'), pytest.raises(ValueError, match='damaged'):
        load_checkpoint('saves')
    assert not Path('ran').exists()


def test_nan_weights_do_not_overwrite_model():
    sampler = make_unet_sampler()
    sampler.save_pretrained('model')
    sampler.model.head.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match='NaN'): sampler.save_pretrained('model', overwrite=True)
    assert fd.load_sampler('model').sample(1).shape == (1, 1, 8, 8)
