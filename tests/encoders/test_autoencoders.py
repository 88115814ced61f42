"The latent normalization of each autoencoder class, against diffusers."
import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from helpers import get_max_error, make_images, make_unet2d

import fastdiffusion.all as fd
from fastdiffusion.conditions import text
from fastdiffusion.encoders.space import load_autoencoder

pytestmark = pytest.mark.filterwarnings('ignore:load_learner')
AUTOENCODER = dict(block_out_channels=(8, 8), down_block_types=['DownEncoderBlock2D'] * 2, latent_channels=4,
                   up_block_types=['UpDecoderBlock2D'] * 2, norm_num_groups=4)
IMAGES = make_images(4, 3, 16, 16)


def clear_model_caches():
    for load in load_autoencoder, text.load_text_encoder: load.cache_clear()


@pytest.fixture(autouse=True)
def isolate_caches(monkeypatch, tmp_path):
    monkeypatch.setattr('fastdiffusion.utils.references.LOCATIONS_DIRECTORY', tmp_path / 'locations')
    monkeypatch.setattr('fastdiffusion.encoders.space.get_fastest_dtype', lambda device: torch.float32)
    clear_model_caches()


def remove_config_key(file, key):
    Path(file).write_text(json.dumps({name: value for name, value in json.loads(Path(file).read_text()).items()
                                      if name != key}))


def encode_raw(net):
    output = net.eval().encode(IMAGES / 127.5 - 1)
    return output.latents if isinstance(net, diffusers.VQModel) else output.latent_dist.mean


def assert_matches(name, net, expected):
    "The autoencoder `name` encodes `IMAGES` as `expected`, and decodes that as `net` decodes its own latents."
    space = fd.Space((0.,), (1.,), autoencoder=name)
    assert get_max_error(space.encode(IMAGES), expected) < 1e-4
    assert get_max_error(space.decode(expected),
                         (net.decode(encode_raw(net)).sample * 127.5 + 127.5).clamp(0, 255)) < .51


def test_vq_model_without_scaling_factor_is_unscaled():
    net = diffusers.VQModel(**AUTOENCODER, num_vq_embeddings=16)
    torch.nn.init.normal_(net.quantize.embedding.weight)
    diffusers.LDMPipeline(net, make_unet2d(4), diffusers.DDIMScheduler(clip_sample=False)).save_pretrained('pipeline')
    remove_config_key('pipeline/vqvae/config.json', 'scaling_factor')
    assert_matches(fd.load_sampler('pipeline').space.autoencoder, net, encode_raw(net))


def test_kl_autoencoder_defaults_to_stable_diffusion_scale():
    (net := diffusers.AutoencoderKL(**AUTOENCODER)).save_pretrained('vae')
    remove_config_key('vae/config.json', 'scaling_factor')
    assert_matches('vae', net, encode_raw(net) * net.config.scaling_factor)


def test_latents_mean_and_std_match_sdxl_pipeline():
    mean, std = torch.tensor([[-1.6, 1.4, -.3, 2.2], [8.5, 5.9, 6.5, 5.2]])
    net = diffusers.AutoencoderKL(**AUTOENCODER, scaling_factor=.5, latents_mean=mean.tolist(),
                                  latents_std=std.tolist())
    net.save_pretrained('vae')
    assert_matches('vae', net, (encode_raw(net) - mean.view(4, 1, 1)) * .5 / std.view(4, 1, 1))


def test_flux2_latents_match_its_pipeline():
    net, pipeline = diffusers.AutoencoderKLFlux2(**AUTOENCODER).eval(), diffusers.Flux2Pipeline
    net.bn.running_mean.normal_(), net.bn.running_var.uniform_(1, 4)
    net.save_pretrained('vae')
    assert_matches('vae', net, pipeline._unpatchify_latents(net.bn(pipeline._patchify_latents(encode_raw(net)))))


@pytest.mark.parametrize('class_name, options', [
    ('AutoencoderKL', dict(latents_mean=[1.] * 4, latents_std=[5.] * 4)), ('VQModel', {}), ('AutoencoderKLFlux2', {})])
def test_format_2_model_keeps_scalar_normalization_when_saved_again(class_name, options):
    (net := getattr(diffusers, class_name)(**AUTOENCODER, **options)).save_pretrained('vae')
    remove_config_key('vae/config.json', 'scaling_factor')
    file = Path(shutil.copytree(Path(__file__).parent.parent / 'format2/conditions', 'old'), 'fastdiffusion.json')
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | dict(space=config['space'] | dict(autoencoder=str(Path('vae').resolve())))))
    (sampler := fd.load_sampler('old')).save_pretrained('new')
    for each in sampler, fd.load_sampler('new'): assert_matches(each.space.autoencoder, net, encode_raw(net) * .18215)


def test_format_2_checkpoint_resumes_with_scalar_normalization():
    diffusers.AutoencoderKL(**AUTOENCODER, latents_std=[5.] * 4).save_pretrained('vae')
    name = str(Path('vae').resolve())

    def fit(autoencoder):
        dls = fd.DiffusionDataLoaders.from_arrays(IMAGES, autoencoder=autoencoder)
        (learn := fd.diffusion_learner(dls, fd.Unet(8, 4, (1,)))).fit(2, cbs=fd.Checkpoint('saves', resume=True))
        return learn.model.stem.weight
    expected = fit(f'{name}::scalar')
    state = torch.load(file := next(Path('saves').glob('*.pt')))
    state['settings']['space']['autoencoder'] = name
    torch.save(state | dict(format=2), file)
    with pytest.raises(ValueError, match='vae::scalar'): fit(name)
    assert get_max_error(fit(f'{name}::scalar'), expected) == 0


def test_autoencoder_with_only_fp16_weights_loads():
    (net := diffusers.AutoencoderKL(**AUTOENCODER).half()).save_pretrained('vae', variant='fp16')
    assert_matches('vae', net.float(), encode_raw(net) * .18215)


def test_unsupported_autoencoder_class_is_named():
    diffusers.AutoencoderTiny().save_config('vae')
    with pytest.raises(ValueError, match='AutoencoderTiny'):
        fd.DiffusionDataLoaders.from_arrays(IMAGES, autoencoder='vae')
