"""Each tuned special case, with and without it. The data is that of `colour.py` and `shapes.py`."""
from functools import partial
from unittest.mock import patch

import torch
from colour import DATA, SAMPLES, report, score
from common import CACHE, run_parts, trained
from diffusers import UNet2DModel
from shapes import crops, distances, ours, series
from training_speed import best_times, epoch_of, noise_images, training_only

import fastdiffusion.all as fd
from fastdiffusion.encoders.space import Autoencoder
from fastdiffusion.utils.precision import get_fastest_dtype


def smoothing() -> None:
    "The same model and seeds, after 120 s."
    for name in 'emoji', 'icons':
        sampler = trained(f'smoothing {name}', 120, images := DATA[name]())
        for amplitude in sampler.smoothing, 0.:
            sampler.smoothing = amplitude
            samples = fd.plain(sampler.sample(SAMPLES, seed=0))
            fd.image_grid(samples[:48], ncols=12).save(CACHE / f'smoothing {name} {amplitude:g}.png')
            report(f'{name}, smoothing={amplitude:g}', score(name, images, samples))


def bands() -> None:
    "Two models with the same initial seed and training time."
    data = {name: (series(name), 10, 128) for name in ('OSULeaf', 'ACSF1', 'JapaneseVowels')}
    for name, (x, seconds, sample_count) in (data | dict(brain=(crops(), 30, 48))).items():
        held_out, train = x[:len(x) // 4], x[len(x) // 4:]
        def measure(train: torch.Tensor = train, seconds: int = seconds, count: int = sample_count) -> torch.Tensor:
            torch.manual_seed(0)
            return ours(train, seconds).sample(count, seed=0)
        report(f'{name}, bands', distances(measure(), train, held_out))
        with patch('fastdiffusion.training.initialization.get_band_count', return_value=0):
            report(f'{name}, no bands', distances(measure(), train, held_out))


def upsampling() -> None:
    "Sampling from a pretrained U-Net, and decoding latents."
    def build_jobs() -> dict:
        sample = partial(fd.load_sampler('google/ddpm-cifar10-32').sample, 16, steps=2)
        sample()  # builds the inference copy
        decoder, latents = Autoencoder('stabilityai/sd-vae-ft-mse').net, torch.randn(1, 4, 32, 32)
        return dict(sampling=sample, decoding=torch.no_grad()(partial(decoder.decode, latents)))
    fused = build_jobs()
    with patch('fastdiffusion.models.families.fuse_upsampling'), patch('fastdiffusion.encoders.space.fuse_upsampling'):
        unfused = build_jobs()
    for name in fused:
        times = best_times(dict(fused=fused[name], unfused=unfused[name]))
        print(f'{name}: {times["unfused"] / times["fused"]:.2f} times as fast with FusedUpsample', flush=True)


def attention() -> None:
    "Training a `UNet2DModel` on a CPU with bfloat16, the only case that `ChunkedAttention` changes."
    if get_fastest_dtype(torch.device('cpu')) != torch.bfloat16: return print('This CPU has no bfloat16')
    network = UNet2DModel(32, 1, 1, block_out_channels=(64, 128, 128, 256))
    train = epoch_of(fd.diffusion_learner(training_only(noise_images(96, 32), 32), network))
    train_fused = patch('fastdiffusion.models.attention.MAX_CHUNKED_POSITIONS', 0)(train)
    times = best_times(dict(chunked=train, fused=train_fused))
    print(f'{times["fused"] / times["chunked"]:.2f} times as fast with ChunkedAttention')


if __name__ == '__main__': run_parts(__doc__, smoothing, bands, upsampling, attention)
