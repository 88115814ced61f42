"Quality metrics under fastai's trackers, previews, and top losses."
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
    Interpretation,
    ReduceLROnPlateau,
    SaveModelCallback,
)
from helpers import get_fingerprints, get_max_error, make_images, make_small_learner, make_stock_learner, save_images

import fastdiffusion.all as fd

IMAGES = make_images(64, 3, 16, 16)


class RecordWeights(Callback):
    order = 55
    def before_fit(self): self.history = []
    def after_epoch(self): self.history.append(get_fingerprints(self.learn))


def create_learner(images=IMAGES):
    torch.manual_seed(0)
    network = fd.Unet(16, 3, (1,), clusters=4)
    return fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(images, bs=8), network, dtype=torch.float32)


def create_scored_learner(monkeypatch, scores):
    "A learner whose quality metrics all have the value `scores[epoch]`."
    learn = make_small_learner(16, metrics=fd.quality_metrics(torch.nn.Flatten(), n=4, steps=1))
    monkeypatch.setattr(type(learn.metrics[0]), 'value', property(lambda _: scores[learn.epoch]))
    return learn


@pytest.mark.parametrize('monitor, comp, best_epoch', [
    ('frechet', None, 1), ('kid', None, 1), ('copies', None, 1), ('recall', None, 2), ('kid', np.greater, 2)])
def test_save_model_callback_loads_best_epoch(monkeypatch, monitor, comp, best_epoch):
    learn, recorded = create_scored_learner(monkeypatch, [.5, .1, .9, .3]), RecordWeights()
    learn.fit(4, cbs=[recorded, SaveModelCallback(monitor, comp)])
    assert get_fingerprints(learn) == recorded.history[best_epoch]


def test_early_stopping_and_plateau_minimize_kid_with_min_delta(monkeypatch, capsys):
    learn = create_scored_learner(monkeypatch, [.9, .6, .3, .25, .1])
    cbs = [EarlyStoppingCallback('kid', min_delta=.1), ReduceLROnPlateau('kid', min_delta=.1)]
    for _ in range(2):
        learn.fit(5, cbs=cbs)
        out = capsys.readouterr().out
        assert len(learn.recorder.values) == 4
        assert out.count('reducing lr') == 1
        assert 'Epoch 3: reducing lr' in out


@pytest.mark.parametrize('route', ['arrays', 'stock'])
@pytest.mark.filterwarnings('ignore:The memorization rate')
def test_quality_metrics_sample_with_conditions_of_validation_set(route, tmp_path, capsys):
    if route == 'arrays':
        dls = fd.DiffusionDataLoaders.from_arrays(make_images(32), ['a'] * 12 + ['b'] * 20, bs=8,
                                                  splitter=lambda _: (range(16, 32), range(16)))
        learn = fd.diffusion_learner(dls, fd.Unet(8, 1, (1,), n_classes=2))
    else:
        for name, image_count in ('a', 12), ('b', 20):
            save_images(make_images(image_count, 3, 16, 16), tmp_path / 'data' / name)
        learn = make_stock_learner(tmp_path / 'data', fd.Unet(8, 3, (1,), n_classes=2), cond='label')
    learn.metrics = fd.quality_metrics(torch.nn.Flatten(), n=48, steps=1)
    batch_labels = []
    learn.sampler.model.embedding.label.register_forward_pre_hook(lambda _, rows: batch_labels.append(rows[0] - 1))
    learn.fit(1)
    expected = sorted(int(learn.dls.valid_ds[index][2]) for index in range(16)) * 3
    assert sorted(batch_labels[-1].tolist()) == sorted(expected)
    out = capsys.readouterr().out
    assert '48 generated and 16 real images' in out
    assert 'label as in the data, seed=0, steps=1' in out


def test_quality_metrics_work_on_paired_model_without_options():
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16), cond='lowres', bs=8)
    learn = fd.diffusion_learner(dls, fd.Unet(8, 1, (1,), cond_channels=1), dtype=torch.float32,
                                 metrics=fd.quality_metrics(torch.nn.Flatten(), n=16, steps=2))
    learn.fit(1)
    expected = fd.compare_images(make_images(16), learn.sample(cond=dls.example_conds, steps=2, seed=0),
                                 torch.nn.Flatten())
    assert learn.recorder.values[0][2] == pytest.approx(expected.frechet, rel=1e-3)


@pytest.mark.parametrize('route', ['arrays', 'stock'])
def test_memorization_rate_is_reported_and_warns(image_directory, monkeypatch, route):
    learn = create_learner() if route == 'arrays' else make_stock_learner(image_directory)
    copies = IMAGES[learn.dls.train_ds.rows[:8]] if route == 'arrays' else make_images(160, 3, 16, 16)[20:28]
    monkeypatch.setattr(fd.Diffusion_P_Sampler, 'sample', lambda *_, **__: copies)
    learn.metrics = fd.quality_metrics(torch.nn.Flatten(), n=8, real=IMAGES)
    with pytest.warns(UserWarning, match='near-copies'): learn.fit(1)
    assert learn.recorder.values[-1][-1] > .7
    assert fd.copied_share(make_images(64, 3, 16, 16, seed=1), IMAGES) < .1


@pytest.mark.parametrize('kind', ['bad option', 'full disk', 'live'])
def test_failed_preview_does_not_change_fit(monkeypatch, kind):
    def fail(*_, **__): raise OSError('No space left on device')
    if kind == 'full disk': monkeypatch.setattr('fastdiffusion.io.writing.OutputDirectory.publish', fail)
    monkeypatch.setattr('fastdiffusion.learner.monitoring.PREVIEW_TIME_FRACTION', 10)
    preview = {'bad option': fd.SavePreviews(label='unknown'), 'full disk': fd.SavePreviews(n=1, steps=1),
               'live': fd.LivePreview(fail)}[kind]
    learners = []
    for _ in range(2):
        torch.manual_seed(0)
        learners.append(make_small_learner())
    with pytest.warns(UserWarning, match='Skipped a preview'): learners[0].fit(2, cbs=preview)
    learners[1].fit(2)
    assert get_fingerprints(learners[0]) == get_fingerprints(learners[1])


def test_live_preview_runs_at_each_fifth_and_does_not_change_weights():
    progress, (previewed, reference) = [], (create_learner(make_images(2000, 3, 16, 16)) for _ in range(2))
    torch.manual_seed(0)
    previewed.fit_for(epochs=1, cbs=fd.LivePreview(lambda grid: progress.append(round(previewed.pct_train, 1))))
    torch.manual_seed(0)
    reference.fit_for(epochs=1)
    assert progress == [.2, .4, .6, .8]
    assert get_fingerprints(previewed) == get_fingerprints(reference)


@pytest.fixture
def displayed_grids(monkeypatch):
    "The grids that `LivePreview` displays in a simulated notebook."
    grids = []
    monkeypatch.setattr('fastdiffusion.learner.learner.in_notebook', lambda: True)
    monkeypatch.setattr(fd.LivePreview, '_display', lambda self, grid: grids.append(grid))
    return grids


def test_fit_for_shows_previews_in_notebook_unless_logging_is_off(displayed_grids):
    with (learn := create_learner()).no_logging(): learn.fit_for(epochs=5)
    assert not displayed_grids
    learn.fit_for(epochs=5)
    assert displayed_grids


@pytest.fixture
def simulated_clock(monkeypatch):
    "Each training step takes 0.01 seconds of the time budget, and a preview may have any cost."
    clock = SimpleNamespace(monotonic=partial(next, count(0, .01)))
    monkeypatch.setattr('fastdiffusion.training.time_budget.time', clock)
    monkeypatch.setattr('fastdiffusion.learner.monitoring.PREVIEW_TIME_FRACTION', 10)


@pytest.mark.parametrize('route', ['arrays', 'stock'])
def test_distill_shows_previews_in_notebook(displayed_grids, simulated_clock, image_directory, route):
    learn = make_small_learner() if route == 'arrays' else make_stock_learner(image_directory)
    learn.distill(seconds=.2)
    assert len(displayed_grids) == 4


def test_distill_shows_no_previews_without_logging(displayed_grids, simulated_clock):
    with (learn := make_small_learner()).no_logging(): learn.distill(seconds=.2)
    learn.distill(seconds=.2, quiet=True)
    assert not displayed_grids


def test_distill_adds_no_second_live_preview(displayed_grids, simulated_clock):
    grids = []
    make_small_learner().distill(seconds=.2, cbs=fd.LivePreview(grids.append))
    assert len(grids) == 4
    assert not displayed_grids


@pytest.mark.parametrize('route', ['arrays', 'stock'])
def test_top_losses_returns_outlier_item(route):
    images = torch.full((32, 3, 16, 16), 120, dtype=torch.uint8)
    images[5] = 255 * (torch.rand(3, 16, 16) < .5)
    if route == 'arrays':
        learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(images, bs=4), fd.Unet(8, 3, (1,)))
        dl = learn.dls.valid
    else:
        learn = make_stock_learner(save_images(images, Path('data')), q=fd.DDPM_Q_Sampling(target='v'), bs=4)
        dl = learn.dls.test_dl(sorted(Path('data').iterdir()), with_labels=True)
    interpretation = Interpretation.from_learner(learn, dl=dl)
    losses, indices, items = interpretation.top_losses(3, items=True)
    assert len(items) == 3
    assert losses[0] > 2 * losses[1]
    assert get_max_error(interpretation.top_losses()[1][:1], indices[:1]) == 0
    if route == 'arrays': assert get_max_error(items[0], images[5]) == 0 and dl.dataset.rows[indices[0]] == 5
    else: assert items[0].name == '005.png' and indices[0] == 5
