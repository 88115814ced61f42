"Training and sampling on tables, signals, fields and volumes."
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import AtStep, InjectedError, get_fingerprints, get_max_error, make_checkpoint

import fastdiffusion.all as fd

Loaders = fd.DiffusionDataLoaders
SHAPES = [(1,), (5,), (2, 37), (12, 3), (5, 6, 9), (2, 5, 8, 6)]


def build_houses(row_count=2000):
    "A table with correlated, tiny, integer, boolean, constant and timestamp columns."
    rng = np.random.default_rng(0)
    area = rng.normal(100, 20, row_count)
    return pd.DataFrame({'area': area, 'price': 3000 * area + rng.normal(0, 2e4, row_count),
                         'rate': rng.normal(.03, 1e-4, row_count), 'rooms': (area // 25).astype(int),
                         'sold': area > 110, '=year': 2020.5, 'time': 1.8e9 + rng.normal(0, 3, row_count)})


HOUSES = build_houses().astype(float)
VARYING_COLUMNS = HOUSES.columns.drop('=year')


@pytest.fixture(scope='module')
def table_learner():
    torch.manual_seed(0)
    learn = fd.diffusion_learner(Loaders.from_tensors(build_houses()))
    learn.fit_for(epochs=50)
    return learn


@pytest.fixture(scope='module')
def table_samples(table_learner):
    return pd.DataFrame(table_learner.sample(2000, seed=0).numpy(), columns=HOUSES.columns)


def test_table_samples_match_mean_and_std(table_samples):
    assert ((table_samples.mean() - HOUSES.mean()).abs() / HOUSES.std())[VARYING_COLUMNS].max() < .2
    assert (table_samples.std() / HOUSES.std())[VARYING_COLUMNS].between(.85, 1.15).all()


def test_constant_and_integer_columns_are_exact(table_samples):
    assert (table_samples['=year'] == 2020.5).all()
    assert set(table_samples.sold) == {0, 1}
    assert set(table_samples.rooms) <= set(HOUSES.rooms)


def test_table_samples_match_correlations_without_memorization(table_samples):
    differences = table_samples[VARYING_COLUMNS].corr() - HOUSES[VARYING_COLUMNS].corr()
    error = differences.abs().to_numpy().sum() / 30  # the mean over the off-diagonal entries
    comparison = fd.compare_tensors(HOUSES, table_samples)
    assert error < .06
    assert comparison.correlation_error == pytest.approx(error, abs=1e-3)
    assert comparison.copies < .05


def test_inpainting_imputes_missing_column(table_learner):
    df = build_houses(200)
    incomplete = df.assign(price=np.nan)[df.columns[::-1]]
    imputed = table_learner.sampler.inpaint(incomplete, incomplete.isna(), seed=0).numpy()
    assert np.corrcoef(imputed[:, 1], df.price)[0, 1] > .75
    assert (np.delete(imputed, 1, 1) == df.drop(columns='price').to_numpy(float)).all()


def test_unmasked_missing_value_raises(table_learner):
    df, sampler = build_houses(200), table_learner.sampler
    incomplete = df.assign(price=np.nan)[df.columns[::-1]]
    with pytest.raises(ValueError, match="missing value in column 'price'"):
        sampler.inpaint(incomplete, df.columns == 'area')
    with pytest.raises(ValueError, match="missing value in column 'price'"): sampler.img2img(incomplete)


def test_inpainting_forecasts_signal():
    waves = 50 + 9 * (torch.arange(32) / 3 + torch.rand(600, 1, 1) * 6.28).sin()
    learn = fd.diffusion_learner(Loaders.from_tensors(waves[8:]), fd.Unet(16, 1, (1, 2), attention=1, sides=1))
    learn.fit_for(epochs=35)
    is_future = torch.arange(32) >= 22
    forecast = learn.sampler.inpaint(waves[:8].masked_fill(is_future, torch.nan), is_future, seed=0)
    assert (fd.plain(forecast) - waves[:8])[..., 22:].abs().mean() < 2


@pytest.mark.parametrize('arch', ['unet', 'dit'])
@pytest.mark.parametrize('shape', SHAPES, ids=str)
@pytest.mark.filterwarnings('ignore:The memorization rate')
def test_shape_supports_training_display_saving_and_editing(shape, arch, monkeypatch):
    monkeypatch.setattr('fastdiffusion.sampling.calibration.REFINEMENT_NFE', 8)
    x = torch.randn(24, *shape) * 30 + 500
    conds = dict(aligned=fd.ImageCond(x[:, :1] * 2, dropout=.1), size=fd.VectorCond(range(24)))
    learn = fd.diffusion_learner(Loaders.from_tensors(x, [0, 1] * 12, conds=conds, bs=8), arch=arch,
                                 metrics=fd.quality_metrics(n=4, steps=2))
    learn.fit_for(epochs=1)
    learn.sampler.sampling_function = fd.DDIM_P_Sampling(n_steps=2)
    learn.dls.show_batch(max_n=1)
    learn.show_results(max_n=1)
    assert len(plt.get_fignums()) == 2

    learn.save_pretrained('model')
    sampler, options = fd.load_sampler('model'), dict(label=1, aligned=x[0, :1], size=3, guidance=2, seed=0, steps=2)
    samples = sampler.sample(4, **options)
    assert samples.shape == (4, *shape)
    assert get_max_error(samples, learn.sample(4, **options)) == 0
    assert 400 < samples.mean() < 600
    assert samples._repr_png_().startswith(b'\x89PNG')

    assert sampler.interpolate(x[0], x[1], n=2, **options).shape == sampler.img2img(x[:2].numpy(), **options).shape
    assert len(fd.compare_tensors(x, samples).spread) == shape[0]
    if arch == 'unet' and len(shape) < 3: assert sampler.calibrate(2).error > 0


@pytest.mark.parametrize('shape, arch', [((4,), 'unet'), ((1, 6, 6, 6), 'unet'), ((2, 20), 'dit')])
def test_resumed_weights_match_uninterrupted_run(shape, arch):
    def train_weights(*cbs):
        torch.manual_seed(0)
        learn = fd.diffusion_learner(Loaders.from_tensors(torch.randn(16, *shape), bs=8), arch=arch)
        learn.fit_for(epochs=2, cbs=list(cbs))
        return get_fingerprints(learn)
    with pytest.raises(InjectedError): train_weights(make_checkpoint(), AtStep(3))
    assert train_weights(make_checkpoint(resume=True)) == train_weights()


def build_smooth_signals(): return (torch.arange(96) * .1 + 7 * torch.rand(256, 1, 1)).sin()


def test_bands_reduce_high_frequency_noise():
    signals = build_smooth_signals()
    def measure_roughness(network):
        learn = fd.diffusion_learner(Loaders.from_tensors(signals), network)
        learn.fit_for(epochs=8)
        return fd.compare_tensors(signals, learn.sample(32, seed=0)).roughness[0], learn.model.config
    with_bands, config = measure_roughness(None)
    without_bands, _ = measure_roughness(fd.Unet(**config | dict(bands=0)))
    assert with_bands < without_bands / 1.5


def test_x0_target_disables_bands():
    assert not fd.diffusion_learner(Loaders.from_tensors(build_smooth_signals()), target='x0').model.config['bands']
