"Loss weights against their closed forms."
from functools import partial

import pytest
import torch

import fastdiffusion.all as fd
from fastdiffusion.training.losses import compute_timestep_weights


def test_infinite_weights_raise():
    with pytest.raises(ValueError, match='finite'): compute_timestep_weights(fd.DDPM_Q_Sampling(), lambda a: a / 0)


@pytest.mark.parametrize('target, get_conversion_factor', [
    ('eps', lambda snr: 1), ('x0', lambda snr: snr), ('v', lambda snr: snr / (snr + 1))])
def test_weights_match_closed_forms(target, get_conversion_factor):
    q = fd.DDPM_Q_Sampling(target=target)
    alpha_bar = (1 - torch.linspace(1e-4, .02, 1000).double()).cumprod(0)
    snr = alpha_bar / (1 - alpha_bar)
    for weight_fn, eps_weights in [(fd.min_snr_weights, snr.clamp(max=5) / snr),
                                   (partial(fd.p2_weights, gamma=.5), (1 + snr)**-.5),
                                   (partial(fd.sigmoid_weights, bias=0.), 1 / (1 + snr))]:
        actual = compute_timestep_weights(q, weight_fn).double()
        torch.testing.assert_close(actual, eps_weights * get_conversion_factor(snr), rtol=1e-4, atol=0)


def test_continuous_weights_match_known_values():
    assert fd.continuous_weights(torch.tensor([.8, .5, .2])).tolist() == pytest.approx([1 / 3, 1 / 3, 1 / 3])
    assert fd.continuous_weights(torch.tensor([.9, .8, .5])).tolist() == pytest.approx([.8, .8, 1 / 3])


@pytest.mark.parametrize('weight_fn', [None, fd.min_snr_weights, fd.p2_weights, fd.sigmoid_weights])
def test_weights_are_finite_at_zero_snr(weight_fn):
    q = fd.DDPM_Q_Sampling(noise_schedule='flow', target='flow')
    assert compute_timestep_weights(q, weight_fn).isfinite().all()
