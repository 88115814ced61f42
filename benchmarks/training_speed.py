"""Training throughput: the learner against bare loops, the stock route against the short way, and growth with the plan.

Rivals take turns, several times, and each keeps its best round.
"""
import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from common import CACHE, DEVICE, fashion, in_new_process, mixed_precision, peak_mib, quietly, run_parts, seconds_of
from fastai.vision.all import (
    DataBlock,
    ImageBlock,
    IndexSplitter,
    Learner,
    Normalize,
    PILImageBW,
    Resize,
    TransformBlock,
    get_image_files,
)
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

import fastdiffusion.all as fd


def noise_images(n: int, side: int) -> Tensor: return torch.randint(256, (n, 1, side, side), dtype=torch.uint8)


def best_times(rivals: dict[str, Callable], rounds: int = 3) -> dict[str, float]:
    times = [{name: seconds_of(work) for name, work in rivals.items()} for _ in range(rounds + 1)][1:]  # one to warm up
    return {name: min(each[name] for each in times) for name in rivals}


def training_only(x: Tensor, bs: int) -> fd.DiffusionDataLoaders:
    "Loaders with nothing to validate, since a bare loop does not validate either."
    dls = fd.DiffusionDataLoaders.from_arrays(x, bs=bs, valid_pct=0)
    dls.valid = dls.valid.new(dls.valid_ds.new_empty())
    return dls


def epoch_of(learn: Learner) -> Callable:
    def work() -> None:
        with quietly(learn): learn.fit(1)
    return work


def bare_epoch(net: nn.Module, opt: torch.optim.Optimizer, x: Tensor, bs: int, mixed: bool = True) -> Callable:
    "A plain PyTorch loop, with no average of the weights, no logging and no checks."
    x, alpha_bar = x.to(DEVICE), fd.CosineNoiseSchedule(device=DEVICE).alpha_bar.view(-1, 1, 1, 1)

    def work() -> None:
        for rows in torch.randperm(len(x), device=DEVICE).split(bs):
            clean, t = x[rows] / 127.5 - 1, torch.randint(1000, (bs,), device=DEVICE)
            noise, alpha, sigma = torch.randn_like(clean), alpha_bar[t].sqrt(), (1 - alpha_bar[t]).sqrt()
            with mixed_precision() if mixed else nullcontext(): out = net(alpha * clean + sigma * noise, t)
            F.mse_loss(getattr(out, 'sample', out).float(), alpha * noise - sigma * clean).backward()
            opt.step(), opt.zero_grad()
    return work


def overhead() -> None:
    "The short way against a bare loop on the same network and optimiser."
    dls = fd.DiffusionDataLoaders.from_arrays(x := noise_images(4096, 28), valid_pct=0)
    learn = fd.diffusion_learner(dls)
    net = copy.deepcopy(learn.model)
    times = best_times(dict(learner=epoch_of(learn),
                            bare=bare_epoch(net, learn.opt_func(list(net.parameters()), learn.lr), x, dls.bs)))
    print(f'learner {len(x) / times["learner"]:.0f} images/s, bare loop {len(x) / times["bare"]:.0f}: '
          f'{times["learner"] / times["bare"]:.2f} times the step time')


def same_unet() -> None:
    "One `UNet2DModel` in our learner, in a plain float32 loop, and in that loop tuned by hand."
    from diffusers import UNet2DModel
    bs, steps = (32, 6) if DEVICE.type == 'cpu' else (128, 100)
    net = UNet2DModel(32, 1, 1, block_out_channels=(64, 128, 128, 256)).to(DEVICE)
    dls = training_only(x := noise_images(bs * steps, 32), bs)
    tuned, mixed = copy.deepcopy(net).to(memory_format=torch.channels_last), copy.deepcopy(net)
    # On a GPU a real run is long enough to compile, so the rounds are too.
    rivals = dict(ours=epoch_of(fd.diffusion_learner(dls, copy.deepcopy(net), compile=DEVICE.type == 'cuda')),
                  float32=bare_epoch(net, torch.optim.AdamW(net.parameters(), 1e-4), x, bs, mixed=False),
                  tuned=bare_epoch(tuned, torch.optim.AdamW(tuned.parameters(), 1e-4, fused=True), x, bs))
    if DEVICE.type == 'cuda':
        rivals['mixed precision'] = bare_epoch(mixed, torch.optim.AdamW(mixed.parameters(), 1e-4), x, bs)
    times = best_times(rivals, rounds=2)
    for name, seconds in times.items():
        print(f'{name}: {len(x) / seconds:.1f} images/s; ours is {seconds / times["ours"]:.2f} times that')
    if DEVICE.type == 'cuda':
        print('The target of twice the mixed-precision loop is',
              'met' if times['mixed precision'] >= 2 * times['ours'] else 'missed')


def compiling() -> None:
    "Training two networks and sampling a third, compiled or not. The time to compile is not counted."
    from diffusers import UNet2DModel
    grey, colour = noise_images(96, 32), noise_images(512, 32).repeat(1, 3, 1, 1)
    net = UNet2DModel(32, 1, 1, block_out_channels=(64, 128, 128, 256))
    jobs = {
        'UNet2DModel': lambda on: epoch_of(
            fd.diffusion_learner(training_only(grey, 32), copy.deepcopy(net), compile=on)),
        'Unet': lambda on: epoch_of(fd.diffusion_learner(training_only(colour, 64), seconds=1800, compile=on)),
        'sampling': lambda on: partial(fd.load_sampler('google/ddpm-cifar10-32', compile=on).sample, 16, steps=3)}
    for name, job in jobs.items():
        times = best_times(dict(plain=job(False), compiled=job(True)), rounds=2)
        print(f'{name}: {times["plain"] / times["compiled"]:.2f} times as fast compiled', flush=True)


def stock_route() -> None:
    "An epoch from PNG files: a stock `DataBlock`, the same after `to_fast`, and the short way."
    (folder := CACHE / 'fashion-png').mkdir(exist_ok=True)
    for i, image in enumerate(fashion()[0][:4311]): to_pil_image(image).save(folder / f'{i}.png')
    short = fd.diffusion_learner(fd.DiffusionDataLoaders.from_folder(folder))

    def stock() -> Learner:
        steps, images = TransformBlock(type_tfms=lambda o: fd.TensorStep(o)), ImageBlock(PILImageBW)
        dls = DataBlock((images, steps, images), n_inp=2, get_items=get_image_files,
                        splitter=IndexSplitter(range(short.dls.valid.n)),
                        get_x=[lambda f: f, lambda f: torch.randint(1, 1000, (1,))], item_tfms=Resize(28),
                        batch_tfms=[Normalize.from_stats([.5], [.5]), fd.ToDiffusionTuple, fd.LabelToNoise,
                                    fd.DiffusionSamplingTransform()],
                        ).dataloaders(folder, bs=short.dls.bs)
        return Learner(dls, fd.Unet(**short.model.config), fd.mse_loss_weighted,
                       cbs=[fd.FlattenCallback, fd.WeightedLinSched])
    times = best_times({'short way': epoch_of(short), 'stock': epoch_of(stock()),
                        'stock, to_fast': epoch_of(stock().to_fast())}, rounds=2)
    for name, seconds in times.items():
        print(f'{name}: {seconds:.2f} s an epoch, {seconds / times["short way"]:.2f} times the short way')


def one_size(n: int, side: int) -> None:
    before = peak_mib()
    x, made = noise_images(n, side), []
    setup = seconds_of(
        lambda: made.append(fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(x, bs=32), fd.Unet(32, 1))))
    with quietly(made[0]) as learn: learn.fit_for(4)
    rate, grown = 32 * len(learn.recorder.losses) / 4, peak_mib() - before
    print(f'{n:,} images of {side} px ({x.numel() / 2**20:.0f} MiB): set-up {setup:.2f} s, '
          f'{rate:.0f} images/s, peak memory +{grown:.0f} MiB')


def growth() -> None:
    "Ten times the images, and sixteen times the pixels, each in a process of its own."
    for n, side in (60_000, 32), (600_000, 32), (60_000, 128):
        in_new_process(f'from training_speed import one_size; one_size({n}, {side})')


if __name__ == '__main__': run_parts(__doc__, overhead, same_unet, compiling, stock_route, growth)
