"Validation and discoverability of the keywords of `sample`."
import inspect

import pytest
import torch
from helpers import make_oracle_sampler, make_unet_sampler

import fastdiffusion.all as fd


@pytest.mark.parametrize('options, message', [
    (dict(steps=0), 'from 1 to 1000'), (dict(steps=1001), 'from 1 to 1000'), (dict(n=0), 'n must be'),
    (dict(n=10**9), 'n must be'), (dict(solver='euler'), 'choose from ddpm'),
    (dict(spacing=[5, 50]), 'strictly decreasing'),
    (dict(noise=torch.zeros(2, 3, 8, 8)), 'noise must be'), (dict(label='cat'), 'without labels'),
    (dict(guidance=2), 'no labels'), (dict(solver=fd.DDIM_P_Sampling(noise_schedule='linear')), 'levels differ')])
def test_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message): make_unet_sampler().sample(**options)


@pytest.mark.parametrize('options, message', [
    (dict(label='cow'), 'cat, dog'), (dict(guidance=2), 'cat, dog'),
    (dict(n=3, label=['cat', 'dog']), 'different numbers')])
def test_invalid_label_request_raises(options, message):
    with pytest.raises(ValueError, match=message): make_unet_sampler(labels=['cat', 'dog']).sample(**options)


@pytest.mark.parametrize('options, expected', [(dict(prompt='a cat'), 'text'), (dict(guidance_scale=2), 'guidance')])
def test_diffusers_keyword_suggests_equivalent(options, expected):
    sampler = make_oracle_sampler(conditions=dict(text=fd.TextCond()))
    with pytest.raises(ValueError, match=f"Did you mean '{expected}'"): sampler.sample(**options)


def test_signature_of_sample_shows_options():
    assert 'guidance' in inspect.signature(make_oracle_sampler().sample).parameters
