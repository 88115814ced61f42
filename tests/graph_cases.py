"""Captured steps and trajectories against eager ones.

`test_simulated_device.py` runs this file on the simulated device, where results must be equal.
`make gpu-check` runs it on CUDA.
"""
import logging
import os
import random
from functools import partial

import pytest
import torch
from fastai.vision.all import (
    SGD,
    Callback,
    CancelValidException,
    EarlyStoppingCallback,
    GradientAccumulation,
    GradientClip,
    SaveModelCallback,
    aug_transforms,
)
from helpers import (
    AtStep,
    InjectedError,
    get_max_error,
    make_checkpoint,
    make_images,
    make_stock_learner,
    make_unet2d,
    make_unet_sampler,
    randomize_zeros,
)

import fastdiffusion.all as fd
from fastdiffusion.sampling.multistep import SOLVERS
from fastdiffusion.training.distillation import build_student_learner
from fastdiffusion.utils.graphs import GRAPH_BACKENDS, GraphCache, compute_distance

if IS_SIMULATED := os.environ['TEST_DEVICE'] == 'sim':
    import simulator
    GRAPH_BACKENDS['sim'] = simulator.Graph
DEVICE = torch.device('sim' if IS_SIMULATED else 'cuda', 0)
pytestmark = [] if IS_SIMULATED else [pytest.mark.cuda]
simulated_only = pytest.mark.skipif(not IS_SIMULATED, reason='uses the counters of the simulated device')
Loaders = fd.DiffusionDataLoaders


@pytest.fixture(autouse=True)
def use_deterministic_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, 'deterministic', True)


def disable_capture(monkeypatch): monkeypatch.setattr(GraphCache, 'run', lambda _, f, *inputs, **__: f(*inputs))
def get_weights(learn): return [p.detach().clone() for p in (*learn.parameters(), *learn.ema.average.parameters())]
def fit_one_cycle(learn, **options): learn.fit_one_cycle(2, 2e-3, **options)  # changes both the rate and the momentum


class SkipValidation(Callback):
    capturable = True
    def before_validate(self): raise CancelValidException


def train(make_learner, fit=fit_one_cycle):
    torch.manual_seed(0)
    learn = make_learner()
    if not hasattr(learn, 'save_model'): learn.add_cb(SkipValidation)
    initial = [weight.to(DEVICE) for weight in get_weights(learn)]
    fit(learn)
    return learn, initial


def assert_same_weights(actual, expected, initial):
    change = compute_distance(get_weights(expected), initial)
    assert change > 0
    assert compute_distance(get_weights(actual), get_weights(expected)) <= (0 if IS_SIMULATED else .02 * change)


def assert_replays_match_eager(monkeypatch, make_learner, fit=fit_one_cycle):
    captured, initial = train(make_learner, fit)
    graphs = captured.fast_path.train_step.graphs
    assert graphs.is_enabled
    assert graphs.replay_count >= 4
    with monkeypatch.context() as patched:
        disable_capture(patched)
        eager, _ = train(make_learner, fit)
    assert_same_weights(captured, eager, initial)
    assert torch.allclose(*(torch.stack(o.recorder.losses) for o in (captured, eager)), rtol=0 if IS_SIMULATED else .01)
    return captured


def build_learner(data=None, network=None, **options):
    dls = Loaders.from_arrays(make_images(16, 3), bs=4, device=DEVICE, **data or {})
    return fd.diffusion_learner(dls, randomize_zeros(network or fd.Unet(16, 3, (1,), dropout=.1)), **options)


IMAGE_CASES = dict(
    attention=lambda: build_learner({}, fd.Unet(16, 3, (1, 1), attention=1)),
    clusters=lambda: build_learner({}, fd.Unet(8, 3, (1,), clusters=2)),
    labels=lambda: build_learner(dict(y=[0, 1] * 8), fd.Unet(8, 3, (1,), n_classes=2), weights=fd.min_snr_weights),
    pairs=lambda: build_learner(dict(cond='lowres', batch_tfms=aug_transforms(max_warp=0)),
                                fd.Unet(8, 3, (1,), cond_channels=3)),
    unet2d=lambda: build_learner(dict(y=[0, 1] * 8), make_unet2d(3, num_class_embeds=3)),
    even_denoising=lambda: build_learner(objective=fd.EvenDenoising(), schedule='flow', target='flow'),
    l1_loss=lambda: build_learner(loss_func=torch.nn.functional.l1_loss, weights=fd.p2_weights),
    checkpointing=lambda: build_learner({}, fd.Unet(8, 3, (1,)), checkpointing=True),
    accumulation=lambda: build_learner(cbs=[GradientAccumulation(8), GradientClip(.01)]),
    fastai_optimizer=lambda: build_learner(opt_func=partial(SGD, mom=.9)),
    float16=lambda: build_learner(dtype=torch.float16, cbs=GradientClip(.01)),
    trackers=lambda: build_learner(cbs=[SaveModelCallback(), EarlyStoppingCallback(patience=9)]))


@pytest.mark.parametrize('case', IMAGE_CASES)
def test_training_on_images(monkeypatch, case): assert_replays_match_eager(monkeypatch, IMAGE_CASES[case])


class TextEncoder:
    "Embeds a caption by its length."
    max_tokens, checksum = 8, None
    def __init__(self, name): self.name = name
    def __call__(self, captions, *_): return [torch.arange(18.).mul(len(each)).sin().view(3, 6) for each in captions]


@pytest.mark.parametrize('shape, arch', [((3,), 'unet'), ((3,), 'dit'), ((2, 9), 'unet'), ((1, 4, 4), 'dit'),
                                         ((1, 4, 4, 4), 'unet')], ids=str)
def test_training_on_any_shape_with_every_condition(monkeypatch, shape, arch):
    x = torch.randn(16, *shape)
    monkeypatch.setattr('fastdiffusion.conditions.text.load_text_encoder', TextEncoder)
    conds = dict(a=fd.LabelCond([0, 1] * 8), b=fd.LabelCond([1, 2] * 8), tags=fd.TagsCond(['x', 'y'] * 8),
                 size=fd.VectorCond(range(16)), text=fd.TextCond(['up', 'down'] * 8), beside=fd.ImageCond(x, .1))
    sizes = dict(channels=shape[0], cond_channels=shape[0], n_classes=2, features=2 + 3 + 2 + 7, sides=len(shape) - 1)
    def make_learner():
        if arch == 'dit': network = fd.DiT(16, depth=1, patch=2, word_size=7, **sizes)
        else: network = fd.Unet(8, mults=(1,), bands=int(len(shape) > 1), **sizes)
        return fd.diffusion_learner(Loaders.from_tensors(x, conds=conds, bs=4, device=DEVICE), randomize_zeros(network))
    assert_replays_match_eager(monkeypatch, make_learner)


def test_training_on_latents(monkeypatch, autoencoder):
    dls = Loaders.from_arrays(make_images(16, 3, 16, 16), autoencoder=autoencoder, device=DEVICE, bs=4)
    assert_replays_match_eager(monkeypatch, lambda: fd.diffusion_learner(dls, fd.Unet(8, 4, (1,))))


def test_training_with_a_changing_augmentation_probability(monkeypatch):
    monkeypatch.setattr(fd.FastPath, 'get_augment_probability', lambda self: self.pct_train * (self.train_iter > 0))
    make_learner = lambda: build_learner({}, fd.Unet(8, 3, (1,), augmentations=True))
    assert_replays_match_eager(monkeypatch, make_learner, lambda learn: learn.fit_one_cycle(3))


@pytest.mark.parametrize('steps', [1, 2])
def test_distillation(monkeypatch, steps):
    def make_learner():
        teacher = make_unet_sampler(labels=['a', 'b'])
        teacher.model.to(DEVICE)
        return build_student_learner(teacher, steps, 1, resumed=dict(answers=18), bs=4)[0]
    assert_replays_match_eager(monkeypatch, make_learner)


@pytest.mark.parametrize('cache', [True, False])
def test_stock_datablock(monkeypatch, image_directory, cache):
    def make_learner():
        random.seed(0)
        learn = make_stock_learner(image_directory, fd.Unet(8, mults=(1,)), cbs=[fd.EMA], bs=32).to_fp16()
        learn.dls.to(DEVICE)
        return learn.to_fast(cache)
    assert_replays_match_eager(monkeypatch, make_learner, lambda learn: learn.fit_flat_cos(2, 1e-3))


def test_frozen_groups_and_discriminative_rates(monkeypatch):
    assert_replays_match_eager(monkeypatch, build_learner, lambda learn: learn.fine_tune(2, freeze_epochs=2))


def test_model_change_between_epochs_is_recaptured(monkeypatch):
    class RaiseDropout(Callback):
        def before_epoch(self): self.model.middle[0].dropout.p = .2 * self.epoch
    def make_learner():
        dls = Loaders.from_arrays(make_images(16, 3), bs=2, device=DEVICE)
        return fd.diffusion_learner(dls, randomize_zeros(fd.Unet(8, 3, (1,))), cbs=RaiseDropout)
    assert_replays_match_eager(monkeypatch, make_learner)


@pytest.mark.parametrize('cbs', [lambda: [], lambda: [GradientAccumulation(8), GradientClip(.01)]])
def test_step_through_events_matches_the_captured_step(cbs):
    make_learner = lambda *more: build_learner({}, fd.Unet(8, 3, (1,), clusters=2), cbs=[*cbs(), *more],
                                               weights=fd.min_snr_weights, dtype=torch.float32)
    captured, initial = train(make_learner)
    through_events, _ = train(partial(make_learner, Callback(after_pred=lambda cb: None)))
    assert through_events.fast_path.uses_events
    assert not captured.fast_path.uses_events
    change = compute_distance(get_weights(captured), initial)
    assert compute_distance(get_weights(captured), get_weights(through_events)) < .02 * change


class Interrupt(AtStep): capturable = True


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16])
def test_resuming_a_captured_run_is_exact(dtype):
    make_learner = partial(build_learner, dtype=dtype)
    with pytest.raises(InjectedError):
        train(make_learner, partial(fit_one_cycle, cbs=[make_checkpoint(), Interrupt(3)]))
    resumed, initial = train(make_learner, partial(fit_one_cycle, cbs=make_checkpoint(resume=True)))
    whole, _ = train(make_learner)
    assert_same_weights(resumed, whole, initial)
    assert resumed.fast_path.train_step.graphs.replay_count
    assert len(resumed.recorder.losses) == 8


class Overflow(fd.Objective):
    "Has an infinite loss while `factor` is."
    capturable = True
    def __init__(self): self.factor = torch.ones((), device=DEVICE)
    def losses(self, pred, target): return super().losses(pred, target) * self.factor


def test_replayed_overflow_skips_update_and_halves_scale():
    learn, seen = build_learner(objective=(objective := Overflow()), dtype=torch.float16), []
    def record(factor):
        seen.append(([p.detach().clone() for p in learn.model.parameters()], learn.scaler.get_scale()))
        objective.factor.fill_(factor)
    learn.fit(3, cbs=[Interrupt(8, partial(record, torch.inf)), Interrupt(9, partial(record, 1))])
    (before, scale), (after, next_scale) = seen
    assert compute_distance(before, after) == 0
    assert next_scale == scale / 2
    assert torch.stack(learn.recorder.losses).isfinite().all()


def test_replayed_nan_reports_step_and_keeps_weights_finite():
    learn = build_learner(objective=(objective := Overflow()), dtype=torch.float32)
    with pytest.raises(FloatingPointError, match='step 7'):
        learn.fit(5, cbs=Interrupt(6, partial(objective.factor.fill_, torch.nan)))
    assert all(weight.isfinite().all() for weight in get_weights(learn))


class Undeclared(fd.Objective):
    def losses(self, pred, target): return super().losses(pred, target) * (1 + self.train_iter)

class FrozenNumber(Undeclared): capturable = True

class ReadsTheLoss(fd.Objective):
    capturable = True
    def losses(self, pred, target): return (losses := super().losses(pred, target)) / losses.sum().item()

class DrawsOnTheHost(fd.Objective):
    capturable = True
    def losses(self, pred, target): return super().losses(pred, target) * (1 + (random.random() < .001))


@pytest.mark.parametrize('options, reason', [
    (lambda: dict(objective=Undeclared()), 'does not set capturable'),
    (lambda: dict(objective=FrozenNumber()), 'differs from eager execution'),
    (lambda: dict(objective=ReadsTheLoss()), 'not permitted|synchroniz'),
    (lambda: dict(objective=DrawsOnTheHost()), 'random numbers on the CPU'),
    (lambda: dict(cbs=Callback(after_batch=lambda cb: None)), 'used by Callback')],
    ids=['undeclared', 'frozen number', 'synchronization', 'host generator', 'callback'])
def test_uncapturable_step_runs_eagerly_and_is_logged(monkeypatch, caplog, options, reason):
    make_learner = lambda: build_learner(**options())
    with caplog.at_level(logging.WARNING, 'fastdiffusion'): learn, initial = train(make_learner)
    message, = caplog.messages
    assert any(part in message for part in reason.split('|'))
    assert not learn.fast_path.train_step.graphs.replay_count
    disable_capture(monkeypatch)
    assert_same_weights(learn, train(make_learner)[0], initial)


def test_network_hook_runs_at_every_step():
    learn, calls = build_learner(), []
    learn.model.register_forward_hook(lambda network, *_: calls.append(network.training))
    learn.fit(2)
    assert sum(calls) == 8


@simulated_only
def test_recording_detects_freed_memory():
    graphs, tables = GraphCache('A test', DEVICE), [torch.ones(2, device=DEVICE)]
    run = partial(graphs.run, lambda x: x + tables[0], torch.ones(2, device=DEVICE))
    assert [run().sum().item() for _ in range(4)] == [4] * 4
    assert graphs.replay_count == 1
    tables[0] = tables[0] + 1
    with pytest.raises(RuntimeError, match='freed'): run()


@simulated_only
def test_replayed_step_launches_few_operators_without_synchronizing(monkeypatch):
    monkeypatch.setattr('fastdiffusion.training.recording.READ_INTERVAL', 1e9)
    dls, counts = Loaders.from_arrays(make_images(64, 1, 4, 4), bs=2, device=DEVICE), []
    learn = fd.diffusion_learner(dls, fd.Unet(4, 1, (1,)))
    record = lambda: counts.append((simulator.module.launch_count, simulator.transfers.copy()))
    learn.fit(1, cbs=[Interrupt(17, record), Interrupt(27, record)])
    assert counts[1][1] - counts[0][1] == dict(replay=10, upload=20)  # the row indices and the scalars
    assert counts[1][0] - counts[0][0] < 10 * 25


def assert_requests_match_eager(monkeypatch, sampler, make_request):
    sampler.model.to(DEVICE)
    captured = [make_request(seed) for seed in range(5)]
    graphs = sampler.get_graphs()
    assert graphs.is_enabled
    assert graphs.replay_count >= 2
    disable_capture(monkeypatch)
    assert max(get_max_error(images, make_request(seed)) for seed, images in enumerate(captured)) == 0
    assert get_max_error(*captured[-2:]) > 0


@pytest.mark.parametrize('solver', SOLVERS)
def test_sampling_with_new_seeds_and_labels(monkeypatch, solver):
    sampler = make_unet_sampler(labels=['a', 'b'], clip='dynamic')
    assert_requests_match_eager(monkeypatch, sampler, lambda seed: sampler.sample(
        2, solver=solver, steps=4, label='ab'[seed % 2], guidance=2, seed=seed))


def test_sampling_with_autoguidance_and_clusters(monkeypatch):
    sampler = build_learner({}, fd.Unet(8, 3, (1,), clusters=2)).sampler
    sampler.guide = randomize_zeros(fd.Unet(8, 3, (1,), clusters=2))
    assert_requests_match_eager(monkeypatch, sampler, lambda seed: sampler.sample(steps=3, seed=seed, self_guidance=2))


def test_sampling_with_a_calibration(monkeypatch):
    monkeypatch.setattr('fastdiffusion.sampling.calibration.REFINEMENT_NFE', 16)
    sampler = make_unet_sampler()
    assert sampler.calibrate(2).kept
    assert_requests_match_eager(monkeypatch, sampler, lambda seed: sampler.sample(2, steps=2, seed=seed))


def test_one_long_request_is_captured(monkeypatch):
    sampler = make_unet_sampler()
    sampler.model.to(DEVICE)
    images = sampler.sample(11, steps=2, seed=0, bs=2)
    assert sampler.get_graphs().replay_count == 2
    assert get_max_error(images, sampler.sample(11, steps=2, seed=0)) <= 1


def test_captured_trajectory_follows_the_weights_and_the_options(monkeypatch):
    sampler = make_unet_sampler(labels=['a'])
    sampler.model.to(DEVICE)
    request = lambda guidance=2: sampler.sample(2, steps=2, seed=0, label='a', guidance=guidance)
    before = [request() for _ in range(4)][-1]
    sampler.model.head.weight.data.mul_(-2)
    actual = request(), request(guidance=5)
    assert sampler.get_graphs().replay_count == 2
    assert get_max_error(before, actual[0]) > 0
    disable_capture(monkeypatch)
    assert get_max_error(actual[0], request()) == get_max_error(actual[1],
                                                                request(guidance=5)) == 0 < get_max_error(*actual)


def test_trajectory_captured_in_inference_mode_replays_outside_it():
    sampler = make_unet_sampler()
    sampler.model.to(DEVICE)
    expected = sampler.sample(1, steps=2, seed=0)
    with torch.inference_mode():
        for _ in range(2): sampler.sample(1, steps=2)
    assert get_max_error(sampler.sample(1, steps=2, seed=0), expected) == 0
    assert sampler.get_graphs().replay_count == 1


def test_replayed_trajectory_reports_nan():
    sampler = make_unet_sampler()
    sampler.model.to(DEVICE)
    for _ in range(4): sampler.sample(1, steps=2)
    sampler.model.head.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match='call 1 of 2'): sampler.sample(1, steps=2)


def test_editing_replays_single_evaluations(monkeypatch):
    sampler = make_unet_sampler()
    sampler.model.to(DEVICE)
    request = lambda: sampler.inpaint(make_images(2), torch.eye(8).bool(), steps=24, seed=0)
    actual = request()
    predictor, = next(iter(sampler._predictors.values())).values()
    disable_capture(monkeypatch)
    assert predictor.graphs.replay_count == 6
    assert get_max_error(actual, request()) == 0
