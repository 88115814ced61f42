"Classifier-free guidance and guidance by a weaker model."
import pytest
import torch
from helpers import get_max_error, make_oracle_sampler

import fastdiffusion.all as fd


def create_labeled_oracle(means=(-.2, .2, 0.)):
    "Label i is the constant image means[i]; the null label is the last."
    sampler, calls = make_oracle_sampler(space=fd.Space(), labels=['dark', 'light']), []
    def net(x, t, cond):
        calls.append(cond.tolist())
        return fd.GaussianOracle(sampler.q, torch.tensor(means)[cond].view(-1, 1, 1, 1), 0.)(x, t)
    sampler.model = net
    return sampler, calls


@pytest.mark.parametrize('guidance, value, batch', [(0, 0., [-1]), (1, .2, [1]), (3, .6, [-1, 1])])
def test_guidance_extrapolates_from_null_label(guidance, value, batch):
    sampler, calls = create_labeled_oracle()
    assert get_max_error(sampler.sample(1, label='light', guidance=guidance, steps=50),
                         torch.tensor(127.5 * (1 + value))) <= .51
    assert calls == [batch] * 50


def test_guidance_applies_only_within_interval():
    sampler, calls = create_labeled_oracle()
    sampler.sample(1, label='dark', guidance=2, guidance_interval=(.5, 2), spacing=[999, 600, 400, 100])
    assert [len(call) for call in calls] == [1, 2, 2, 1]


def test_guidance_extrapolates_from_weaker_model():
    strong, weak = (make_oracle_sampler(mean, 0., space=fd.Space(), target=target)
                    for mean, target in ((.2, 'v'), (0., 'x0')))
    assert get_max_error(strong.sample(1, guide=weak, guidance=3), torch.tensor(204)) == 0
