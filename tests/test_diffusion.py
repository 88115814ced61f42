"A model's `Diffusion` survives saving, fine-tuning and export, and nothing modifies it implicitly."
import ast
import inspect
import json
import typing
from dataclasses import FrozenInstanceError
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from diffusers import UNet2DModel
from fastai.vision.all import Learner
from helpers import (
    get_max_error,
    make_images,
    make_oracle_sampler,
    make_stock_dls,
    make_stock_learner,
    make_unet2d,
    make_unet_sampler,
    run_python,
)
from outsiders import Level, Mixer, Renewing

import fastdiffusion.all as fd
from fastdiffusion.data.transforms import get_noising_transform


def test_custom_components_train_save_load_and_sample():
    light = np.linspace(40, 220, 256)
    images = torch.tensor(light).byte().view(-1, 1, 1, 1).expand(-1, 1, 4, 4)
    dls = fd.DiffusionDataLoaders.from_arrays(images, conds=dict(light=Level(light)), bs=32, channels_last=False)
    learn = fd.diffusion_learner(dls, Mixer(16, 64), target='x0')
    learn.fit_for(epochs=25)
    learn.sampler.sampling_function = Renewing(kept=.5, n_steps=6)
    learn.show_results(max_n=1)
    assert 40 <= int(plt.gcf().axes[0].get_title().partition(',')[0]) <= 220
    samples = learn.sample(light=[60, 200], guidance=1.1, seed=0)
    assert get_max_error(samples.float().mean((1, 2, 3)), torch.tensor([60, 200])) < 15
    assert learn.sample(3).shape == (3, 1, 4, 4)
    assert learn.sampler.calibrate(2, light=[60, 130, 200]).error >= 0
    learn.save_pretrained('model')
    lines = run_python(f"""
import sys, fastdiffusion.all as fd
sys.path.append({str(Path(__file__).parent)!r})
try: fd.load_sampler('model')
except ValueError as error: print('outsiders' not in sys.modules and error)
import outsiders
print(fd.load_sampler('model').sample(light=[60, 200], guidance=1.1, seed=0).tolist())""").splitlines()
    assert 'custom MixerAdapter' in lines[0]
    assert json.loads(lines[1]) == samples.tolist()


@pytest.mark.parametrize('shape', [(3,), (2, 16), (2, 3, 4, 5)])
def test_sampling_supports_any_spatial_ndim(shape):
    sampler = make_oracle_sampler(.1, .3, shape=shape, space=fd.Space((5.,), (2.,), pixels=False))
    exact = sampler.sample(400, steps=100, seed=0)
    assert exact.shape == (400, *shape)
    assert abs(exact.mean() - 5.2) < .06
    assert abs(exact.std() - .6) < .06
    assert get_max_error(sampler.sample(noise=sampler.invert(exact, steps=100), steps=100), exact) < .02
    assert sampler.calibrate(3).kept
    assert get_max_error(sampler.sample(400, steps=3, seed=0), exact) < .1


def test_loaders_do_not_modify_complete_sampler(image_directory):
    make_unet_sampler(3).save_pretrained('model')
    sampler = fd.load_sampler('model')
    diffusion, transform = sampler.diffusion, fd.DiffusionSamplingTransform(p_sampler=sampler)
    assert (transform.q.ns.name, transform.q.target.name) == ('CosineNoiseSchedule', 'v')
    dls = make_stock_dls(image_directory, None, sampler.q, sampler=sampler)
    assert sampler.diffusion is diffusion
    assert get_noising_transform(dls).p_sampler.shape == (3, 16, 16)


def test_transform_raises_on_process_that_differs_from_loaded_sampler():
    make_unet_sampler(3).save_pretrained('model')
    with pytest.raises(ValueError, match='was trained with'):
        fd.DiffusionSamplingTransform(fd.DDPM_Q_Sampling(), fd.load_sampler('model'))


def test_diffusion_is_immutable():
    with pytest.raises(FrozenInstanceError): make_unet_sampler().diffusion.shape = None


def test_batch_does_not_modify_sampler(image_directory):
    sampler = get_noising_transform(dls := make_stock_dls(image_directory, fd.Unet(8))).p_sampler
    diffusion = sampler.diffusion
    assert diffusion.is_complete
    assert dls.one_batch()
    assert sampler.diffusion is diffusion


@pytest.mark.parametrize('solver', [
    fd.DDIM_P_Sampling(n_steps=7, eta=.3, spacing='karras'), fd.UniPC_P_Sampling(order=3, spacing=[900, 400, 90, 5]),
    fd.DDPM_P_Sampling(n_steps=5, variance='posterior'), fd.RePaint_P_Sampling(n_steps=7, resample=2),
    'dpm++sde', 'heun'])
def test_saved_model_keeps_solver(solver):
    sampler = make_unet_sampler(sampling_function=solver, clip=fd.Threshold(.9, 2.))
    sampler.save_pretrained('model')
    assert get_max_error(fd.load_sampler('model', dtype=torch.float32).sample(2, seed=0),
                         sampler.sample(2, seed=0)) == 0


def test_custom_target_never_loads_as_built_in():
    sampler = make_unet_sampler()
    sampler.q = fd.DDPM_Q_Sampling(noise_schedule='cosine', target=fd.Target('v', lambda alpha, sigma: (sigma, -alpha)))
    sampler.save_pretrained('model')
    assert get_max_error(fd.load_sampler('model', dtype=torch.float32).sample(2, seed=0),
                         sampler.sample(2, seed=0)) == 0
    fd.Target('v', lambda alpha, sigma: (-1., 1.))
    with pytest.raises(ValueError, match="another target called 'v'"): fd.load_sampler('model')


@pytest.mark.parametrize('variance, variance_type', [('beta', 'fixed_large'), ('posterior', 'fixed_small')])
def test_fine_tuning_and_export_keep_base_settings(variance, variance_type):
    base = fd.Diffusion_P_Sampler(make_unet2d(), 'ddim', space=fd.Space(), shape=(1, 8, 8), clip=fd.Threshold(.9, 2.),
                                  variance=variance)
    base.model.down_blocks.requires_grad_(False)
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(8), bs=8), base)
    learn.fit(1)
    assert learn.sampler.diffusion.config()['sampling'] == base.diffusion.config()['sampling']
    get_weights = lambda name: [next(getattr(each.model, name).parameters()) for each in (learn, base)]
    assert get_max_error(*get_weights('down_blocks')) == 0 < get_max_error(*get_weights('up_blocks'))
    fd.export_diffusers(learn.sampler, 'out')
    assert json.loads(Path('out/scheduler/scheduler_config.json').read_text())['variance_type'] == variance_type
    assert fd.load_sampler('out').variance == variance


def get_muon_weight_names(learn):
    return {name for name, p in learn.model.named_parameters() if 'second' not in learn.opt.state[p]}


def test_network_subclass_inherits_adapter():
    class CustomUNet2D(UNet2DModel): pass

    class CustomUnet(fd.Unet): pass
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(20), list(range(20)), bs=10)
    for net in CustomUNet2D.from_config(make_unet2d(num_class_embeds=21).config), CustomUnet(16, 1, n_classes=20):
        (learn := fd.diffusion_learner(dls, net)).fit(1)
        assert learn.sample(2, label=3, guidance=2, steps=2).shape == (2, 1, 8, 8)
    muon_names = get_muon_weight_names(learn)
    assert 'middle.0.first.weight' in muon_names
    assert 'embedding.label.weight' not in muon_names
    learn.save_pretrained('model')
    with pytest.raises(ValueError, match='custom CustomUnet'): fd.load_sampler('model')  # its `forward` may differ


def test_fastai_learner_samples_and_saves(image_directory):
    for cbs in [], [fd.EMA]:
        learn = make_stock_learner(image_directory, cbs=cbs)
        learn.fit(1), learn.save_pretrained('model', overwrite=True)
        assert get_max_error(fd.load_sampler('model').sample(2, seed=0), learn.sample(2, seed=0)) == 0
    second = Learner(learn.dls, learn.model, fd.mse_loss_weighted, cbs=[fd.FlattenCallback, fd.EMA])
    assert get_noising_transform(second.dls).p_sampler.model is second.ema.average
    assert learn.sampler.model is learn.ema.average


def test_load_sampler_declares_return_type():
    assert typing.get_type_hints(fd.load_sampler)['return'] is fd.Diffusion_P_Sampler


def test_sampler_members_are_defined_in_class_body():
    "An editor cannot complete a member that is patched in at import time."
    body = ast.parse(inspect.getsource(fd.Diffusion_P_Sampler)).body[0].body
    methods = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    attributes = {name.id for node in body if not isinstance(node, ast.FunctionDef) for name in ast.walk(node)
                  if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)}
    assert {name for name in vars(fd.Diffusion_P_Sampler) if not name.startswith('_')} <= methods | attributes
