"""Long runs on CIFAR-10: how soon we reach the quality that a tuned peer has after half an hour.

`search` tries the peers' settings. `peer` trains a wider `UNet2DModel` for the longer run, and gives it the best of
several ways of sampling. `stock` is the README's `DataBlock`. Our own runs are those of
`colour.py --data cifar --seconds 20 40`.
"""
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from colour import SAMPLES, cifar, report, score
from common import CACHE, DEVICE, mixed_precision, quietly, run_parts
from fastai.vision import all as vision
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel
from torchvision.transforms.functional import to_pil_image

import fastdiffusion.all as fd
from fastdiffusion.utils.devices import get_memory_format


def tuned_loop(net: nn.Module, loss_of: Callable[[Tensor], Tensor], x: Tensor, seconds: float, bs: int = 64,
               lr: float = 3e-3) -> nn.Module:
    "The peers' recipe: fused AdamW with warm-up and cosine decay, clipping at 1, mixed precision. Gives the average."
    net.to(DEVICE, memory_format=get_memory_format(DEVICE, x.ndim))
    # The decay grows with the run, as in diffusers' `EMAModel`.
    average = AveragedModel(net, multi_avg_fn=lambda old, new, n: torch._foreach_lerp_(old, new, 9 / (10 + int(n))))
    x, opt, start = x.to(DEVICE), torch.optim.AdamW(net.parameters(), fused=True), time.monotonic()
    while (progress := (time.monotonic() - start) / seconds) < 1:
        opt.param_groups[0]['lr'] = lr * min(.02 + progress / .05, (1 + math.cos(math.pi * progress)) / 2)
        with mixed_precision(): loss = loss_of(x[torch.randint(len(x), (bs,))])
        loss.backward(), nn.utils.clip_grad_norm_(net.parameters(), 1.), opt.step(), opt.zero_grad()
        average.update_parameters(net)
    return average.module


def as_sampler(net: nn.Module, betas: Tensor, x: Tensor) -> fd.Diffusion_P_Sampler:
    q = fd.DDPM_Q_Sampling(noise_schedule=fd.LinearNoiseSchedule(betas), target='v')
    return fd.Diffusion_P_Sampler(net, q=q, space=fd.Space(), shape=x.shape[1:])


def train_diffusers(x: Tensor, seconds: float, widths: tuple = (16, 32, 64), groups: int = 8,
                    **recipe: float) -> fd.Diffusion_P_Sampler:
    from diffusers import DDPMScheduler, UNet2DModel
    scheduler = DDPMScheduler(beta_schedule='squaredcos_cap_v2')
    net = UNet2DModel(in_channels=x.shape[1], out_channels=x.shape[1], block_out_channels=widths, layers_per_block=1,
                      norm_num_groups=groups, attention_head_dim=None, down_block_types=['DownBlock2D'] * len(widths),
                      up_block_types=['UpBlock2D'] * len(widths))

    def loss_of(images: Tensor) -> Tensor:
        clean, noise = images / 127.5 - 1, torch.randn(images.shape, device=DEVICE)
        t = torch.randint(1000, (len(images),), device=DEVICE)
        return F.mse_loss(net(scheduler.add_noise(clean, noise, t), t).sample, scheduler.get_velocity(clean, noise, t))
    return as_sampler(tuned_loop(net, loss_of, x, seconds, **recipe), scheduler.betas, x)


def train_ddp(x: Tensor, seconds: float, dim: int = 16, **recipe: float) -> fd.Diffusion_P_Sampler:
    "denoising-diffusion-pytorch."
    from denoising_diffusion_pytorch import GaussianDiffusion, Unet
    net = Unet(dim, dim_mults=(1, 2, 4), channels=x.shape[1], attn_heads=2, attn_dim_head=16)
    diffusion = GaussianDiffusion(net, image_size=x.shape[2], objective='pred_v').to(DEVICE)
    return as_sampler(tuned_loop(net, lambda images: diffusion(images / 255), x, seconds, **recipe), diffusion.betas, x)


def judge(name: str, sampler: fd.Diffusion_P_Sampler, floor: float = 0., **options: object) -> None:
    "`floor` is the noise ratio at which sampling stops."
    sampler.diffusion = replace(sampler.diffusion, lowest_noise=floor)
    samples = fd.plain(sampler.sample(SAMPLES, seed=0, **options))
    fd.image_grid(samples[:48], ncols=12).save(CACHE / f'{name}.png')
    report(name, score('cifar', cifar(), samples))


SETTINGS = [partial(train_diffusers, bs=64), partial(train_diffusers, bs=16, lr=8e-3),
            partial(train_diffusers, groups=1, bs=32), partial(train_diffusers, widths=(32, 64, 64), bs=16, lr=1.5e-3),
            partial(train_diffusers, widths=(32, 32, 64, 64), groups=1, bs=16, lr=4e-3),
            partial(train_ddp, bs=16), partial(train_ddp, bs=16, lr=8e-3), partial(train_ddp, dim=32, bs=16, lr=2e-3)]


def search() -> None:
    for train in SETTINGS:
        judge(f'{train.func.__name__} {list(train.keywords.values())}', train(cifar(), 60), .12, solver='dpm++sde')


def peer() -> None:
    if not (folder := CACHE / 'race peer').exists():
        torch.manual_seed(0)
        # At 2e-3, which suits a minute, so long a run blows up and gives noise.
        train_diffusers(cifar(), 1800, (32, 64, 64, 128), bs=32, lr=8e-4).save_pretrained(folder)
    for solver, steps, floor in ('unipc', 20, 0), ('ddpm', 50, 0), ('dpm++sde', 16, .06):
        judge(f'race peer {solver}', fd.load_sampler(folder), floor, solver=solver, steps=steps)


def stock(epochs: int = 10) -> None:
    "The README's code with `to_fast()`, and a network and a rate that suit a CPU."
    (folder := CACHE / 'cifar-png').mkdir(exist_ok=True)
    for i, image in enumerate(cifar()): to_pil_image(image).save(folder / f'{i}.png', compress_level=0)
    net = fd.Unet(dim=32, channels=3)
    noiser = fd.DiffusionSamplingTransform(fd.DDPM_Q_Sampling(), fd.Diffusion_P_Sampler(net, fd.DDIM_P_Sampling()))
    steps, images = vision.TransformBlock(type_tfms=lambda o: fd.TensorStep(o)), vision.ImageBlock()
    dls = vision.DataBlock(
        (images, steps, images), n_inp=2, get_items=vision.get_image_files, splitter=vision.IndexSplitter(range(128)),
        get_x=[lambda f: f, lambda f: torch.randint(1, 1000, (1,))], item_tfms=vision.Resize(32),
        batch_tfms=[vision.Normalize.from_stats(*vision.cifar_stats), fd.ToDiffusionTuple, fd.LabelToNoise, noiser],
        ).dataloaders(folder, bs=128, val_bs=256)
    learn = vision.Learner(dls, net, fd.mse_loss_weighted, cbs=[fd.FlattenCallback, fd.WeightedLinSched]).to_fast()
    with quietly(learn): learn.fit_flat_cos(epochs, lr=2e-3, wd=1e-4)
    learn.save_pretrained(CACHE / 'race stock', overwrite=True)
    judge('race stock', learn.sampler)


if __name__ == '__main__': run_parts(__doc__, search, peer, stock)
