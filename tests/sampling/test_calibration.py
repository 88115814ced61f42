"Calibration: its accuracy, and the requests that it applies to."
import copy
from pathlib import Path

import pytest
import torch
from helpers import get_max_error, make_images, make_oracle_sampler, make_unet_sampler, run_failing

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.sampling.options import Options
from fastdiffusion.sampling.plan import SamplingPlan

TENSOR_SPACE = fd.Space((0.,), (1.,), pixels=False)  # samples are not rounded
CALIBRATED_OPTIONS = dict(steps=3, label='a', guidance=2)


def uses_calibration(sampler, noise=None, **options):
    return SamplingPlan(sampler, Options(**options), None, noise).calibrated_solver is not None


@pytest.fixture(scope='module')
def calibrated_sampler():
    torch.manual_seed(0)
    sampler = make_unet_sampler(labels=['a', 'b'])
    assert sampler.calibrate(**CALIBRATED_OPTIONS).kept
    return sampler


@pytest.mark.parametrize('schedule, target, shape', [
    ('linear', 'eps', (3, 8, 8)), ('cosine', 'v', (1, 7, 12)), ('flow', 'flow', (5, 4, 6)), ('edm', 'edm', (4, 1, 9)),
    ('sigmoid', 'x0', (2, 5, 5))])
def test_calibration_approaches_exact_solution_on_gaussian_data(schedule, target, shape):
    sampler, noise = make_oracle_sampler(.1, .3, schedule, target, shape, space=TENSOR_SPACE), torch.randn(8, *shape)
    exact = sampler.sample(noise=noise, steps=300)
    before = get_max_error(sampler.sample(noise=noise, steps=3), exact)
    assert sampler.calibrate(3).kept
    assert get_max_error(sampler.sample(noise=noise, steps=3), exact) < before / 5


@pytest.mark.parametrize('label', ['a', 'b'])
def test_calibration_applies_to_every_label(calibrated_sampler, label):
    assert uses_calibration(calibrated_sampler, **CALIBRATED_OPTIONS | dict(label=label))


@pytest.mark.parametrize('change', [
    dict(steps=4), dict(guidance=3), dict(guidance=1, label=None), dict(solver='unipc'), dict(spacing='karras'),
    dict(guidance_interval=(1, 2)), dict(noise=torch.zeros(1, 1, 16, 16))], ids='-'.join)
def test_calibration_does_not_apply_to_other_options(calibrated_sampler, change):
    assert not uses_calibration(calibrated_sampler, **CALIBRATED_OPTIONS | change)


def test_saved_calibration_gives_same_samples(calibrated_sampler):
    calibrated_sampler.save_pretrained('model')
    loaded = fd.load_sampler('model', dtype=torch.float32)
    assert get_max_error(*(each.sample(2, seed=0, **CALIBRATED_OPTIONS) for each in (loaded, calibrated_sampler))) <= 1


def test_changing_weights_invalidates_calibration(calibrated_sampler):
    sampler = copy.deepcopy(calibrated_sampler)
    sampler.save_pretrained('model')
    assert uses_calibration(sampler, **CALIBRATED_OPTIONS)
    sampler.model.head.weight.data[0, 0, 0, 0] += 1e-3
    assert not uses_calibration(sampler, **CALIBRATED_OPTIONS)
    sampler.save_pretrained('model', overwrite=True)
    assert not fd.load_sampler('model').calibrations


def test_calibration_preserves_global_random_state(monkeypatch):
    monkeypatch.setattr('fastdiffusion.sampling.calibration.REFINEMENT_NFE', 24)
    sampler = make_unet_sampler(labels=['a', 'b'])
    state = torch.get_rng_state()
    sampler.calibrate(**CALIBRATED_OPTIONS)
    assert torch.equal(state, torch.get_rng_state())


def test_calibration_is_discarded_unless_error_is_lower():
    class Perfect(fd.Solver):
        def step(self, past, to, noise): return past[-1].x0
    sampler = make_oracle_sampler(.5, 0., target='x0', space=TENSOR_SPACE, sampling_function=Perfect())
    assert not sampler.calibrate(3).kept
    assert not sampler.calibrations


def test_paired_calibration_generalizes_to_new_images():
    q = fd.DDPM_Q_Sampling(noise_schedule='cosine', target='v')
    predict_near_condition = lambda x, t, cond: fd.GaussianOracle(q, cond / 2, .1)(x, t)
    sampler = fd.Diffusion_P_Sampler(predict_near_condition, q=q, space=fd.Space(), shape=(1, 8, 8),
                                     cond_shape=(1, 4, 4))
    request = dict(cond=make_images(4, 1, 4, 4, seed=1), seed=0)
    exact = sampler.sample(steps=200, **request)
    before = get_max_error(sampler.sample(steps=2, **request), exact)
    assert sampler.calibrate(2, cond=make_images(40, 1, 4, 4)).kept
    assert uses_calibration(sampler, steps=2, **request)
    assert get_max_error(sampler.sample(steps=2, **request), exact) <= 2 < before / 4


def test_command_adds_calibration_and_preserves_weights():
    make_unet_sampler().save_pretrained('model')
    weights = Path('model/model.safetensors').read_bytes()
    assert main('calibrate model --steps 3'.split()) == 0
    assert 'steps must be from 1 to 50' in run_failing('calibrate model --steps 51')
    assert uses_calibration(fd.load_sampler('model'), steps=3)
    assert Path('model/model.safetensors').read_bytes() == weights
