"Every feature on a second device. `test_simulated_device.py` runs this file in a process of its own."
import numpy as np
import pytest
import simulator
import torch
from fastai.vision.all import Callback, GradientAccumulation, aug_transforms
from helpers import (
    AtStep,
    InjectedError,
    get_fingerprints,
    get_max_error,
    make_checkpoint,
    make_images,
    make_stock_learner,
    make_unet2d,
    make_unet_sampler,
    randomize_zeros,
)
from simulator import SIM, counting

import fastdiffusion.all as fd
from fastdiffusion.evaluation.metrics import DinoFeatures, extract_features
from fastdiffusion.sampling.multistep import SOLVERS

KINDS = dict(plain={}, labels=dict(y=[0, 1] * 8), pairs=dict(cond='lowres', batch_tfms=aug_transforms(max_warp=0)),
             both=dict(y=[0, 1] * 8, cond='grey', label_dropout=0))


@pytest.fixture(autouse=True)
def has_kernels():
    simulator.operators.clear()
    yield
    assert simulator.operators
    assert not simulator.without_kernel('CUDA')
    assert not simulator.without_kernel('MPS')


def learner(kind='plain', net=None, device='sim', **kwargs):
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16, 3), bs=8, device=device, **KINDS[kind])
    net = net or fd.Unet(16, 3, (1, 1), attention=1, dropout=.1, n_classes=2 * ('y' in KINDS[kind]),
                         cond_channels=dict(pairs=3, both=1).get(kind, 0))
    return fd.diffusion_learner(dls, net, **kwargs)


def run_on_both_devices(sampler, request):
    "The results of `request` on the CPU and on the device."
    here = request(sampler)
    sampler.model.to(SIM)
    return here, request(sampler)


def test_simulator_detects_device_errors():
    x = torch.ones(2, device=SIM)
    with pytest.raises(RuntimeError, match='same device'): x + torch.ones(2)
    with pytest.raises(TypeError, match='float64'): x.double()
    with counting() as made: x.sum().item(), torch.ones(2).to(SIM), x[x > 0]
    assert made['wait'] >= 2
    assert made['blocking upload'] == 1
    torch.logspace(0, 1, 3, device=SIM)
    assert simulator.without_kernel('MPS') == ['aten.logspace.out']
    assert not simulator.without_kernel('CUDA')
    simulator.operators.discard(torch.ops.aten.logspace.out)


@pytest.mark.parametrize('kind', KINDS)
def test_training_showing_and_saving(kind):
    learn = learner(kind, weights=fd.min_snr_weights)
    options = {} if kind in ('plain', 'labels') else dict(cond=learn.dls.example_conds[:4])
    learn.metrics = fd.quality_metrics(torch.nn.Flatten(), n=4, steps=2, **options)
    learn.fit_for(epochs=1, cbs=fd.SavePreviews(n=4, steps=2, **options))
    learn.sampler.sampling_function = fd.DDIM_P_Sampling(n_steps=2)
    learn.show_results(max_n=2)
    learn.save_pretrained('model')
    loaded = fd.load_sampler('model', device='sim')
    assert loaded.device == SIM
    assert get_max_error(loaded.sample(4, seed=0, **options), learn.sample(4, seed=0, **options)) == 0


@pytest.mark.parametrize('fast', [False, True])
def test_stock_learner(image_directory, fast):
    learn = make_stock_learner(image_directory, fd.Unet(8, mults=(1,)), cbs=[fd.EMA], bs=64)
    learn.dls.to('sim')
    (learn.to_fast() if fast else learn).fit(1)
    learn.show_results(max_n=1)
    assert learn.sampler.device == SIM
    assert learn.sample(1, steps=2).shape == (1, 3, 16, 16)


def test_image_defaults(monkeypatch):
    monkeypatch.setattr('fastdiffusion.training.callbacks.MIN_SNAPSHOT_STEPS', 1)
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(32, 3, 20, 16), bs=8, device='sim')
    learn = fd.diffusion_learner(dls, fd.Unet(8, 3, (1,), clusters=2, augmentations=True))
    learn.sampler.smoothing = 7.
    learn.fit_for(epochs=2), learn.save_pretrained('model')
    assert learn.sampler.guide is not None
    assert get_max_error(*run_on_both_devices(fd.load_sampler('model', device='cpu'),
                                              lambda o: o.sample(2, steps=3, seed=0))) <= 1
    with counting() as made: learn.sample(2)
    assert made['blocking upload'] == 0 and made['wait'] <= 3  # one more, to read the clusters' shares


def test_unet2d():
    learn = learner('labels', make_unet2d(3, num_class_embeds=3))
    learn.fit(1)
    assert learn.sample(2, label=1, guidance=2, steps=2).shape == (2, 3, 8, 8)


def test_training_step_synchronizes_only_for_recorder():
    counts, learn = [], learner('labels', weights=fd.min_snr_weights)
    learn.dls.train.bs = 4
    learn.fit(1, cbs=Callback(before_batch=lambda cb: counts.append(simulator.transfers.copy()) if cb.training else 0))
    assert counts[-1] - counts[-2] == {'wait': 1, 'upload': 2}  # the loss comes back; row numbers go out


@pytest.mark.parametrize('solver', SOLVERS)
def test_sampling_is_asynchronous_and_matches_cpu(solver):
    sampler = make_unet_sampler(labels=['a'], clip='dynamic')
    request = lambda sampler, steps=4: sampler.sample(2, solver=solver, steps=steps, label='a', guidance=2, seed=0)
    assert get_max_error(*run_on_both_devices(sampler, request)) <= 1
    with counting() as few: request(sampler, 2)
    with counting() as many: request(sampler, 9)
    assert many['blocking upload'] == 0 and many['wait'] == few['wait'] == 2  # for the NaN check and the images
    assert SOLVERS[solver]().stochastic or many == few


@pytest.mark.parametrize('edit', [
    lambda sampler: sampler.img2img(make_images(2), steps=3, seed=0),
                                  lambda sampler: sampler.trajectory(2, steps=3, seed=0),
    lambda sampler: sampler.inpaint(make_images(2), torch.eye(8).bool(), steps=5, seed=0),
    lambda sampler: sampler.interpolate(*make_images(2), n=3, steps=3)])
def test_editing(edit): assert get_max_error(*run_on_both_devices(make_unet_sampler(), edit)) <= 1


def test_calibration(monkeypatch):
    monkeypatch.setattr('fastdiffusion.sampling.calibration.REFINEMENT_NFE', 16)
    sampler = make_unet_sampler()
    sampler.model.to(SIM)
    assert sampler.calibrate(2).kept
    sampler.save_pretrained('model')
    assert get_max_error(*run_on_both_devices(fd.load_sampler('model', device='cpu'),
                                              lambda o: o.sample(2, steps=2, seed=0))) <= 1


def test_resuming_is_exact_and_batches_differ():
    def run(*cbs):
        torch.manual_seed(0)
        learn = learner()
        learn.fit_for(epochs=2, cbs=[GradientAccumulation(8), *cbs])
        return learn
    with pytest.raises(InjectedError): run(make_checkpoint(), AtStep(3))
    assert get_fingerprints(run(make_checkpoint(resume=True))) == get_fingerprints(learn := run())
    first, second = (learn.sampler.q.split(batch.x, batch.y, batch.t)[1] for batch in learn.dls.train)
    assert get_max_error(first, second) > 1


def test_latents_with_low_memory(autoencoder, monkeypatch):
    # The same precision on both devices.
    monkeypatch.setattr('fastdiffusion.encoders.space.get_fastest_dtype', lambda device: torch.float32)
    images = make_images(16, 3, 16, 16)
    on_cpu = fd.DiffusionDataLoaders.from_arrays(images, autoencoder=autoencoder, device='cpu').train_ds.x
    monkeypatch.setattr(simulator.module, 'largest_block', 2**16)  # the autoencoder's first map of 8 images
    dls = fd.DiffusionDataLoaders.from_arrays(images, autoencoder=autoencoder, device='sim', bs=4)
    assert np.allclose(dls.train_ds.x, on_cpu, atol=1e-3)
    learn = fd.diffusion_learner(dls, fd.Unet(8, 4, (1,)))
    learn.fit(1)
    assert learn.sampler.inpaint(images[:1], torch.eye(16).bool(), steps=2).shape == (1, 3, 16, 16)


def test_out_of_memory_reduces_batch_or_raises(monkeypatch):
    sampler = make_unet_sampler()
    roomy, _ = run_on_both_devices(sampler, lambda o: o.sample(64, steps=2, seed=0))
    monkeypatch.setattr(simulator.module, 'largest_block', 2**14)
    assert get_max_error(sampler.sample(64, steps=2, seed=0), roomy) <= 1
    make = lambda **options: fd.diffusion_learner(
        fd.DiffusionDataLoaders.from_arrays(make_images(32), device='sim', **options), fd.Unet(8, 1, (1,)))
    with pytest.warns(UserWarning, match='trying batches of 128'): (learn := make()).fit(1)
    assert learn.ema.updates
    assert learn.dls.bs < 128
    with pytest.raises(torch.OutOfMemoryError, match='batches of 256.*smaller bs'): make(bs=256).fit(1)


def test_default_batches_follow_the_network_and_the_free_memory(monkeypatch):
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(8, 3, 32, 32), device='sim')
    def batch(dim, gib):
        monkeypatch.setattr(simulator.module, 'free', gib * 2**30)
        return fd.diffusion_learner(dls, fd.Unet(dim, 3, (1,), patch=1)).dls.bs
    assert dls.bs == batch(16, 8) > batch(512, 8) > batch(512, 1)


@pytest.fixture
def float16_only(monkeypatch): monkeypatch.setattr(simulator.module, 'has_float64', True)  # PyTorch's scaler needs it


@pytest.mark.parametrize('setup, dtype', [
    (lambda learn: learn, torch.float16), (lambda learn: learn.to_fp16(), torch.float16),
    (lambda learn: learn.to_fp32(), torch.float32)])
def test_float16_setups_give_same_gradients(float16_only, setup, dtype):
    def gradient(precision, setup):
        torch.manual_seed(0)
        learn, seen = setup(learner(net=randomize_zeros(fd.Unet(8, 3, (1,))), dtype=precision)), {}
        learn.model.stem.register_forward_hook(lambda layer, x, out: seen.update(dtype=out.dtype))
        class Look(Callback):
            order = 20
            def before_step(self): seen.setdefault('grad', self.model.stem.weight.grad.clone())
        learn.fit(1, 0., cbs=Look())
        return seen
    found, exact = gradient(torch.float16, setup), gradient(torch.float32, lambda learn: learn)['grad']
    assert found['dtype'] == dtype
    assert get_max_error(found['grad'], exact) < .02 * exact.abs().max().item()


def test_one_float16_overflow_skips_a_step(float16_only):
    def fit(epochs, overflowing):
        learn = learner(net=fd.Unet(8, 3, (1,)), dtype=torch.float16)
        def overflow(cb): cb.learn.pred = cb.pred * (torch.inf if cb.training and overflowing(cb.train_iter) else 1)
        learn.fit(epochs, cbs=Callback(after_pred=overflow))
        return learn
    learn = fit(2, lambda step: step == 1)
    assert learn.ema.updates == 3
    assert all(loss.isfinite() for loss in learn.recorder.losses)
    with pytest.raises(FloatingPointError, match='step 34'): fit(20, lambda step: step > 0)


@pytest.mark.download
def test_features():
    net = DinoFeatures(size=28)
    net.net.encoder.layer = net.net.encoder.layer[:1]
    here = extract_features(make_images(2), net)
    assert get_max_error(extract_features(make_images(2), net.to(SIM)), here) < 1e-3


@pytest.mark.parametrize('arch', ['unet', 'dit'])
@pytest.mark.parametrize('shape', [(3,), (2, 9), (1, 4, 4), (1, 4, 4, 4)], ids=str)
@pytest.mark.download
def test_any_shape_with_every_condition(shape, arch):
    x = (torch.randn(8, *shape, dtype=torch.float64) * 9).round() + 1e9
    conds = dict(a=fd.LabelCond([0, 1] * 4), b=fd.LabelCond([1, 2] * 4), tags=fd.TagsCond(['x', 'y'] * 4),
                 size=fd.VectorCond(range(8)), text=fd.TextCond(['up', 'down'] * 4), beside=fd.ImageCond(x, .1))
    sizes = dict(channels=shape[0], cond_channels=shape[0], n_classes=2, features=2 + 3 + 2 + 385, sides=len(shape) - 1)
    net = fd.Unet(8, mults=(1, 1), **sizes) if arch == 'unet' else fd.DiT(16, depth=1, patch=2, word_size=385, **sizes)
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_tensors(x, conds=conds, bs=8, device='sim'), net)
    learn.fit(1), learn.dls.show_batch(max_n=1), learn.save_pretrained('model')
    request = lambda o: o.inpaint(x[:2], x[0] > 1e9, steps=2, seed=0, text='up', size=2, beside=x[0], guidance=2)
    assert get_max_error(*run_on_both_devices(fd.load_sampler('model', device='cpu'), request)) <= 1


def test_fine_tuning_tiles_and_top_losses():
    base = learner('pairs')
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16, 4), [0, 1] * 8, cond='lowres', bs=8, device='sim')
    learn = fd.diffusion_learner(dls, base.sampler, loss_func=torch.nn.functional.l1_loss, weights=fd.min_snr_weights)
    learn.fine_tune(1), learn.plot_top_losses(2), learn.save_pretrained('model')
    request = lambda o: o.predict(make_images(1, 4, 5, 9), steps=2, seed=[4], label=1)
    assert get_max_error(*run_on_both_devices(fd.load_sampler('model', device='cpu'), request)) <= 1


def test_distilling_and_bands():
    dls = fd.DiffusionDataLoaders.from_tensors(torch.randn(16, 1, 9), [0, 1] * 8, bs=8, device='sim')
    teacher = fd.diffusion_learner(dls, fd.Unet(8, 1, (1,), n_classes=2, sides=1, bands=2))
    teacher.distill(1, seconds=.01, guidance=2)
    teacher.sampler.distill(2, seconds=.01).save_pretrained('model')
    assert get_max_error(*run_on_both_devices(fd.load_sampler('model', device='cpu'),
                                              lambda o: o.sample(2, seed=0))) < 1e-3


def test_export_from_device():
    sampler, noise = make_unet_sampler(), torch.randn(2, 1, 8, 8)
    sampler.model.to(SIM)
    assert get_max_error(fd.SamplerModule(sampler, steps=2)(noise), sampler.sample(noise=noise, steps=2)) <= 1
