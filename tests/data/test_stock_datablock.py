"The batch transforms on a stock `DataBlock` and `Learner`."
import pickle

import matplotlib.pyplot as plt
import pytest
import torch
from fastai.vision.all import PILImage, TensorImage, ToTensor, aug_transforms, cifar_stats
from helpers import get_max_error, make_stock_dls, make_stock_learner, run_python

import fastdiffusion.all as fd
from fastdiffusion.data.transforms import get_noising_transform


def get_panel_captions(): return [label.get_text() for label in plt.gcf().axes[0].get_xticklabels()]


@pytest.mark.parametrize('workers', [0, 2])
def test_target_equals_added_noise(image_directory, workers):
    dls = make_stock_dls(image_directory, fd.Unet(8), num_workers=workers)
    batch = next(iter(dls.valid))
    assert type(batch) is fd.DiffusionTuple
    assert list(map(type, batch)) == [TensorImage, fd.TensorStep, fd.TensorNoise]
    x, t, y = (fd.plain(item).cpu() for item in batch)
    mean, std = (torch.tensor(stat).view(3, 1, 1) for stat in cifar_stats)
    x0 = torch.stack([fd.plain(ToTensor()(PILImage.create(file))) for file in dls.valid.items]) / 255
    alpha_bar = (1 - torch.linspace(1e-4, .02, 1000)).cumprod(0)[t].view(-1, 1, 1, 1)
    assert get_max_error(x, alpha_bar.sqrt() * (x0 - mean) / std + (1 - alpha_bar).sqrt() * y) < 1e-3
    assert abs(y.std() - 1) < .05
    assert abs(y.mean()) < .05
    assert get_max_error(dls.decode(batch).x0, x0 * 255) <= 1.001


def test_batch_type_survives_pickling(image_directory):
    batch = make_stock_dls(image_directory, fd.Unet(8)).one_batch()
    assert type(pickle.loads(pickle.dumps(batch))) is fd.DiffusionTuple


def test_sampler_runs_only_on_rows_of_show_results(image_directory):
    batch_sizes = []
    learn = make_stock_learner(image_directory, sampler=lambda x, t: batch_sizes.append(len(x)) or x)
    learn.dls.show_batch()
    assert (batch_sizes, get_panel_captions()) == ([], ['noised', 'original'])
    learn.show_results(max_n=3, show_noise=True)
    assert batch_sizes == [3]
    assert get_panel_captions() == ['noised', 'original', 'one step', 'sampled', 'noise', 'predicted noise']


@pytest.mark.parametrize('target', ['eps', 'x0', 'v'])
def test_exact_prediction_is_displayed_as_original(image_directory, target):
    dls = make_stock_dls(image_directory, fd.Unet(8), fd.DDPM_Q_Sampling(target=target))
    batch = dls.one_batch()
    dls.show_results(batch, fd.plain(batch.y), max_n=1)
    _, original, one_step, _ = (torch.tensor(image.get_array().data) for image in plt.gcf().axes[0].images)
    assert get_max_error(original, one_step) == 0
    assert original.std() > .02


@pytest.mark.parametrize('is_fast', [False, True])
@pytest.mark.parametrize('cond', [None, 'label', 'image'])
def test_stock_learner_trains_displays_and_samples(image_directory, cond, is_fast):
    network = fd.Unet(8, 3, mults=(1, 2), n_classes=2 * (cond == 'label'), cond_channels=3 * (cond == 'image'))
    learn = make_stock_learner(image_directory, network, cond=cond, tfms=[fd.LabelDropout(), *aug_transforms()])
    if is_fast: learn.to_fast()
    learn.fit_flat_cos(3, 1e-2)
    assert learn.recorder.losses[-1] < .8 * learn.recorder.losses[0]
    learn.show_results(max_n=2)
    assert (plt.gcf().axes[0].get_title()[:3] in ('cat', 'dog')) == (cond == 'label')
    options = {None: {}, 'label': dict(label='dog', guidance=2),
               'image': dict(cond=torch.zeros(2, 3, 16, 16).byte())}[cond]
    assert get_noising_transform(learn.dls).p_sampler.sample(2, **options).shape == (2, 3, 16, 16)


def test_pixels_block_resizes(image_directory):
    assert make_stock_dls(image_directory, fd.Unet(8), image=lambda: fd.PixelsBlock(12)).one_batch().x.shape == (16, 3,
                                                                                                                 12, 12)


def test_sampler_with_mismatched_target_raises():
    sampler = fd.Diffusion_P_Sampler(fd.Unet(8), fd.DDIM_P_Sampling(predicts_x=True))
    with pytest.raises(ValueError, match="target 'x0'"): fd.DiffusionSamplingTransform(fd.DDPM_Q_Sampling(), sampler)


def test_data_set_smaller_than_batch_raises(image_directory):
    with pytest.raises(ValueError, match='too few for one batch'): make_stock_learner(image_directory, bs=500).fit(1)


def test_import_does_not_change_fastai_classifier(image_directory):
    script = f'''
from fastai.vision.all import *
def classify():
    set_seed(0)
    dls = ImageDataLoaders.from_folder('{image_directory}', valid_pct=.2, bs=16, num_workers=0, device='cpu',
                                       batch_tfms=Normalize.from_stats(*cifar_stats, cuda=False))
    learn = Learner(dls, nn.Sequential(Flatten(), nn.Linear(768, 2)))
    learn.fit(1)
    return learn.validate(), dls.decode(dls.one_batch())[0].sum().item()
cuda_calls, torch.cuda._lazy_init = [], lambda real=torch.cuda._lazy_init: cuda_calls.append(1) or real()
expected = classify()
cuda_calls.clear()
from fastdiffusion.all import *
assert not cuda_calls, 'the import initialized CUDA'
assert classify() == expected
assert 'diffusers' not in sys.modules'''
    run_python(script)
