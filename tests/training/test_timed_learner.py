"The time budget, logging, parameter groups, the loss and the EMA of a fit."
import re
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import (
    Adam,
    Callback,
    MSELossFlat,
    trainable_params,
)
from helpers import get_max_error, make_small_learner

import fastdiffusion.all as fd
from fastdiffusion.training.losses import compute_timestep_weights


def test_fit_for_anneals_by_elapsed_time(monkeypatch):
    learn = make_small_learner()
    monkeypatch.setattr('fastdiffusion.training.time_budget.time', SimpleNamespace(monotonic=partial(next, count())))
    learn.fit_for(40, lr=1e-3)
    lrs = learn.recorder.lrs
    assert (len(lrs), len(learn.recorder.values), max(lrs)) == (40, 2, 1e-3)
    assert lrs[0] < 1e-4 > lrs[-1]


def test_terminal_gets_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr('sys.stdout.isatty', lambda: True)
    make_small_learner().fit_for(.2)
    assert '\r' in capsys.readouterr().out


def test_redirected_output_gets_one_line_per_epoch(monkeypatch, capsys):
    monkeypatch.setattr('sys.stdout.isatty', lambda: False)
    make_small_learner().fit_for(.2)
    assert re.fullmatch(r'epoch 0, train_loss [\d.]+, valid_loss [\d.]+, time .*\n', capsys.readouterr().out)


def test_nan_loss_raises_with_step_and_does_not_update_ema():
    class InjectNaN(Callback):
        def after_pred(self):
            if self.train_iter == 2: self.learn.pred = self.pred * torch.nan
    learn = make_small_learner()
    with pytest.raises(FloatingPointError, match='step 3'): learn.fit(2, cbs=InjectNaN())
    assert learn.ema.updates == 2
    assert learn.sample(1).shape == (1, 1, 8, 8)
    assert not torch.is_autocast_enabled('cpu')


def test_ema_weights_steps_by_power_of_step_index():
    learn, history = make_small_learner(), []
    learn.fit(12, cbs=Callback(after_step=lambda cb: history.append(cb.model.head.weight.detach().clone())))
    step_weights = (torch.arange(len(history) + 1) / len(history)).pow(17).diff()  # the integral of n^16 over each step
    expected = torch.tensordot(step_weights, torch.stack(history), 1)
    assert get_max_error(learn.ema.average.head.weight, expected) < 1e-7 < 1e-5 < get_max_error(history[-1], expected)


@pytest.mark.parametrize('options', [{}, dict(opt_func=partial(Adam))])
def test_optimizer_state_of_single_group_loads_into_three_groups(options):
    (old := make_small_learner(splitter=trainable_params, **options)).fit(1)
    old.save('old')
    new = make_small_learner(**options).load('old')
    state = lambda learn, p: learn.opt.state[p]['grad_avg' if options else 'first']
    assert len(new.opt.param_groups) == 3
    assert all(get_max_error(state(old, a), state(new, b)) == 0
               for a, b in zip(old.model.parameters(), new.model.parameters(), strict=True))


@pytest.mark.parametrize('loss_func, power', [(F.l1_loss, 1), (torch.nn.L1Loss(), 1), (MSELossFlat(), 2),
                                              (lambda a, b: (a - b).abs().pow(3).mean(), 3)])
def test_timestep_weights_apply_to_any_loss(loss_func, power):
    learn = make_small_learner(32, loss_func=loss_func, weights=fd.min_snr_weights)
    batch, weights = next(iter(learn.dls.valid)), compute_timestep_weights(learn.sampler.q, fd.min_snr_weights)
    expected = fd.plain(batch.y).abs().pow(power).flatten(1).mean(1) * weights[fd.plain(batch.t).flatten()]
    assert learn.validate(dl=[batch])[0] == pytest.approx(expected.mean().item(), rel=1e-3)  # the prediction is zero
    learn.fit(1)
    assert learn.model.head.weight.any()
