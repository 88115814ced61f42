"`diffusion_learner`, and fastai's methods on it and on a stock `Learner`."
import copy
import inspect
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.vision.all import (
    Callback,
    CancelStepException,
    CSVLogger,
    EarlyStoppingCallback,
    GradientAccumulation,
    Interpretation,
    SaveModelCallback,
    ShowGraphCallback,
    get_image_files,
    load_learner,
)
from helpers import get_fingerprints, get_max_error, make_images, make_small_learner, make_stock_learner

import fastdiffusion.all as fd
from fastdiffusion.data.transforms import get_noising_transform
from fastdiffusion.models.adapters import compute_fingerprint
from fastdiffusion.process.schedules import SCHEDULES


@pytest.fixture(params=['diffusion_learner', 'stock', 'stock_fast'])
def learn(request, image_directory):
    if request.param == 'diffusion_learner': return make_small_learner()
    learn = make_stock_learner(image_directory, cbs=[fd.EMA])
    return learn.to_fast() if request.param == 'stock_fast' else learn


def test_default_fit_has_no_warnings(learn, recwarn):
    learn.fit(1)
    assert not [str(each.message) for each in recwarn if issubclass(each.category, UserWarning)]


@pytest.mark.parametrize('schedule, target, weights', [
    *zip(SCHEDULES, ['eps', 'x0', 'v', 'edm', 'flow'],
         [fd.p2_weights, fd.min_snr_weights, fd.sigmoid_weights, None, None], strict=True),
    ('flow', 'x0', fd.min_snr_weights)])
def test_schedule_target_and_weights_train_and_sample(schedule, target, weights):
    learn = make_small_learner(400, schedule=schedule, target=target, weights=weights)
    before = learn.validate()[0]
    learn.fit_for(epochs=3)
    assert learn.validate()[0] < before - .05
    assert learn.sample(2, steps=5).shape == (2, 1, 8, 8)


@pytest.mark.parametrize('n, shape', [(1, (1, 28, 28)), (5, (3, 33, 47)), (5, (4, 64, 128)), (5, (3, 1, 9))])
def test_small_dataset_of_any_shape_trains_and_samples(n, shape):
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(n, *shape),
                                                                     bs=64 if shape[2] < 64 else 8))
    learn.fit_for(epochs=2)
    samples = learn.sample(2, steps=2)
    assert learn.ema.updates == 2
    assert (samples.shape, samples.dtype) == ((2, *shape), torch.uint8)
    learn.show_results(max_n=1)


def test_float_samples_match_channel_means():
    offsets = np.array([-300, 0, 5, 1e3, 2], np.float32).reshape(5, 1, 1)
    fields = offsets + make_images(64, 5, 6, 10).numpy() / 100
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(fields, bs=16))
    learn.fit_for(epochs=5)
    samples = learn.sample(16, seed=0)
    assert samples.dtype == torch.float32
    assert get_max_error(samples.mean((0, 2, 3)), torch.tensor(offsets).flatten() + 1.27) < .7
    learn.show_results(max_n=1)


@pytest.fixture(scope='module')
def constant_color_learner():
    torch.manual_seed(0)
    images = (torch.tensor([245, 150, 190]).view(3, 1, 1) + torch.randint(-3, 4, (64, 3, 16, 16))).byte()
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(images, bs=16), fd.Unet(16, mults=(1, 2)))
    learn.fit_for(epochs=100)
    return learn


def test_samples_match_constant_color(constant_color_learner):
    assert get_max_error(constant_color_learner.sample(16, seed=0).float().mean((2, 3)),
                         torch.tensor([245, 150, 190])) < 6


def test_ema_tracks_weights(constant_color_learner):
    learn = constant_color_learner
    assert learn.ema.updates == 300
    assert {p.dtype for p in learn.ema.average.parameters()} == {torch.float32}
    training_weights_loss, state = learn.validate()[0], copy.deepcopy(learn.model.state_dict())
    learn.model.load_state_dict(learn.ema.average.state_dict())
    ema_loss = learn.validate()[0]
    learn.model.load_state_dict(state)  # the fixture is shared
    assert ema_loss < 1.1 * training_weights_loss


def test_validation_and_sampling_do_not_change_training():
    def train(should_inspect):
        torch.manual_seed(0)
        learn = make_small_learner(dropout=.1)
        learn.fit(1)
        if should_inspect:
            assert learn.validate() == learn.validate()
            learn.dls.show_batch(), learn.show_results(max_n=2), learn.sample(2, steps=2)
        learn.fit(2, cbs=fd.SavePreviews(n=2, steps=2) if should_inspect else None)
        return get_fingerprints(learn)
    assert train(should_inspect=True) == train(should_inspect=False)


def test_learners_with_shared_loaders_keep_separate_processes():
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(8))
    first, second = fd.diffusion_learner(dls), fd.diffusion_learner(dls, schedule='flow', target='flow')
    assert (get_noising_transform(first.dls).q.target.name, second.sampler.q.target.name) == ('v', 'flow')
    assert first.sampler.model is first.ema.average


def test_ema_counts_only_optimizer_steps(learn):
    class CancelStep(Callback):
        order = 10
        def before_step(self): raise CancelStepException
    learn.fit(1, cbs=CancelStep())
    assert learn.ema.updates == 0
    learn.fit(2, cbs=GradientAccumulation(32))
    assert learn.ema.updates == len(learn.dls.train)


def test_lr_find_restores_weights_and_ema(learn):
    learn.fit_one_cycle(1)
    before = get_fingerprints(learn), learn.ema.updates
    assert learn.lr_find(num_it=12, show_plot=False).valley > 0
    assert (get_fingerprints(learn), learn.ema.updates) == before


def test_load_restores_weights_and_ema(learn):
    learn.fit_one_cycle(1)
    saved = get_fingerprints(learn)
    learn.save('one')
    learn.fit(1)
    assert get_fingerprints(learn) != saved == get_fingerprints(learn.load('one'))


def test_export_keeps_samples_and_allows_further_training(learn):
    learn.fit_one_cycle(1)
    learn.export()
    with pytest.warns(UserWarning, match='pickle'):
        loaded = load_learner('export.pkl', cpu=learn.dls.device.type == 'cpu')
    assert get_max_error(*(get_noising_transform(each.dls).p_sampler.sample(2, seed=0)
                           for each in (learn, loaded))) == 0
    learn.fit(1)


def test_trackers_stop_early_and_load_best_epoch(learn):
    learn.fit(5, cbs=[SaveModelCallback(min_delta=1e9), EarlyStoppingCallback(min_delta=1e9, patience=2), CSVLogger()])
    assert len(Path('history.csv').read_text().splitlines()) == 1 + 3
    assert learn.ema.updates == len(learn.dls.train)  # the first epoch's, as loaded at the end


def test_get_preds_returns_loss_per_item(learn):
    preds, targets, losses = learn.get_preds(with_loss=True)
    assert preds.shape == targets.shape
    assert len(losses) == learn.dls.valid.n


def test_custom_network_saves_and_loads(tmp_path):
    class Mlp(torch.nn.Linear):
        def forward(self, x, t): return super().forward(x.view(len(x), -1)).view_as(x)
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(16, 3)), Mlp(192, 192))
    learn.fit(1)
    learn.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match='custom Mlp'): fd.load_sampler(tmp_path)
    assert compute_fingerprint(fd.load_sampler(tmp_path, Mlp(192, 192)).model) == compute_fingerprint(learn.ema.average)


def test_paired_learner_supports_test_dl_interpretation_and_export(image_directory):
    dls = fd.DiffusionDataLoaders.from_folder(image_directory, cond='lowres')
    learn = fd.diffusion_learner(dls, fd.Unet(8, 3, (1,), cond_channels=3))
    learn.fit_for(epochs=1, cbs=ShowGraphCallback())
    files = get_image_files(image_directory)[:2]
    (dl := learn.dls.test_dl(files)).show_batch()
    assert learn.get_preds(dl=dl)[0].shape == (2, 3, 32, 32)
    Interpretation.from_learner(learn).plot_top_losses(3)
    assert len([ax for ax in plt.gcf().axes if ax.images]) == 3
    assert 'Total params' in learn.summary()
    learn.export(Path.cwd() / 'export.pkl')
    assert get_max_error(load_learner('export.pkl').predict(files[0], seed=0), learn.predict(files[0], seed=0)) == 0


@pytest.mark.parametrize('method', [fd.DiffusionLearner.sample, fd.DiffusionLearner.predict])
def test_signature_shows_sampling_options(method):
    assert {'guidance', 'steps', 'seed'} <= inspect.signature(method).parameters.keys()
