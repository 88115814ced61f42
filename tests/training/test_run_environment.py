"A run under other defaults, a slow start or an interruption."

import pytest
import torch
from helpers import AtStep, InjectedError, get_fingerprints, make_checkpoint, make_images, make_small_learner

import fastdiffusion.all as fd
from fastdiffusion.training.defaults import get_unet_config


def test_resumed_run_reads_defaults_from_checkpoint(monkeypatch):
    def fit(*cbs):
        torch.manual_seed(0)
        learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(130)))
        learn.fit_for(epochs=2, cbs=list(cbs))
        return get_fingerprints(learn)
    uninterrupted = fit()
    with pytest.raises(InjectedError): fit(make_checkpoint(), AtStep(1))
    monkeypatch.setattr('fastdiffusion.training.config.fit_training_batch_size', lambda *_: 4)
    monkeypatch.setattr('fastdiffusion.training.initialization.get_unet_config', lambda *_: dict(dim=8, channels=1))
    monkeypatch.setattr('fastdiffusion.models.families.UnetAdapter.optimizer', dict(lr=.01, wd=0., muon=0.))
    monkeypatch.setattr('fastdiffusion.data.pipeline.CosineNoiseSchedule',
                        lambda shift: fd.CosineNoiseSchedule(shift=2))
    assert fit(make_checkpoint(resume=True)) == uninterrupted != fit()


def test_backend_settings_are_restored_after_interrupt():
    state = lambda: (torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32,
                     torch.is_autocast_enabled(learn.dls.device.type))
    learn, seen = make_small_learner(dtype=torch.bfloat16), []
    before = state()
    def interrupt(*_):
        seen.append(state())
        raise KeyboardInterrupt
    learn.fit(1)
    assert state() == before
    learn.model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt): learn.fit(1)
    assert seen == [(True, before[1], True)]
    assert state() == before


def test_slow_first_step_does_not_skip_warmup(monkeypatch):
    clock = iter([0, *range(500, 2000)])
    monkeypatch.setattr('fastdiffusion.training.time_budget.time',
                        type('Clock', (), {'monotonic': lambda: next(clock)}))
    (learn := make_small_learner(16)).fit_for(700, lr=1.e-3)
    lrs = learn.recorder.lrs
    assert sum(lr < 1e-3 for lr in lrs[:40]) >= 6
    assert max(lrs) == 1e-3
    assert lrs[-1] < 2e-5


@pytest.mark.parametrize('size', [32, 64, 128, 256])
def test_long_gpu_budget_selects_large_network(size):
    config = get_unet_config((3, size, size), 50_000, 'cuda', 4 * 3600)
    with torch.device('meta'):
        net = fd.Unet(**config)
        assert net(torch.empty(2, 3, size, size), torch.empty(2)).shape == (2, 3, size, size)
    assert config['attention']
    assert config['dropout']
    assert 1e7 < sum(p.numel() for p in net.parameters()) < 2e8
