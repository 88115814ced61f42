"Resuming from checkpoints after errors, signals and damaged files."
import errno
import os
import signal
import subprocess
import time
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fastai.vision.all import (
    Callback,
    EarlyStoppingCallback,
    GradientAccumulation,
    SaveModelCallback,
    aug_transforms,
)
from helpers import (
    COMMAND,
    ON_CPU,
    AtStep,
    InjectedError,
    get_fingerprints,
    make_checkpoint,
    make_images,
    make_small_learner,
    make_stock_learner,
    run_failing,
)

import fastdiffusion.all as fd
from fastdiffusion.data.caching import cache_images
from fastdiffusion.training.checkpoints import list_checkpoints, load_checkpoint


def fit(*cbs, **kwargs):
    torch.manual_seed(0)
    learn = make_small_learner(dropout=.1, labels=[0, 1] * 32, **kwargs)
    learn.fit_for(epochs=3, cbs=list(cbs))
    return learn


@pytest.mark.parametrize('step', [1, 3, 5, 9])
@pytest.mark.parametrize('accumulate', [16, 32])
def test_resumed_run_matches_uninterrupted_run(step, accumulate):
    with pytest.raises(InjectedError): fit(make_checkpoint(), AtStep(step), GradientAccumulation(accumulate))
    resumed = fit(make_checkpoint(resume=True), GradientAccumulation(accumulate))
    uninterrupted = fit(GradientAccumulation(accumulate))
    assert get_fingerprints(resumed) == get_fingerprints(uninterrupted)
    assert len(list_checkpoints('saves')) == 2
    assert resumed.recorder.losses == uninterrupted.recorder.losses
    assert len(resumed.recorder.values) == 3


def test_stock_learner_resumes_exactly(image_directory):
    def run(*cbs):
        torch.manual_seed(0)
        learn = make_stock_learner(image_directory, cbs=[fd.EMA], tfms=aug_transforms()).to_fast()
        learn.fit_flat_cos(2, 1e-3, cbs=list(cbs))
        return get_fingerprints(learn)
    with pytest.raises(InjectedError): run(make_checkpoint(), AtStep(12))
    assert run(make_checkpoint(resume=True)) == run()


def test_trackers_resume_with_best_value():
    create_trackers = lambda: [SaveModelCallback(min_delta=1e9), EarlyStoppingCallback(patience=9)]
    with pytest.raises(InjectedError): fit(make_checkpoint(), AtStep(8), *create_trackers())
    assert fit(make_checkpoint(resume=True), *create_trackers()).ema.updates == 3  # still the first epoch's model


def test_timed_run_resumes_with_remaining_time(monkeypatch):
    monkeypatch.setattr('fastdiffusion.training.time_budget.time', SimpleNamespace(monotonic=partial(next, count())))
    with pytest.raises(InjectedError): make_small_learner().fit_for(40, cbs=[make_checkpoint(), AtStep(25)])
    progress = []
    record_progress = Callback(after_step=lambda cb: progress.append(cb.pct_train))
    make_small_learner().fit_for(40, cbs=[make_checkpoint(resume=True), record_progress])
    assert progress[0] == pytest.approx(23 / 39)
    assert len(progress) == 16


def test_sigint_writes_checkpoint_before_interrupting():
    with pytest.raises(KeyboardInterrupt):
        fit(fd.Checkpoint('saves'), AtStep(4, partial(signal.raise_signal, signal.SIGINT)))
    assert load_checkpoint('saves')['parts']['fit']['step'] == 5
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_sigint_interrupts_after_failed_fit():
    with pytest.raises(InjectedError): fit(make_checkpoint(), AtStep(1))
    with pytest.raises(KeyboardInterrupt): signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize('damage', [lambda data: data[:len(data) // 2], lambda data: b'',
                                    lambda data: data[:90000] + bytes(999) + data[90999:]])
def test_damaged_checkpoint_falls_back_to_previous(damage):
    with pytest.raises(InjectedError): fit(make_checkpoint(), AtStep(5))
    newest = list_checkpoints('saves')[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match='damaged'):
        assert get_fingerprints(fit(make_checkpoint(resume=True))) == get_fingerprints(fit())


def test_full_disk_or_nan_keeps_last_valid_checkpoint(monkeypatch):
    def fail_fsync(_): raise OSError(errno.ENOSPC, 'No space left on device')
    with monkeypatch.context() as patched, pytest.raises(OSError, match='No space'):
        fit(make_checkpoint(), AtStep(3, lambda: patched.setattr(os, 'fsync', fail_fsync)))
    assert sorted(os.listdir('saves')) == ['.fastdiffusion-written', 'step-000000002.pt', 'step-000000003.pt']
    inject_nan = AtStep(5, lambda: inject_nan.model.stem.weight.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match='step 6'): fit(make_checkpoint(resume=True), inject_nan)
    assert get_fingerprints(fit(make_checkpoint(resume=True))) == get_fingerprints(fit())


def test_existing_checkpoints_require_resume_and_same_settings():
    fit(make_checkpoint())
    with pytest.raises(FileExistsError): fit(make_checkpoint())
    with pytest.raises(ValueError, match="process was .*'v'.* now .*'x0'"):
        fit(make_checkpoint(resume=True), target='x0')
    with pytest.raises(ValueError, match='data was 61 .* now 57'):
        make_small_learner(60).fit_for(epochs=3, cbs=make_checkpoint(resume=True))


def test_killed_command_resumes_exactly():
    np.save('data.npy', make_images(64).numpy())
    command = [*COMMAND, *'train data.npy --epochs 8 --bs 16 --checkpoint-every .01 --resume --out'.split()]
    for signal_number in signal.SIGKILL, signal.SIGTERM:
        before = list_checkpoints('killed/checkpoints')
        with subprocess.Popen([*command, 'killed'], env=ON_CPU, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and len(set(list_checkpoints('killed/checkpoints')) - set(before)) < 2:
                time.sleep(.01)
            process.send_signal(signal_number)
        assert process.returncode == -signal_number
    assert '--resume' in run_failing('train data.npy --epochs 8 --bs 16 --out killed')
    subprocess.run([*command, 'killed'], env=ON_CPU, check=True, stdout=subprocess.DEVNULL)
    subprocess.run([*COMMAND, *'train data.npy --epochs 8 --bs 16 --out uninterrupted'.split()], env=ON_CPU, check=True)
    assert Path('killed/model.safetensors').read_bytes() == Path('uninterrupted/model.safetensors').read_bytes()


@pytest.mark.filterwarnings('error:You are shadowing')
def test_checkpoint_keeps_smoothed_losses_of_stock_learner(image_directory):
    def get_losses(*cbs):
        torch.manual_seed(0)
        learn = make_stock_learner(image_directory, cbs=[fd.EMA])
        learn.dls = cache_images(learn.dls)
        learn.fit(1, cbs=list(cbs))
        return learn.recorder.losses
    assert get_losses(make_checkpoint()) == get_losses()
