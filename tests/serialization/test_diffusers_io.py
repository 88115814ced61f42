"Importing and exporting diffusers pipelines."
import json
from unittest import mock

import diffusers
import pytest
import torch
from helpers import get_max_error, make_images, make_unet2d, make_unet_sampler

import fastdiffusion.all as fd
from fastdiffusion.models.adapters import compute_fingerprint
from fastdiffusion.sampling.loop import run_solver
from fastdiffusion.sampling.options import Options
from fastdiffusion.sampling.plan import SamplingPlan

DDIM_CONFIG = dict(clip_sample=False, timestep_spacing='trailing', prediction_type='v_prediction')


def compute_relative_error(a, b): return ((fd.plain(a) - b).norm() / b.norm()).item()


def create_generator(): return torch.Generator().manual_seed(0)


def save_pipeline(directory, unet=None, scheduler=None, **config):
    diffusers.DDPMPipeline(unet or make_unet2d(), scheduler or diffusers.DDPMScheduler()).save_pretrained(directory)
    file = directory / 'scheduler' / 'scheduler_config.json'
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return directory


def run_scheduler(unet, scheduler, noise, steps, **inputs):
    "The samples of a diffusers pipeline's loop, and its timesteps."
    scheduler.set_timesteps(steps)
    x = noise * scheduler.init_noise_sigma
    with torch.no_grad():
        for t in scheduler.timesteps:
            out = unet(scheduler.scale_model_input(x, t), t, **inputs).sample[:, :x.shape[1]]
            x = scheduler.step(out, t, x).prev_sample
    return x, scheduler.timesteps.tolist()


def run_sampler(sampler, noise, **options):
    "Samples before they are decoded and rounded."
    plan = SamplingPlan(sampler, Options.from_keywords(**options), None, noise)
    return run_solver(plan.denoise, plan.create_state(range(len(noise))))


def test_import_reads_schedule_target_and_clipping(tmp_path):
    reference = diffusers.DDIMScheduler(500, .001, .03, 'scaled_linear', prediction_type='v_prediction',
                                        rescale_betas_zero_snr=True, thresholding=True, sample_max_value=2.)
    sampler = fd.load_sampler(save_pipeline(tmp_path, scheduler=reference))
    assert get_max_error(sampler.q.ns.alpha_bar, reference.alphas_cumprod) < 1e-5
    assert (sampler.q.target.name, sampler.threshold) == ('v', fd.Threshold(.995, 2.))
    assert sampler.sample(2, steps=3).shape == (2, 1, 8, 8)


@pytest.mark.parametrize('setting', [
    dict(variance_type='fixed_large_log'), dict(prediction_type='flow_prediction'), dict(mystery=3),
    dict(sample_max_value=.5, thresholding=True),
    dict(clip_sample_range=2.), dict(beta_schedule='exotic'), dict(use_flow_sigmas=True)])
def test_unsupported_scheduler_setting_raises(tmp_path, setting):
    with pytest.raises(ValueError, match=next(iter(setting))): fd.load_sampler(save_pipeline(tmp_path, **setting))


@pytest.mark.download
def test_hub_model_matches_its_pipeline():
    sampler = fd.load_sampler('google/ddpm-cifar10-32', device='cpu', dtype=torch.float32)
    reference = diffusers.DDIMScheduler.from_pretrained('google/ddpm-cifar10-32', timestep_spacing='trailing')
    image = diffusers.DDIMPipeline(sampler.model, reference)(
        1, torch.Generator().manual_seed(0), num_inference_steps=4, use_clipped_model_output=True,
        output_type='np').images
    actual = sampler.sample(noise=torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)), solver='ddim',
                            steps=4)
    assert get_max_error(actual, torch.tensor(image).permute(0, 3, 1, 2) * 255) < .6


@pytest.mark.parametrize('unet, config, stored', [
    (dict(num_class_embeds=3), {}, {}), (dict(out_channels=2), {}, dict(variance_type='learned_range')),
    ({}, dict(set_alpha_to_one=False), {}), ({}, dict(prediction_type='sample'), dict(predict_epsilon=False))])
def test_imported_pipeline_matches_its_scheduler(tmp_path, unet, config, stored):
    net, scheduler = make_unet2d(**unet).eval(), diffusers.DDIMScheduler(**DDIM_CONFIG | config)
    file = save_pipeline(tmp_path, net, scheduler, **stored) / 'scheduler' / 'scheduler_config.json'
    if 'predict_epsilon' in stored: file.write_text(file.read_text().replace('"prediction_type": "sample",', ''))
    sampler, noise = fd.load_sampler(tmp_path, dtype=torch.float32), torch.randn(2, 1, 8, 8)
    labels = [2, 0] if 'num_class_embeds' in unet else None
    reference, _ = run_scheduler(net, scheduler, noise, 5, class_labels=labels and torch.tensor(labels))
    sampler.save_pretrained('model')
    for each in sampler, fd.load_sampler('model', dtype=torch.float32):
        assert compute_relative_error(run_sampler(each, noise, solver='ddim', steps=5, label=labels), reference) < 1e-4
        assert each.sample(1, steps=2).shape == (1, 1, 8, 8)
    if 'variance_type' in stored:
        with pytest.raises(ValueError, match='learned variance_type'): sampler.sample(1, solver='ddpm')


def test_import_reads_fp16_variant(tmp_path):
    net = make_unet2d().half()
    diffusers.DDPMPipeline(net, diffusers.DDPMScheduler()).save_pretrained(tmp_path, variant='fp16')
    assert compute_fingerprint(fd.load_sampler(tmp_path).model) == compute_fingerprint(net)


def test_imported_latent_model_matches_its_pipeline(tmp_path):
    vqvae = diffusers.VQModel(block_out_channels=(8, 8), norm_num_groups=4, num_vq_embeddings=16,
                              down_block_types=['DownEncoderBlock2D'] * 2, up_block_types=['UpDecoderBlock2D'] * 2)
    torch.nn.init.normal_(vqvae.quantize.embedding.weight, std=5)
    pipeline = diffusers.LDMPipeline(vqvae, make_unet2d(3), diffusers.DDIMScheduler(**DDIM_CONFIG))
    pipeline.save_pretrained(tmp_path)
    images = pipeline(2, create_generator(), num_inference_steps=4, output_type='np').images
    reference = torch.tensor(images).permute(0, 3, 1, 2)
    sampler = fd.load_sampler(tmp_path, dtype=torch.float32)
    latents = run_sampler(sampler, torch.randn(2, 3, 8, 8, generator=create_generator()), solver='ddim', steps=4)
    with mock.patch('fastdiffusion.encoders.space.get_fastest_dtype', lambda device: torch.float32):
        assert get_max_error(sampler.space.decode(latents), reference * 255) < .51
    assert sampler.img2img(make_images(1, 3, 20, 30), steps=2).shape == (1, 3, 20, 30)


@pytest.mark.parametrize('solver, scheduler', [('heun', 'HeunDiscreteScheduler'), ('ddim', 'EulerDiscreteScheduler')])
def test_edm_solvers_match_and_ignore_unused_clip_sample(tmp_path, solver, scheduler):
    net, noise = make_unet2d().eval(), torch.randn(2, 1, 8, 8)
    scheduler = getattr(diffusers, scheduler)(timestep_spacing='trailing')
    unused_config = {} if 'clip_sample' in scheduler.config else dict(clip_sample=True)
    sampler = fd.load_sampler(save_pipeline(tmp_path, net, scheduler, **unused_config), dtype=torch.float32)
    reference, timesteps = run_scheduler(net, scheduler, noise, 5)
    level = sampler.q.ns.level(timesteps[0])
    actual = run_sampler(sampler, noise * level.sigma, solver=solver, spacing=list(dict.fromkeys(timesteps)))
    assert sampler.threshold is None
    assert compute_relative_error(actual, reference) < 1e-4


@pytest.fixture(scope='module')
def exported(tmp_path_factory):
    "A trained learner, and the directory of its exported pipeline."
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp('exported')
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(64), bs=16, device='cpu', path=directory)
    learn = fd.diffusion_learner(dls, make_unet2d(), dtype=torch.float32)
    learn.fit_for(epochs=6, lr=3e-3)
    assert learn.recorder.values[-1][1] < learn.recorder.values[0][1]
    fd.export_diffusers(learn.sampler, directory / 'pipeline')
    return learn, directory / 'pipeline'


def test_exported_ddim_pipeline_gives_same_samples(exported):
    learn, directory = exported
    expected = learn.sample(noise=torch.randn(2, 1, 8, 8, generator=create_generator()), solver='ddim', steps=10)
    images = diffusers.DDIMPipeline.from_pretrained(directory)(
        2, create_generator(), num_inference_steps=10, use_clipped_model_output=True, output_type='np').images
    assert get_max_error(torch.tensor(images).permute(0, 3, 1, 2) * 255, expected) < .6


def test_exported_ddpm_pipeline_gives_same_mean(exported):
    learn, directory = exported
    images = diffusers.DDPMPipeline.from_pretrained(directory)(32, create_generator(), 50, output_type='np').images
    assert abs(images.mean() * 255 - learn.sample(32, seed=0, solver='ddpm', steps=50).float().mean()) < 20


def test_exported_pipeline_can_be_fine_tuned_and_saved(exported):
    learn, directory = exported
    tuned = fd.diffusion_learner(learn.dls, directory)
    assert compute_fingerprint(tuned.model) == compute_fingerprint(learn.ema.average)
    assert tuned.sampler.q.target.name == 'v'
    tuned.fit(1)
    tuned.save_pretrained('tuned')
    assert get_max_error(fd.load_sampler('tuned', device='cpu').sample(2, seed=0), tuned.sample(2, seed=0)) == 0


def test_unsupported_export_gives_reason_and_suggests_onnx():
    with pytest.raises(ValueError, match='its network is a Unet.*--format onnx'):
        fd.export_diffusers(make_unet_sampler(), 'out')
