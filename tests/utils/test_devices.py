"Device selection and seeding, with a mock of `torch.cuda`."
import contextlib

import pytest
import torch
from helpers import (
    make_images,
    make_stock_learner,
)

import fastdiffusion.all as fd
from fastdiffusion.utils import devices
from fastdiffusion.utils.random import get_random_state, set_random_state, use_seed


def test_device_accepts_string(image_directory):
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16), bs=8).to('cpu')
    stock = make_stock_learner(image_directory, device='cpu')
    for learn in fd.diffusion_learner(dls), stock.to_fast():
        learn.fit(1, cbs=fd.Checkpoint(f'saves {id(learn)}'))
        assert learn.sample(1, steps=1).dtype == torch.uint8


@pytest.fixture
def two_gpus(monkeypatch):
    "What `torch.cuda` does about the current device and its generators, as its source has it."
    state = dict(current=0, generators=[torch.Generator(), torch.Generator()])
    at = lambda device: state['generators'][state['current'] if device == 'cuda' else torch.device(device).index]
    @contextlib.contextmanager
    def using(device):
        before, state['current'] = state['current'], device.index
        yield
        state['current'] = before
    for name, mock in dict(
            is_available=lambda: True, device_count=lambda: 2, current_device=lambda: state['current'], device=using,
            set_device=lambda device: state.update(current=device.index),
            manual_seed=lambda seed: at('cuda').manual_seed(seed),
            get_rng_state=lambda device='cuda': at(device).get_state(),
            set_rng_state=lambda new, device='cuda': at(device).set_state(new)).items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(devices, 'default_device', lambda: torch.device('cuda', state['current']))
    return state['generators']


def test_random_state_uses_requested_gpu(two_gpus):
    device, draws, first = torch.device('cuda', 1), [], two_gpus[0].get_state()
    draw = lambda: torch.rand(1, generator=two_gpus[1]).item()
    for batch in 0, 1, 0:
        with use_seed(batch, device=device): draws.append(draw())
    assert draws[0] == draws[2] != draws[1]
    assert torch.equal(first, two_gpus[0].get_state())
    saved, expected = get_random_state(device), draw()
    set_random_state(saved, device)
    assert draw() == expected


def test_default_device_follows_local_rank(two_gpus, monkeypatch):
    assert devices.as_device() == devices.as_device('cuda') == torch.device('cuda', 0)
    monkeypatch.setenv('WORLD_SIZE', '2'), monkeypatch.setenv('LOCAL_RANK', '1')
    assert devices.as_device() == devices.as_device('cuda') == torch.device('cuda', 1)
