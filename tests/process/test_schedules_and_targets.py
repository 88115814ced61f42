"Noise schedules, prediction targets and the forward process."

import pytest
import torch
from helpers import get_max_error
from hypothesis import given
from hypothesis import strategies as st

import fastdiffusion.all as fd
from fastdiffusion.process.schedules import SCHEDULES
from fastdiffusion.process.targets import TARGETS
from fastdiffusion.sampling.spacing import get_noise_ratio


@pytest.mark.parametrize('n_steps', [10, 200, 1000, 4000])
@pytest.mark.parametrize('name', SCHEDULES)
def test_last_timestep_is_almost_pure_noise(name, n_steps):
    ns = SCHEDULES[name](n_steps=n_steps)
    assert ns.n_steps == len(ns.betas) == n_steps
    assert ns.level(n_steps - 1).alpha < .015


@given(st.sampled_from(list(SCHEDULES)), st.floats(0, 999))
def test_time_inverts_schedule(name, t):
    ns = SCHEDULES[name]()
    assert ns.time(get_noise_ratio(ns, t)) == pytest.approx(t, abs=1e-6)


@given(st.sampled_from(list(SCHEDULES)), st.floats(0, 999))
def test_tensor_and_scalar_levels_agree(name, t):
    ns = SCHEDULES[name]()
    assert ns(torch.tensor(t)).sigma.item() == pytest.approx(ns.level(t).sigma, rel=1e-4)


@given(st.sampled_from(list(SCHEDULES)), st.sampled_from(list(TARGETS)), st.integers(0, 990))
def test_split_recovers_image_and_noise(schedule, target, t):
    if (schedule, target) == ('flow', 'eps'): return
    q, (x, noise) = fd.DDPM_Q_Sampling(noise_schedule=schedule, target=target), torch.randn(2, 3, 2, 4, 5).double()
    image, eps = q.split(q(x, noise, t), q.training_target(x, noise, t), t)
    assert get_max_error(image, x) < 1e-4
    assert get_max_error(eps, noise) < 1e-4


def test_singular_target_raises():
    with pytest.raises(ValueError, match="'eps'.*FlowNoiseSchedule.*'v'"): fd.DDPM_Q_Sampling(noise_schedule='flow')


def test_unknown_target_raises():
    with pytest.raises(ValueError, match='Unknown target'): fd.DDPM_Q_Sampling(target='score')


def test_out_of_range_timestep_raises():
    with pytest.raises(ValueError, match='from 0 to 999'): fd.DDPM_Q_Sampling()(*torch.zeros(2, 1, 1, 2, 2), 1000)


def test_levels_stay_float32_under_autocast():
    with torch.autocast('cpu', torch.bfloat16):
        assert fd.LinearNoiseSchedule()(torch.tensor([1.])).alpha.dtype == torch.float32
