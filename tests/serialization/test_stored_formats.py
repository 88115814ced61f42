"Models, checkpoints and learner files of every format load with the same samples."
import shutil
from pathlib import Path

import pytest
import torch
from helpers import get_max_error, make_images
from safetensors.torch import load_file

import fastdiffusion.all as fd
from fastdiffusion.diffusion import Student

FORMAT_1 = Path(__file__).parent.parent / 'format1'  # never regenerate these files: add a directory for a new format
FORMAT_1_OUTPUTS, FORMAT_2, FORMAT_3 = map(FORMAT_1.with_name, ['format1_outputs', 'format2', 'format3'])
FORMAT_1_REQUESTS = dict(ddim=dict(solver='ddim', steps=5), calibrated=dict(steps=2))
FORMAT_2_REQUESTS = {
    'pictures': {}, 'pictures calibrated': dict(steps=2), 'pictures unguided': dict(self_guidance=1),
    'conditions': dict(kind='b', sketch=make_images(4, 1, 4, 4), guidance=2), 'conditions none': {}}
STUDENT_REQUEST = dict(age=3, tags=['x'], seed=0)  # a two-step `DiT` for signals, with bands
FORMAT_3_REQUESTS = {'clusters': {}, 'clusters calibrated': dict(steps=2), 'captions': dict(text='a cat', steps=3)}


def create_format_1_learner():
    "The run that made `FORMAT_1`: 3 epochs at 4e-3, with its checkpoint taken after step 4."
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16), ['../x', '$a_b$'] * 8, bs=8, device='cpu')
    return fd.diffusion_learner(dls, fd.Unet(4, 1, mults=(1,), n_classes=2), schedule=fd.CosineNoiseSchedule(50),
                                dtype=torch.float32)


@pytest.mark.parametrize('request_name', FORMAT_1_REQUESTS)
def test_format_1_model_gives_its_samples(request_name):
    sampler = fd.load_sampler(FORMAT_1 / 'model', dtype=torch.float32)
    samples = sampler.sample(4, label='../x', seed=0, **FORMAT_1_REQUESTS[request_name])
    assert get_max_error(samples, load_file(FORMAT_1 / 'samples.safetensors')[request_name]) <= 1


@pytest.mark.parametrize('config, is_format_1', [
    (dict(mults=(1, 2, 2), norm=False), True), (dict(mults=(1, 2), blocks=2, attention=2, patch=1), True),
    (dict(mults=(1, 3), groups=2, augmentations=True), False)])
def test_load_replaces_default_network_with_saved_architecture(config, is_format_1):
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16, 3, 16, 16), ['a', 'b'] * 8, bs=8)
    (old := fd.diffusion_learner(dls, fd.Unet(16, n_classes=2, **config))).fit(1)
    saved = torch.load(file := old.save('old'))
    if is_format_1:
        del saved['model']._metadata['']['network']
        torch.save(saved, file)
    new = fd.diffusion_learner(dls).load('old')
    assert get_max_error(*(learn.sample(2, seed=0) for learn in (old, new))) == 0
    assert new.opt.state
    new.fit(1)
    with pytest.raises((ValueError, RuntimeError), match='size mismatch' if is_format_1 else 'channels=1'):
        fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(16, 1, 16, 16),
                                                                 ['a', 'b'] * 8)).load('old')


def test_format_1_checkpoint_resumes_to_its_model(monkeypatch):
    # The fixture's CPU had bfloat16, in which Muon orthogonalizes where it can.
    monkeypatch.setattr('fastdiffusion.training.optimizer.get_fastest_dtype', lambda device: torch.bfloat16)
    shutil.copytree(FORMAT_1 / 'checkpoints', 'saves')
    learn = create_format_1_learner()
    learn.fit_for(epochs=3, lr=4e-3, cbs=fd.Checkpoint('saves', resume=True))
    expected = load_file(FORMAT_1 / 'model' / 'model.safetensors')
    assert max(get_max_error(tensor, expected[name]) for name, tensor in learn.ema.average.state_dict().items()) < 1e-4


@pytest.mark.parametrize('name, options', [
    ('unet2d', dict(n=2, solver='ddpm', steps=5)), ('numbers', dict(n=2)),
    ('paired', dict(steps=2, cond=make_images(2, 1, 4, 4))),
    ('paired default', dict(cond=make_images(2, 1, 4, 4)))])
def test_format_1_model_gives_its_samples_before_and_after_saving(name, options):
    sampler = fd.load_sampler(FORMAT_1_OUTPUTS / name.split()[0], dtype=torch.float32)
    sampler.save_pretrained('model')
    for each in sampler, fd.load_sampler('model', dtype=torch.float32):
        limit = 1e-4 if name == 'numbers' else 1
        assert get_max_error(each.sample(seed=0, **options),
                             load_file(FORMAT_1_OUTPUTS / 'samples.safetensors')[name]) <= limit


def test_format_1_multilevel_attention_unet_gives_its_samples():
    samples = fd.load_sampler(FORMAT_1_OUTPUTS / 'levels', dtype=torch.float32).sample(2, seed=0, steps=3)
    assert get_max_error(samples, load_file(FORMAT_1_OUTPUTS / 'levels/samples.safetensors')['levels']) <= 1


def test_format_1_learner_file_loads_separate_ema():
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16), bs=8, path=FORMAT_1_OUTPUTS)
    learn = fd.diffusion_learner(dls, fd.Unet(4, 1, mults=(1,))).load('saved', with_opt=False)
    saved = torch.load(FORMAT_1_OUTPUTS / 'models/saved.ema.pth')
    assert learn.ema.updates == 10
    assert get_max_error(learn.sampler.model.head.weight, saved['average']['head.weight']) == 0
    assert get_max_error(learn.model.head.weight, saved['average']['head.weight']) > 0


def create_format_2_learner():
    "The run that made `FORMAT_2`: 5 epochs, with a snapshot at step 2 and its checkpoint after step 9."
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16, 1, 16, 16), bs=8, device='cpu')
    return fd.diffusion_learner(dls, fd.Unet(4, 1, mults=(1,), clusters=2), dtype=torch.float32, opt_func=fd.fused_opt)


@pytest.mark.parametrize('name', FORMAT_2_REQUESTS)
def test_format_2_model_gives_its_samples(name):
    sampler = fd.load_sampler(FORMAT_2 / name.split()[0], dtype=torch.float32)
    samples = sampler.sample(4, seed=0, **FORMAT_2_REQUESTS[name])
    assert get_max_error(samples, load_file(FORMAT_2 / 'samples.safetensors')[name]) <= 1


def test_format_2_student_gives_its_samples():
    sampler = fd.load_sampler(FORMAT_2 / 'student', dtype=torch.float32)
    expected = load_file(FORMAT_2 / 'student_samples.safetensors')['samples']
    assert isinstance(sampler.diffusion, Student)
    assert get_max_error(sampler.sample(4, **STUDENT_REQUEST), expected) < 1e-3


def test_format_2_checkpoint_resumes_with_its_snapshot():
    shutil.copytree(FORMAT_2 / 'checkpoints', 'saves')
    learn = create_format_2_learner()
    learn.fit_for(epochs=5, cbs=fd.Checkpoint('saves', resume=True))
    expected = fd.load_sampler(FORMAT_2 / 'pictures')
    assert get_max_error(learn.sampler.guide.head.weight, expected.guide.head.weight) == 0
    assert get_max_error(learn.sampler.model.head.weight, expected.model.head.weight) < 1e-3


@pytest.mark.parametrize('name', FORMAT_3_REQUESTS)
def test_format_3_model_gives_its_samples(name, monkeypatch):
    "`captions` has its text encoder and its autoencoder in subdirectories, so their checksums are verified too."
    monkeypatch.setattr('fastdiffusion.encoders.space.get_fastest_dtype', lambda device: torch.float32)
    sampler = fd.load_sampler(FORMAT_3 / name.split()[0], dtype=torch.float32)
    samples = sampler.sample(4, seed=0, **FORMAT_3_REQUESTS[name])
    assert get_max_error(samples, load_file(FORMAT_3 / 'samples.safetensors')[name]) <= 1
