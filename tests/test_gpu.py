"On a real GPU, where there is one. `make gpu-check` runs these."
from itertools import islice

import pytest
import torch
from fastai.vision.all import Adam, Callback, GradientAccumulation
from helpers import (
    AtStep,
    InjectedError,
    get_max_error,
    make_checkpoint,
    make_images,
    make_small_learner,
    make_unet2d,
    make_unet_sampler,
)

import fastdiffusion.all as fd
from fastdiffusion.sampling.loop import iterate_solver
from fastdiffusion.sampling.options import Options
from fastdiffusion.sampling.plan import SamplingPlan
from fastdiffusion.training.step import STARTUP_STEPS

cuda = pytest.mark.cuda


@pytest.mark.gpu
def test_gpu_model_resumes_and_matches_cpu_samples():
    make = lambda: make_small_learner(256, labels=[0, 1] * 128)
    with pytest.raises(InjectedError): make().fit_for(epochs=4, cbs=[make_checkpoint(), AtStep(9)])
    before = make().validate()[0]
    (learn := make()).fit_for(epochs=4, cbs=make_checkpoint(resume=True))
    learn.show_results(max_n=2), learn.sampler.calibrate(3), learn.save_pretrained('model')
    assert learn.validate()[0] < .8 * before
    assert learn.sampler.device.type != 'cpu'
    here, there = (fd.load_sampler('model', device=device, dtype=torch.float32) for device in ('cpu', None))
    for request in (lambda o: o.sample(4, seed=0, label=1, guidance=2), lambda o: o.sample(4, seed=0, steps=3),
                    lambda o: o.inpaint(make_images(2), torch.eye(8).bool(), seed=0)):
        assert get_max_error(request(here), request(there)) <= 3


@cuda
@pytest.mark.parametrize('shape, arch', [((5,), 'unet'), ((2, 64), 'unet'),
                                         ((1, 8, 8, 8), 'unet'), ((3, 16, 16), 'dit')])
def test_other_shapes_and_conditions_on_cuda(shape, arch):
    sizes = torch.randn(512)
    x = 100 + sizes.view(-1, *[1] * len(shape)) + torch.randn(512, *shape) / 10
    conds = dict(size=fd.VectorCond(sizes), tags=fd.TagsCond(['a', 'b'] * 256))
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_tensors(x, conds=conds, bs=32), arch=arch, seconds=1)
    learn.fit_for(epochs=20)
    assert learn.sample(16, size=1, seed=0).mean().item() == pytest.approx(101, abs=.3)


@cuda
@pytest.mark.parametrize('compile', [False, True])
@pytest.mark.parametrize('make', [lambda: fd.Unet(64, 1, attention=2), make_unet2d])
def test_cuda_training(make, compile):
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(256), bs=32)
    learn = fd.diffusion_learner(dls, make(), compile=compile)
    before = learn.validate()[0]
    learn.fit_for(epochs=4)
    assert learn.fast_path.train_step.graphs.replay_count == learn.ema.updates - STARTUP_STEPS
    learn.fit(2, 1e-4, cbs=GradientAccumulation(64))
    assert learn.fast_path.train_step.graphs.replay_count
    assert bool(learn.fast_path.compiled) == compile
    assert learn.validate()[0] < .8 * before
    assert all(array.is_cuda for array in dls.train_ds.on_device.values())


@cuda
def test_event_step_synchronizes_only_for_recorder():
    class Strict(Callback):
        run_valid = False
        def __init__(self, order, mode): self.order, self.mode = order, mode
        def after_batch(self):
            torch.cuda.set_sync_debug_mode(self.mode if self.train_iter > 1 and self.iter < self.n_iter - 1 else 0)
    learn = make_small_learner(256, labels=[0, 1] * 128, weights=fd.min_snr_weights)
    try: learn.fit(1, cbs=[Strict(49, 0), Strict(51, 'error')])
    finally: torch.cuda.set_sync_debug_mode(0)


@cuda
def test_seed_gives_same_image_on_cuda():
    sampler = make_unet_sampler()
    sampler.calibrate(3)
    requests = [dict(steps=3), dict(solver='ddpm', steps=10)]
    on_cpu = [sampler.sample(4, seed=0, **options) for options in requests]
    sampler.model.cuda()
    assert all(get_max_error(sampler.sample(4, seed=0, **options), image) <= 3
               for options, image in zip(requests, on_cpu, strict=True))


@cuda
def test_cuda_sampling_synchronizes_only_at_end():
    sampler = make_unet_sampler(labels=['a'])
    sampler.model.cuda()
    plan = SamplingPlan(sampler, Options(solver='ddpm', steps=9, label='a', guidance=2), 2)
    steps = iterate_solver(plan.denoise, plan.create_state(range(2)))
    next(steps)
    torch.cuda.set_sync_debug_mode('error')
    try: assert len(list(islice(steps, 7))) == 7
    finally: torch.cuda.set_sync_debug_mode(0)


@cuda
@pytest.mark.parametrize('setup', ['to_fp16', 'to_fp32'])
def test_cuda_float16_with_fastai_optimizer_and_graphs(setup):
    learn = getattr(make_small_learner(256, dtype=torch.float16, opt_func=Adam, compile=True), setup)()
    before = learn.validate()[0]
    learn.fit_for(epochs=4)
    assert learn.validate()[0] < .8 * before
    assert learn.fast_path.train_step.graphs.replay_count
