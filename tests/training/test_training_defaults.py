"The defaults for images: clusters, augmentation, autoguidance, sampling settings and the optimizer."
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from fastai.vision.all import GradientAccumulation
from helpers import AtStep, get_fingerprints, get_max_error, make_images, make_small_learner

import fastdiffusion.all as fd
from fastdiffusion.models.adapters import compute_fingerprint
from fastdiffusion.sampling.options import Options
from fastdiffusion.sampling.spacing import get_noise_ratio

IMAGES = make_images(64, 3, 16, 16)


def create_learner(x=IMAGES, y=None, **kwargs):
    torch.manual_seed(0)
    net = fd.Unet(16, 3, (1,), n_classes=2 * bool(y), clusters=0 if y else 4)
    return fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(x, y, bs=8), net, dtype=torch.float32, **kwargs)


@pytest.fixture(scope='module')
def trained():
    (learn := create_learner()).fit_for(epochs=60)
    return learn


@pytest.mark.parametrize('options, clusters, sigma_min', [
    ({}, 3, .12), (dict(y=[0, 1] * 32), 0, .12), (dict(cond='grey'), 0, .12), (dict(size=8), 0, 0)])
def test_clusters_and_sigma_min_depend_on_data(options, clusters, sigma_min):
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(IMAGES, **options))
    assert (learn.model.config['clusters'], learn.sampler.diffusion.lowest_noise) == (clusters, sigma_min)


@pytest.mark.parametrize('schedule, expected', [(None, .5**.5), ('linear', .5)])
def test_timesteps_favor_middle_only_on_default_schedule(schedule, expected):
    timesteps = fd.plain(make_small_learner(256, bs=200, schedule=schedule).dls.one_batch().t)
    assert ((timesteps - 499.5).abs() < 250).float().mean() == pytest.approx(expected, abs=.02)


def test_samples_match_cluster_frequencies():
    x = torch.cat([IMAGES[:48] // 8, 255 - IMAGES[48:] // 8])
    (learn := create_learner(x)).fit_for(epochs=15)
    assert (learn.sample(400, seed=0).float().mean((1, 2, 3)) > 128).float().mean() == pytest.approx(1 / 4, abs=.07)


def test_clusters_are_not_exposed_as_labels(trained):
    assert trained.sampler.labels is None
    assert len(trained.dls.one_batch()) == 3
    for options in dict(label=0), dict(guidance=2):
        with pytest.raises(ValueError, match='labels'): trained.sample(1, **options)


def test_drawn_clusters_do_not_depend_on_batch_size(trained):
    assert get_max_error(trained.sample(6, seed=1, bs=1), trained.sample(6, seed=1)) <= 1


def test_cluster_dropout_applies_only_in_training():
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(640, 1, 16, 16)))
    is_null = {True: [], False: []}
    def record_labels(layer, inputs): is_null[layer.training].append(inputs[0] == 0)
    learn.model.embedding.label.register_forward_pre_hook(record_labels)
    learn.fit(1)
    assert .06 < torch.cat(is_null[True]).float().mean() < .14
    assert not torch.cat(is_null[False]).any()


def test_new_data_gets_new_clusters_at_indices_of_similar_ones():
    def build(x, base):
        return fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(x, valid_pct=0, pixels=True), base)
    base = build(make_images(96, 1, 16, 16), None)
    old, x = base.model.clusters, make_images(32, 1, 16, 16, seed=1)
    new = build(x, base.sampler).model.clusters
    used = new.shares.nonzero().flatten()
    assert (len(old.shares), len(used)) == (6, 2)
    assert set(new(fd.Space().encode(x)).tolist()) == set(used.tolist())
    assert torch.cdist(new.centres[used], old.centres).argmin(1)[0] in used


@pytest.mark.parametrize('epochs, fraction', [(10, 0), (41, .94)])
def test_augmentation_probability_depends_on_fit_length(epochs, fraction):
    dls = fd.DiffusionDataLoaders.from_arrays(IMAGES[:60], bs=60, valid_pct=0)
    learn, conds = fd.diffusion_learner(dls, fd.Unet(4, mults=(1,), augmentations=True)), []
    learn.model.register_forward_pre_hook(lambda net, inputs: conds.append(inputs[2]) if net.training else None)
    learn.fit(epochs)
    augmented_fraction = torch.cat([each['augmentation'] for each in conds[1:]]).any(1).float().mean()
    assert augmented_fraction == pytest.approx(fraction * .96, abs=.06)


def test_augmentation_does_not_leak_into_samples():
    "Every image is red at the top left. Half of the augmented images are not."
    x = IMAGES // 8
    x[:, 0, :8, :8] += 200
    net = fd.Unet(16, 3, (1, 1), patch=2, augmentations=True)
    (learn := fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(x, bs=16), net)).fit_for(epochs=60)
    corners = torch.nn.functional.avg_pool2d(fd.plain(learn.sample(64, seed=0)).float(), 8).flatten(1)
    assert learn.fast_path.get_augment_probability() > .9
    assert (corners.argmax(1) == 0).float().mean() > .9


@pytest.mark.parametrize('x, smoothing', [(IMAGES // 128 * 200, 7), (torch.randint(256, IMAGES.shape).byte(), 0)])
def test_only_flat_data_is_smoothed(x, smoothing):
    create_learner(x).save_pretrained('model')
    assert fd.load_sampler('model').smoothing == smoothing


def test_snapshot_time_counts_optimizer_steps(monkeypatch):
    monkeypatch.setattr('fastdiffusion.training.callbacks.MIN_SNAPSHOT_STEPS', 1)
    (learn := create_learner()).fit_for(epochs=24, cbs=GradientAccumulation(32))
    assert learn.ema.ema_weights.snapshot_updates == pytest.approx(.15 * learn.ema.updates, abs=1)


@pytest.mark.parametrize('options', [{}, dict(steps=50), dict(solver='unipc', steps=20)])
def test_last_timestep_is_at_sigma_min(trained, options):
    solver = trained.sampler.solver(Options(**options))
    assert get_noise_ratio(solver.ns, solver.times(options.get('steps'))[-1]) == pytest.approx(.12, rel=.01)


def test_snapshot_is_taken_at_snapshot_fraction(trained):
    assert trained.ema.ema_weights.snapshot_updates == pytest.approx(.15 * trained.ema.updates, abs=2)


def test_autoguidance_matches_closed_form(trained):
    sampler, x, t = trained.sampler, torch.randn(2, 3, 16, 16), torch.tensor([500., 500.])
    strong, weak = (sampler.q.split(x, net(x, t), t)[0] for net in (sampler.model, sampler.guide))
    assert get_max_error(sampler.denoiser(Options())(x, t, None), (weak + 1.8 * (strong - weak)).clamp(-1, 1)) < 1e-4
    assert get_max_error(sampler.denoiser(Options(self_guidance=1))(x, t, None), strong.clamp(-1, 1)) < 1e-4


def test_autoguidance_without_snapshot_raises():
    with pytest.raises(ValueError, match='no early snapshot'): create_learner().sample(1, self_guidance=2)


def test_saved_model_keeps_autoguidance(trained):
    trained.save_pretrained('model')
    assert get_max_error(fd.load_sampler('model', dtype=torch.float32).sample(4, seed=0),
                         trained.sample(4, seed=0)) == 0


def test_overwriting_saved_model_removes_snapshot(trained):
    trained.save_pretrained('model')
    assert Path('model/guide.safetensors').exists()
    create_learner().save_pretrained('model', overwrite=True)
    assert not Path('model/guide.safetensors').exists()


def test_load_restores_snapshot(trained):
    trained.save(Path.cwd() / 'one')
    loaded = create_learner().load(Path.cwd() / 'one')
    assert compute_fingerprint(loaded.sampler.guide) == compute_fingerprint(trained.sampler.guide)


def test_resumed_run_restores_snapshot(trained):
    interrupt = AtStep(300, partial(signal.raise_signal, signal.SIGINT))  # writes a checkpoint, long after the snapshot
    with pytest.raises(KeyboardInterrupt): create_learner().fit_for(epochs=60, cbs=[fd.Checkpoint('saves'), interrupt])
    (resumed := create_learner()).fit_for(epochs=60, cbs=fd.Checkpoint('saves', resume=True))
    assert get_fingerprints(resumed) == get_fingerprints(trained)
    assert get_max_error(resumed.sample(2, seed=0), trained.sample(2, seed=0)) == 0


def test_fine_tuning_keeps_snapshot_only_on_same_data(trained):
    trained.save_pretrained('model')
    same, other = (fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(x), 'model')
                   for x in (IMAGES, 255 - IMAGES))
    same.fit(1)
    assert all(map(torch.equal, same.sampler.guide.parameters(), trained.sampler.guide.parameters()))
    assert other.sampler.guide is None


def test_inversion_and_editing_round_trip_with_default_sampling(trained):
    sampler, images = trained.sampler, IMAGES[:4]
    assert (sampler.sample(noise=sampler.invert(images)).float() - images).abs().mean() < 3
    assert (sampler.interpolate(images[0], images[1], n=2).float() - images[:2]).abs().mean() < 3
    assert (sampler.img2img(images, .05, seed=0).float() - images).abs().mean() < 8


def test_calibration_is_kept_only_for_few_steps(trained, monkeypatch):
    monkeypatch.setattr('fastdiffusion.sampling.calibration.REFINEMENT_NFE', 100)
    sampler = trained.sampler.with_network(trained.sampler.model)
    few_steps, default_steps = sampler.calibrate([3, 12])
    assert few_steps.kept
    assert not default_steps.kept
    assert len(sampler.calibrations) == 1


@pytest.mark.parametrize('bs, side, has_muon', [(1, 16, False), (4, 32, False), (8, 16, True), (4, 64, True)])
def test_small_batch_uses_adamw(bs, side, has_muon):
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(bs, 1, side, side), bs=bs))
    learn.fit(1)
    assert any('second' not in state for state in learn.opt.state.values()) == has_muon
