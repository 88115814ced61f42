"What a student learns, which operations it does not support, and resuming and exporting it."
from functools import partial
from itertools import count
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from fastai.vision.all import (
    Callback,
)
from helpers import (
    AtStep,
    InjectedError,
    get_max_error,
    make_checkpoint,
    make_images,
    make_small_learner,
    make_stock_learner,
    make_unet2d,
    make_unet_sampler,
    randomize_zeros,
    run_failing,
)

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.models.adapters import compute_fingerprint
from fastdiffusion.training.distillation import build_student_learner, compute_regression_loss
from fastdiffusion.utils.random import use_seed

Q = fd.DDPM_Q_Sampling(noise_schedule='cosine', target='v')
CENTERS = torch.tensor([[-.5], [.5]])


class OracleNetwork(torch.nn.Module):
    "The exact network for two overlapping, labeled Gaussians, plus a correction that starts at zero."
    def __init__(self):
        super().__init__()
        self.correction = fd.Unet(32, 1, (1,), patch=1, n_classes=2, sides=0, norm=False)

    def forward(self, x, t, label): return fd.MixtureOracle(Q, CENTERS, .5)(x, t, label) + self.correction(x, t, label)


def train_student(teacher, steps, n=2048, epochs=12, **options):
    "A student trained on `n` teacher samples for `epochs`, independently of the machine's speed."
    learn, _ = build_student_learner(teacher, steps, 1, resumed=dict(answers=n), **options)
    learn.fit_for(epochs=epochs, lr=1e-2)
    return learn.sampler


@pytest.mark.parametrize('steps, guidance', [(1, 1), (2, 4)])
def test_student_matches_guided_teacher(steps, guidance):
    teacher = fd.Diffusion_P_Sampler(OracleNetwork(), q=Q, space=fd.Space((0.,), (1.,), pixels=False), shape=(1,),
                                     labels='ab', dtype=torch.float32)
    before, noise = compute_fingerprint(teacher.model), torch.linspace(-2, 2, 50)[:, None]
    student = train_student(teacher, steps, epochs=30, guidance=guidance, bs=128)
    # Without a label the noise-to-sample map is nonlinear, which a short fit at 1 NFE hardly learns.
    for label, bound in ('a', .06), ('b', .06), (None, .12 if steps == 1 else .06):
        expected = teacher.sample(noise=noise, label=label, guidance=guidance if label else 1)
        assert (student.sample(noise=noise, label=label) - expected).abs().mean() < bound
    assert get_max_error(teacher.sample(noise=noise, label='b', steps=steps),
                         teacher.sample(noise=noise, label='b')) > .3
    assert compute_fingerprint(teacher.model) == before
    assert type(teacher.diffusion) is fd.Diffusion


@pytest.mark.parametrize('steps', [1, 3])
def test_training_loss_matches_loss_of_student_samples(steps, monkeypatch):
    for term in 'TEXTURE', 'INTERMEDIATE':
        monkeypatch.setattr(f'fastdiffusion.training.distillation.{term}_WEIGHT', 0)
    net = randomize_zeros(fd.Unet(8, 1, (1,), clusters=3, dropout=.5, augmentations=True))
    net.clusters.shares += 1 / 3
    teacher = fd.Diffusion_P_Sampler(net, q=Q, space=fd.Space(pixels=False), shape=(1, 8, 8), dtype=torch.float32)
    learn, _ = build_student_learner(teacher, steps, 1, resumed=dict(answers=8), bs=64)
    learn.dls.train.bs = learn.dls.train.n
    learn.fit(1, 0.)
    data = learn.dls.train_ds
    expected, cluster, noise, _ = (torch.tensor(each[data.rows]) for each in data.arrays)
    sampler = learn.sampler
    sampler.model.clusters.draw = lambda chances: cluster
    samples = sampler.space.encode(sampler.sample(noise=noise, bs=len(noise)))
    assert learn.recorder.losses[0] == pytest.approx(compute_regression_loss(samples, expected).mean().item(), rel=1e-3)


@pytest.fixture(scope='module')
def student():
    return make_small_learner(labels=['a', 'b'] * 32).distill(steps=2, seconds=.1)


def test_loaded_student_has_same_samples(student):
    student.save_pretrained('student')
    loaded = fd.load_sampler('student')
    assert get_max_error(loaded.sample(2, label='a', seed=0, steps=2), student.sample(2, label='a', seed=0)) == 0


@pytest.mark.parametrize('action, message', [
    (lambda model: model.sample(steps=5), 'only its own 2'),
    (lambda model: model.sample(label='a', guidance=2), 'guidance'),
    (lambda model: model.sample(solver='unipc'), 'solver'),
    (lambda model: model.img2img(make_images(1)), 'img2img'),
    (lambda model: model.inpaint(make_images(1), torch.eye(8).bool()), 'inpaint'),
    (lambda model: model.invert(make_images(1)), 'invert'),
    (lambda model: model.interpolate(0, 1), 'interpolate'),
    (lambda model: model.calibrate(2), 'calibrated'),
    (lambda model: model.distill(), 'again'),
    (lambda model: model(torch.zeros(1, 1, 8, 8), 5), 'denoise'),
    (lambda model: make_unet_sampler().sample(guide=model, guidance=2), 'guide another'),
    (lambda model: fd.diffusion_learner(make_small_learner().dls, model), 'trained further')])
def test_loaded_student_raises_on_unsupported_operation(student, action, message):
    student.save_pretrained('student')
    with pytest.raises(ValueError, match=f'A distilled model cannot .*{message}'): action(fd.load_sampler('student'))


@pytest.mark.download
def test_conditions_come_from_data_or_keywords():
    x = torch.randn(16, 2, 9)
    build_loaders = lambda ages: fd.DiffusionDataLoaders.from_tensors(x, conds=dict(
        age=fd.VectorCond(ages), text=fd.TextCond(['up', 'down'] * 8), beside=fd.ImageCond(x)))
    learn = fd.diffusion_learner(build_loaders(range(16)))
    assert learn.distill(2, .1).sample(beside=x[:3], text='up').shape == (3, 2, 9)
    assert learn.dls.train.served_batch_count == 0
    assert learn.sampler.distill(1, .1, age=[1, 2], text='up', beside=x).sample(beside=x[0]).shape == (1, 2, 9)
    with pytest.raises(ValueError, match='its data, or values of age'): learn.sampler.distill()
    with pytest.raises(ValueError, match="data's age differs"):
        learn.sampler.distill(dls=build_loaders(range(5, 21)))


@pytest.mark.parametrize('options, message', [(dict(solver='ddim'), 'takes no solver'), (dict(steps=0), 'from 1 to 8')])
def test_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message): make_small_learner().distill(**options)


def test_stock_learner_with_diffusers_network_distills(image_directory):
    assert make_stock_learner(image_directory, make_unet2d(3)).distill(seconds=.1).sample(2).shape == (2, 3, 16, 16)


def test_distillation_resumes_only_with_same_guidance(monkeypatch):
    clock = SimpleNamespace(monotonic=partial(next, count(0, .01)))
    monkeypatch.setattr('fastdiffusion.training.time_budget.time', clock)
    distill, steps = partial(make_unet_sampler(labels=['a', 'b']).distill, seconds=.2), []
    with pytest.raises(InjectedError): distill(cbs=[make_checkpoint(), AtStep(2)])
    with pytest.raises(ValueError, match='guidance was'): distill(guidance=2, cbs=make_checkpoint(resume=True))
    distill(cbs=[make_checkpoint(resume=True), Callback(after_batch=lambda cb: steps.append(cb.train_iter))])
    assert steps[0] > 1


def test_distill_command_writes_student_that_samples_and_exports(image_directory):
    assert main(f'train {image_directory} --labels --epochs 1 --size 8 --out model'.split()) == 0
    assert main(f'distill model {image_directory} --out fast --steps 2 --seconds .2'.split()) == 0
    for arguments, message in [('model --out fast', '--overwrite'), ('model --out model --overwrite', '--out '),
                               ('fast --out other', 'distilled again'), ('model --text a --out other', 'text')]:
        assert message in run_failing(f'distill {arguments}')
    assert main('sample fast --label cat --out samples'.split()) == 0
    assert main('export fast --out web --format onnx'.split()) == 0
    noise, fast = torch.randn(3, 3, 8, 8), fd.load_sampler('fast', dtype=torch.float32)
    onnx_samples, = onnxruntime.InferenceSession('web/model.onnx').run(None, dict(noise=noise.numpy(), label=[0] * 3))
    assert get_max_error(torch.tensor(onnx_samples), fast.sample(noise=noise, label='cat')) <= 1


def test_loss_depends_on_texture_of_data():
    teacher = make_unet_sampler()
    def compute_loss(images):  # the teacher samples are the same for any data
        dls = fd.DiffusionDataLoaders.from_arrays(images)
        learn, _ = build_student_learner(teacher, 1, 1, dls, resumed=dict(answers=16))
        with use_seed('directions'): return learn.validate()[0]
    smooth = make_images(64, *teacher.shape)
    rough = 255 * (torch.rand(smooth.shape) < .5).byte()
    assert compute_loss(smooth) == compute_loss(smooth)
    assert abs(compute_loss(rough) - compute_loss(smooth)) > .02
