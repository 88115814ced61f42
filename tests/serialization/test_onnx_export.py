"The exported sampler against `sample`, under onnxruntime and `torch.export`."
import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch
from helpers import get_max_error, make_images, make_unet2d, make_unet_sampler, randomize_zeros, run_failing

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.sampling.multistep import SOLVERS

FORMAT_1, FORMAT_2 = (Path(__file__).parent.parent / name for name in ('format1', 'format2'))


def run_onnx(noise, **inputs):
    session = onnxruntime.InferenceSession('web/model.onnx')
    assert [each.name for each in session.get_inputs()] == ['noise', *inputs]
    feed = {name: value.numpy() for name, value in dict(noise=noise, **inputs).items()}
    return torch.tensor(session.run(['samples'], feed)[0])


@pytest.fixture(scope='module')
def exported_directory(tmp_path_factory):
    "The output of `fastdiffusion export` for a model that is calibrated at 2 steps."
    directory = tmp_path_factory.mktemp('onnx') / 'web'
    assert main(['export', str(FORMAT_1 / 'model'), '--out', str(directory), *'--format onnx --steps 2'.split()]) == 0
    return directory


@pytest.mark.parametrize('n', [1, 3, 7])
def test_calibrated_export_matches_sampler_at_any_batch_size(exported_directory, n):
    shutil.copytree(exported_directory, 'web')
    sampler, noise = fd.load_sampler(FORMAT_1 / 'model', dtype=torch.float32), torch.randn(n, 1, 8, 8)
    assert get_max_error(run_onnx(noise, label=torch.ones(n).long()),
                         sampler.sample(noise=noise, label='../x', steps=2)) <= 1


def test_metadata_has_vocabulary(exported_directory):
    metadata = onnxruntime.InferenceSession(exported_directory / 'model.onnx').get_modelmeta().custom_metadata_map
    assert json.loads(metadata['fastdiffusion'])['names'] == dict(label=fd.load_sampler(FORMAT_1 / 'model').labels)


def test_export_has_no_local_path(exported_directory):
    assert b'.py' not in (exported_directory / 'model.onnx').read_bytes()


def test_command_does_not_overwrite_export(exported_directory):
    shutil.copytree(exported_directory, 'web')
    shutil.copytree(FORMAT_1 / 'model', 'model')
    assert 'already holds an ONNX model' in run_failing('export model --out web --format onnx')


def test_command_suggests_onnx_for_unet():
    shutil.copytree(FORMAT_2 / 'pictures', 'model')
    assert '--format onnx' in run_failing('export model --out web')


@pytest.mark.parametrize('shape, arch', [((3,), 'unet'), ((2, 9), 'dit'), ((1, 4, 4, 4), 'unet')], ids=str)
@pytest.mark.download
def test_export_matches_sampler_with_every_condition_type(shape, arch):
    x = torch.randn(8, *shape, dtype=torch.float64) * 9 + 1e9
    x[:, 0] = x[:, 0].round()
    conds = dict(a=fd.LabelCond([0, 1] * 4), tags=fd.TagsCond(['x', 'y'] * 4), age=fd.VectorCond(range(8)),
                 text=fd.TextCond(['up', 'down'] * 4), paired=fd.ImageCond(x))
    sizes = dict(channels=shape[0], cond_channels=shape[0], n_classes=2, features=3 + 2 + 385, sides=len(shape) - 1)
    net = fd.Unet(8, mults=(1,), **sizes) if arch == 'unet' else fd.DiT(16, depth=1, patch=2, word_size=385, **sizes)
    dls = fd.DiffusionDataLoaders.from_tensors(x, conds=conds)
    sampler, noise = fd.diffusion_learner(dls, randomize_zeros(net), dtype=torch.float32).sampler, torch.randn(2,
                                                                                                               *shape)
    fd.export_onnx(sampler, 'web', steps=1, guidance=2)
    expected = sampler.sample(noise=noise, steps=1, guidance=2, a=[1, None], tags=[['y'], None], age=[None, 3],
                              text=['up', ''], paired=x[:2])
    actual = run_onnx(noise, a=torch.tensor([1, -1]), tags=torch.tensor([[0, 1], [torch.nan] * 2]),
                      age=torch.tensor([[torch.nan], [3]]),
                      text=sampler.diffusion.conditions['text'].requested(['up', ''], None), paired=x[:2])
    assert actual.dtype == torch.float64
    assert get_max_error(actual, expected) < 1e-2 < get_max_error(expected[0], expected[1])


def test_export_matches_paired_sampler_with_dynamic_thresholding():
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(8, 3), cond='lowres')
    sampler = fd.diffusion_learner(dls, randomize_zeros(fd.Unet(8, mults=(1, 1), cond_channels=3, attention=1)),
                                   dtype=torch.float32).sampler
    sampler.clip, noise, small = 'dynamic', torch.randn(2, 3, 8, 8), make_images(2, 3, 4, 4)
    fd.export_onnx(sampler, 'web', steps=2)
    assert get_max_error(run_onnx(noise, cond=small), sampler.sample(noise=noise, cond=small, steps=2)) <= 1


def test_export_matches_latent_unet2d(autoencoder):
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(4, 3, 16, 16), autoencoder=autoencoder)
    sampler = fd.diffusion_learner(dls, make_unet2d(4), dtype=torch.float32).sampler
    fd.export_onnx(sampler, 'web', steps=1)
    noise = torch.randn(65, *sampler.shape)
    limit = 6 if torch.cpu._is_avx512_bf16_supported() else 1  # `sample` then decodes in bfloat16
    assert get_max_error(run_onnx(noise), sampler.sample(noise=noise, steps=1)) <= limit


@pytest.mark.parametrize('solver', [name for name, create in SOLVERS.items() if not create().stochastic])
def test_module_matches_sampler(solver):
    sampler, noise = make_unet_sampler(), torch.randn(2, 1, 12, 8)
    module = fd.SamplerModule(sampler, size=(12, 8), solver=solver, steps=4)
    assert get_max_error(module(noise), sampler.sample(noise=noise, solver=solver, steps=4)) <= 1


@pytest.fixture
def autoguided_sampler():
    "A model with autoguidance, a stochastic solver and smoothing, which only `reversible=False` enables."
    sampler = fd.load_sampler(FORMAT_2 / 'pictures', dtype=torch.float32)
    sampler.smoothing = 7.
    return sampler


def test_torch_export_matches_non_reversible_sampling(autoguided_sampler):
    noise, options = torch.randn(5, 1, 16, 16), dict(steps=1, reversible=False)
    samples = fd.SamplerModule(autoguided_sampler, **options).exported().module()(noise)
    assert get_max_error(samples, autoguided_sampler.sample(noise=noise, **options)) <= 1
    assert get_max_error(samples, autoguided_sampler.sample(noise=noise, steps=1)) > 1


def test_stochastic_export_matches_sampler_statistics(autoguided_sampler):
    fd.export_onnx(autoguided_sampler, 'web', steps=3, reversible=False)
    noise = torch.randn(3000, 1, 16, 16)  # the step noise differs between the two, so the means differ by about 0.25
    actual = run_onnx(noise).float()
    expected = autoguided_sampler.sample(noise=noise, steps=3, reversible=False).float()
    assert get_max_error(actual.mean(), expected.mean()) < 2
    assert get_max_error(actual.std(), expected.std()) < 2
