"""The main features at a small and a large size, beside a peer where there is one.

Both sides of a sampling row run the same `UNet2DModel` for the same number of calls, each as it does by default.
"""
import copy
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import diffusers
import numpy as np
import torch
from common import CACHE, DEVICE, run_parts, seconds_of
from pytorch_fid.fid_score import calculate_frechet_distance
from torch import Tensor
from torchvision import datasets, transforms
from training_speed import bare_epoch, best_times, epoch_of, training_only

import fastdiffusion.all as fd
from fastdiffusion.evaluation.metrics import compute_frechet_distance

WORK, CALLS, VAE = CACHE / 'features', 5, 'stabilityai/sd-vae-ft-mse'
SCHEDULERS = {'ddpm': diffusers.DDPMScheduler, 'ddim': diffusers.DDIMScheduler,
              'dpm++': diffusers.DPMSolverMultistepScheduler, 'unipc': diffusers.UniPCMultistepScheduler}


def report(name: str, ours: Callable, peer: Callable, rounds: int = 2) -> None:
    times = best_times(dict(ours=ours, peer=peer), rounds)
    print(f'{name}: {times["ours"]:.3g} s, peer {times["peer"]:.3g} s: {times["peer"] / times["ours"]:.2f} times as '
          'fast', flush=True)


def smooth_images(n: int, size: tuple[int, int]) -> Tensor:
    return (torch.nn.functional.interpolate(torch.rand(n, 3, 6, 6), size, mode='bilinear') * 255).byte()


def folder_of(n: int, size: tuple[int, int] = (48, 80), suffix: str = 'png') -> Path:
    if not (folder := WORK / f'{n} {size} {suffix}').exists():
        (folder / 'a').mkdir(parents=True)
        for i in range(n):
            transforms.functional.to_pil_image(smooth_images(1, size)[0]).save(folder / 'a' / f'{i}.{suffix}')
    return folder


def small_unet(**options: int) -> diffusers.UNet2DModel:
    return diffusers.UNet2DModel((48, 80), block_out_channels=(16, 32, 64), layers_per_block=1, norm_num_groups=8,
                                 down_block_types=['DownBlock2D'] * 3, up_block_types=['UpBlock2D'] * 3, **options)


@cache
def pipeline() -> Path:
    diffusers.DDPMPipeline(small_unet(), diffusers.DDPMScheduler()).save_pretrained(WORK / 'pipeline')
    return WORK / 'pipeline'


def reading() -> None:
    "Decoding a folder once, against one pass of torchvision's `ImageFolder`."
    for folder, size in ((folder_of(8), (48, 80)), (folder_of(20_000), (48, 80)),
                         (folder_of(100, (1200, 1600), 'jpg'), (128, 128))):
        tfm = transforms.Compose([transforms.Resize(min(size)), transforms.CenterCrop(size), transforms.PILToTensor()])
        report(f'reading {folder.name}', partial(fd.DiffusionDataLoaders.from_folder, folder, size),
               lambda folder=folder, tfm=tfm: torch.stack([x for x, _ in datasets.ImageFolder(folder, tfm)]), rounds=1)


def training() -> None:
    "The learner against a plain float32 loop with AdamW, on the same network."
    for size, bs, steps in ((48, 80), 1, 100), ((48, 80), 256, 4), ((128, 128), 16, 16):
        dls = training_only(x := smooth_images(bs * steps, size), bs)
        net = copy.deepcopy((learn := fd.diffusion_learner(dls)).model)
        report(f'training {size}, batch {bs}', epoch_of(learn),
               bare_epoch(net, torch.optim.AdamW(net.parameters()), x, bs, mixed=False))


def sampling_of(n: int) -> None:
    sampler, unet = fd.load_sampler(pipeline()), diffusers.DDPMPipeline.from_pretrained(pipeline()).unet.to(DEVICE)
    images, mask = smooth_images(n, (48, 80)), (torch.arange(80) > 40).expand(48, 80)
    clean, kept = (images / 127.5 - 1).to(DEVICE), (~mask).float().to(DEVICE)

    @torch.no_grad()
    def theirs(cls: type, *known: Tensor) -> None:
        steps, x = cls(), torch.randn_like(clean)
        steps.set_timesteps(CALLS)
        for t in steps.timesteps: x = steps.step(unet(x, t).sample, t, x, *known).prev_sample
        x.cpu()

    rows = {name: (partial(sampler.sample, n, solver=name), cls) for name, cls in SCHEDULERS.items()} | {
        'img2img': (partial(sampler.img2img, images), diffusers.DDIMScheduler),
        'inpaint': (partial(sampler.inpaint, images, mask), diffusers.RePaintScheduler, clean, kept),
        'invert': (partial(sampler.invert, images), diffusers.DDIMInverseScheduler)}
    for name, (ours, *peer) in rows.items():
        report(f'{name}, {n} images', partial(ours, steps=CALLS), partial(theirs, *peer), rounds=5 if n == 1 else 1)


def sampling() -> None:
    for n in 1, 64: sampling_of(n)


@torch.no_grad()
def ddim_loop(predict: Callable, shape: tuple[int, ...], decode: Callable = Tensor.cpu) -> None:
    steps, x = diffusers.DDIMScheduler(), torch.randn(shape, device=DEVICE)
    steps.set_timesteps(CALLS)
    for t in steps.timesteps: x = steps.step(predict(x, t), t, x).prev_sample
    decode(x).cpu()


def conditioned_of(n: int) -> None:
    "Guidance, pairs and latents, against the loops that diffusers' pipelines have for them."
    def ours(net: torch.nn.Module, n: int, request: dict, **facts: object) -> Callable:
        sampler = fd.Diffusion_P_Sampler(net, 'ddim', **dict(space=fd.Space(), shape=(3, 48, 80)) | facts)
        return partial(sampler.sample, n, steps=CALLS, **request)

    labelled, paired, latent = (small_unet(**options).to(DEVICE).eval() for options in (
        dict(num_class_embeds=3), dict(in_channels=6), dict(in_channels=4, out_channels=4)))
    labels, small = torch.tensor([2, 0], device=DEVICE).repeat_interleave(n), smooth_images(n, (24, 40))
    large = torch.nn.functional.interpolate(small.to(DEVICE) / 127.5 - 1, (48, 80), mode='bicubic')
    vae, few, rounds = diffusers.AutoencoderKL.from_pretrained(VAE).to(DEVICE), min(n, 8), 5 if n == 1 else 1
    guided = lambda x, t: torch.lerp(*labelled(torch.cat([x, x]), t, labels).sample.chunk(2), 2.)
    report(f'guidance, {n} images', ours(labelled, n, dict(label='a', guidance=2), labels=['a', 'b']),
           partial(ddim_loop, guided, (n, 3, 48, 80)), rounds)
    report(f'pairs, {n} images', ours(paired, n, dict(cond=small), cond_shape=(3, 24, 40)),
           partial(ddim_loop, lambda x, t: paired(torch.cat([x, large], 1), t).sample, (n, 3, 48, 80)), rounds)
    report(f'latents, {few} images', ours(latent, few, {}, space=fd.Space(autoencoder=VAE), shape=(4, 12, 20)),
           partial(ddim_loop, lambda x, t: latent(x, t).sample, (few, 4, 12, 20), lambda z: vae.decode(z).sample),
           rounds)


def conditioned() -> None:
    for n in 1, 64: conditioned_of(n)


def storing() -> None:
    sampler, pipe = fd.load_sampler(pipeline()), diffusers.DDPMPipeline.from_pretrained(pipeline())
    ours, peer = WORK / 'ours', WORK / 'peer'
    report('saving', partial(sampler.save_pretrained, ours, overwrite=True), partial(pipe.save_pretrained, peer))
    report('loading', partial(fd.load_sampler, ours), partial(pipe.from_pretrained, peer))


def metrics() -> None:
    "The Fréchet distance between features, against pytorch-fid."
    for n in 500, 20_000:
        a, b = torch.randn(2, n, 384).double()
        moments = lambda rows: (rows.numpy().mean(0), np.cov(rows.numpy(), rowvar=False))
        report(f'Fréchet distance, {n} images', partial(compute_frechet_distance, a, b),
               lambda a=a, b=b, moments=moments: calculate_frechet_distance(*moments(a), *moments(b)))


def commands() -> None:
    "Whole commands, start-up included."
    def run(name: str, *args: object) -> None:
        command = partial(subprocess.run, [sys.executable, *map(str, args)], check=True, capture_output=True)
        print(f'{name}: {seconds_of(command):.2f} s', flush=True)

    shutil.rmtree(out := WORK / 'out', ignore_errors=True)
    ours, few, model = ('-m', 'fastdiffusion'), folder_of(8), out / 'model 8'
    run('importing a diffusers pipeline', '-c', 'from diffusers import DDPMPipeline')
    run('--help', *ours, '--help')
    for n in 8, 20_000:
        run(f'train for 1 s, {n} images', *ours, 'train', folder_of(n), '--seconds', 1, '--out', out / f'model {n}')
    for n in 1, 256: run(f'sample {n}', *ours, 'sample', model, '--n', n, '--out', out / str(n))
    run('edit 8', *ours, 'edit', model, few, '--out', out / 'edited')
    run('calibrate', *ours, 'calibrate', model, '--steps', 5)
    run('eval 256 against 8', *ours, 'eval', out / '256', few)
    run('export', *ours, 'export', pipeline(), '--out', out / 'exported')
    run('distill for 1 s', *ours, 'distill', model, '--seconds', 1, '--out', out / 'student')
    run('export a student to ONNX', *ours, 'export', out / 'student', '--format', 'onnx', '--out', out / 'onnx')
    for shape in (100, 10), (1_000_000, 10), (100, 2, 300), (20_000, 2, 300):
        np.save(file := out / f'{shape}.npy', np.random.default_rng(0).normal(size=shape).astype(np.float32))
        run(f'train for 1 s, {shape}', *ours, 'train', file, '--tensors', '--seconds', 1, '--out', out / str(shape))
    for n in 1, 100_000:
        run(f'sample {n} rows', *ours, 'sample', out / '(100, 10)', '--n', n, '--out', out / f'{n} rows')
    for n in 9, 2000:
        for i in range(n): (folder_of(n) / 'a' / f'{i}.txt').write_text(f'a smooth picture, number {i}')
        run(f'train for 1 s, {n} captions', *ours, 'train', folder_of(n), '--captions', '--seconds', 1, '--out',
            out / f'{n} captions')
    run('sample 1 caption', *ours, 'sample', out / '9 captions', '--text', 'smooth', '--n', 1, '--out', out / 'caption')


if __name__ == '__main__': run_parts(__doc__, reading, training, sampling, conditioned, storing, metrics, commands)
