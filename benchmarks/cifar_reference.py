"""The yardsticks for sampling `google/ddpm-cifar10-32`: converged samples, and diffusers' samples from the same noise.

Nothing here uses fastdiffusion. Both are deterministic and slow, so they are kept in `benchmarks/cache/`.
"""
import copy
import os
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path

import diffusers
import numpy as np
import torch
from torch import Tensor

MODEL = 'google/ddpm-cifar10-32'
CACHE = Path(__file__).parent / 'cache'
TUNING_SEED = 2027  # the solvers' constants were chosen on these noises, and so were diffusers' best schedulers
SEED = int(os.environ.get('NOISE_SEED', 3))
NOISE = torch.randn(512, 3, 32, 32, generator=torch.Generator().manual_seed(SEED))
SCHEDULERS = {'DDIM': (diffusers.DDIMScheduler, {})} | {
    f'{name} order {order}{" Karras" * karras}': (cls, dict(solver_order=order, use_karras_sigmas=karras))
    for (name, cls), order, karras in product(
        [('DPM-Solver++', diffusers.DPMSolverMultistepScheduler), ('UniPC', diffusers.UniPCMultistepScheduler),
         ('DEIS', diffusers.DEISMultistepScheduler)], (2, 3), (False, True))}
PEERS = list(SCHEDULERS) if SEED == TUNING_SEED else ['UniPC order 2', 'UniPC order 3', 'UniPC order 2 Karras']


def cached(name: str, make: Callable[[Tensor], Tensor], n: int) -> Tensor:
    "What `make` gives for the first `n` noises."
    CACHE.mkdir(exist_ok=True)
    files = {start: CACHE / f'{SEED} {name} {start}.pt' for start in range(0, n, 16)}
    for start, file in files.items():
        if not file.exists(): torch.save(make(NOISE[start:start + 16]), file)
    return torch.cat([torch.load(file) for file in files.values()])


@cache
def unet() -> torch.nn.Module:
    return diffusers.UNet2DModel.from_pretrained(MODEL).eval()


def scheduler(name: str) -> diffusers.SchedulerMixin:
    cls, options = SCHEDULERS[name]
    return cls.from_pretrained(MODEL, **options)


@torch.no_grad()
def run_scheduler(net: Callable, steps: diffusers.SchedulerMixin, x: Tensor, calls: int) -> Tensor:
    "The loop of a diffusers pipeline."
    steps.set_timesteps(calls)
    for t in steps.timesteps:
        x = steps.step(net(x, t).sample.float(), t, x).prev_sample
    return x.clamp(-1, 1)


def _quick_unet() -> torch.nn.Module: return copy.deepcopy(unet()).to(memory_format=torch.channels_last)


def peer_samples(name: str, calls: int, n: int) -> Tensor:
    return cached(f'{name} {calls}', lambda noise: run_scheduler(_quick_unet(), scheduler(name), noise, calls), n)


@torch.no_grad()
def _integrate(noise: Tensor, calls: int) -> Tensor:
    "Fourth-order Adams-Bashforth on d(x/α)/dr = ε, with r = σ/α, in float32 and without clipping."
    alpha_bar = scheduler('DDIM').alphas_cumprod.double().numpy()
    table = np.sqrt(1 / alpha_bar - 1)
    ratios = np.append(np.geomspace(table[-1], table[0], calls), 0)
    z, slopes, net = noise * (1 + ratios[0]**2)**.5, [], _quick_unet()
    for i, r in enumerate(ratios[:-1]):
        t = np.interp(np.log(r), np.log(table), np.arange(len(table)))
        slopes = [*slopes[-3:], net(z / (1 + r**2)**.5, torch.tensor([t], dtype=torch.float32)).sample]
        order = len(slopes) if ratios[i + 1] else 1
        nodes, powers = ratios[i + 1 - order:i + 1] / r - 1, np.arange(1, order + 1)
        weights = np.linalg.solve(np.vander(nodes, increasing=True).T, (ratios[i + 1] / r - 1)**powers / powers)
        z = z + sum(r * w * slope for w, slope in zip(weights, slopes[-order:], strict=True))
    return z.clamp(-1, 1)


def converged(n: int, calls: int = 32) -> Tensor:
    return cached(f'converged {calls}', lambda noise: _integrate(noise, calls), n)
