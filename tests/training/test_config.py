"An argument changes only its own field of the run configuration."
import pytest
import torch
from helpers import make_images

import fastdiffusion.all as fd
from fastdiffusion.training.settings import get_run_recipe


def describe_run(size=16, **options):
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(32, 3, size, size), bs=8)
    learn = fd.diffusion_learner(dls, seconds=1, **options)
    learn.create_opt()
    return learn.sampler.diffusion.config() | dict(
        objective=type(learn.objective), middle=get_run_recipe(learn)['middle'], optimizer=learn.run_config.optimizer)


def get_changed_fields(before, after): return {name for name in before if before[name] != after[name]}


@pytest.mark.parametrize('size', [16, 96])
@pytest.mark.parametrize('options', [dict(target='v'), dict(schedule='cosine'), dict(weights=fd.min_snr_weights)])
def test_explicit_default_or_loss_weights_changes_no_other_field(size, options):
    assert describe_run(size, **options) == describe_run(size)


def test_target_changes_only_process():
    assert get_changed_fields(describe_run(), describe_run(target='x0')) == {'process'}


def test_fine_tuning_accepts_only_process_of_base_model():
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(8))
    base = fd.diffusion_learner(dls).sampler
    assert fd.diffusion_learner(dls, base, 'cosine', 'v').sampler.q.matches(base.q)
    with pytest.raises(ValueError, match='keeps its own'): fd.diffusion_learner(dls, base, target='eps')


def test_repr_and_log_show_configuration(caplog):
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(16), bs=8), lr=.002)
    with caplog.at_level('INFO', 'fastdiffusion'): learn.fit(1)
    assert 'bs=8, lr=0.002' in repr(learn)
    assert str(learn.run_config) in caplog.text


def test_default_step_bypasses_fastai_events():
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(16), bs=8))
    learn.fit_for(.1, cbs=[fd.Checkpoint('saves'), fd.LivePreview(lambda grid: None)])
    assert not learn.fast_path.uses_events


@pytest.mark.parametrize('reset', [lambda learn: learn.fit(1, reset_opt=True), lambda learn: learn.export()])
def test_unfreeze_reaches_every_weight_after_optimizer_is_recreated(reset):
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(16), bs=8))
    learn.freeze()
    reset(learn)
    learn.unfreeze()
    learn.fit(1)
    assert all(p.requires_grad and p in learn.opt.state for p in learn.model.parameters())


def test_initially_frozen_weights_stay_frozen():
    network = fd.Unet(8, 1)
    before = network.stem.requires_grad_(False).weight.clone()
    fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(16), bs=8), network).fine_tune(2)
    assert torch.equal(network.stem.weight, before)
