"Labels, inversion, inpainting, super-resolution and latents, on real data. Pictures go to `benchmarks/cache/`."
import subprocess
import sys

import diffusers
import torch
from cifar_reference import MODEL, run_scheduler, unet
from common import CACHE, DEVICE, ICONS, classifier, distance_from_real, fashion, run_parts, trained
from torch import Tensor

import fastdiffusion.all as fd
from fastdiffusion.data.arrays import as_images
from fastdiffusion.encoders.space import resize_batch
from fastdiffusion.evaluation.metrics import extract_features


def save_rows(name: str, *rows: Tensor, n: int = 12) -> None:
    fd.image_grid(torch.cat([fd.plain(row[:n]) for row in rows]), ncols=n).save(CACHE / f'{name}.png')


def rmse(a: Tensor, b: Tensor) -> float:
    return ((fd.plain(a).float() - fd.plain(b)) / 127.5).square().mean().sqrt().item()


def labels() -> None:
    sampler, wanted = trained('labelled', 120, *fashion()), torch.arange(10).repeat(50)
    agreement = lambda images, truth: (extract_features(images, classifier()).argmax(1) == truth).float().mean()
    print(f'the classifier on real test images: {agreement(*fashion("t10k")):.1%}')
    for guidance in 1, 2, 3:
        samples = sampler.sample(label=wanted, guidance=guidance, seed=0)
        print(f'guidance {guidance}: agreement {agreement(samples, wanted):.1%}, '
              f'distance {distance_from_real(samples):.1f}')
    save_rows('labels', *samples[:40].split(10), n=10)


def inpainting() -> None:
    "The jump across the mask's edge, beside the real images' and that of pasting in an unrelated sample."
    sampler, images = trained('labelled', 120, *fashion()), fashion('t10k')[0][:128]
    mask = (torch.arange(28) >= 14)[:, None].expand(28, 28)
    filled = fd.plain(sampler.inpaint(images, mask, seed=0))
    pasted = torch.where(mask, fd.plain(sampler.sample(128, seed=0)), images)
    jump = lambda x: (x[..., 14, :].float() - x[..., 13, :]).abs().mean()
    print(f'kept pixels exact: {torch.equal(filled[..., :14, :], images[..., :14, :])}; grey levels across the edge: '
          f'real {jump(images):.1f}, inpainted {jump(filled):.1f}, pasted {jump(pasted):.1f}')
    save_rows('inpainting', images, images.masked_fill(mask, 128), filled)


def inversion() -> None:
    "Real photographs that the model has never seen: crops of those that ship with scikit-learn."
    from sklearn.datasets import load_sample_images
    crops = [photo[y:y + 192, x:x + 192] for photo in load_sample_images().images for y in (20, 220)
             for x in (0, 150, 300, 440)]
    images, sampler = torch.tensor(as_images(crops, size=32)), fd.load_sampler(MODEL)
    ours, best = sampler.sample(noise=sampler.invert(images, steps=20), steps=20), None
    for clip in True, False:
        up, down = (cls.from_pretrained(MODEL, clip_sample=clip)
                    for cls in (diffusers.DDIMInverseScheduler, diffusers.DDIMScheduler))
        up.set_timesteps(20)
        x, net = fd.Space().encode(images).to(DEVICE), unet().to(DEVICE)
        with torch.no_grad():
            for t in up.timesteps: x = up.step(net(x, t).sample, t, x).prev_sample
        best = fd.Space().decode(run_scheduler(net, down, x, 20)).cpu()
        print(f'diffusers DDIM, clip_sample={clip}: RMSE {rmse(best, images):.4f}')
    print(f'ours: RMSE {rmse(ours, images):.4f}')
    save_rows('inversion', images, ours, best)


def super_resolution() -> None:
    sampler, unseen = trained('upscaler', 30, fashion()[0], cond='lowres'), fashion('t10k')[0][:1000]
    small = torch.tensor(as_images(unseen, size=14))
    results = dict(bicubic=resize_batch(small, (28, 28)), ours=sampler.sample(cond=small, seed=0))
    for name, images in results.items():
        print(f'{name}: distance {distance_from_real(images):.1f}, RMSE {rmse(images, unseen):.3f}')
    save_rows('super-resolution', *results.values(), unseen)


def latents() -> None:
    "Through the command line, so that the model is loaded by a new process."
    run = lambda *args: subprocess.run([sys.executable, '-m', 'fastdiffusion', *map(str, args)], check=True)
    run('train', ICONS / '64x64', '--size', 64, '--autoencoder', 'stabilityai/sd-vae-ft-mse', '--seconds', 30, '--out',
        CACHE / 'latent', '--overwrite')
    run('sample', CACHE / 'latent', '--out', CACHE / 'latent-samples', '--n', 16)


if __name__ == '__main__': run_parts(__doc__, labels, inpainting, inversion, super_resolution, latents)
