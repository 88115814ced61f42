"""Tables, signals and volumes, beside denoising-diffusion-pytorch's 1-D model and MONAI's 3-D one.

AEON names the folder `aeon/datasets/data` of the PyPI package `aeon==1.1.0`. The brain scan is in Debian's
`mricron-data`. Each model trains on one part of the data, and is compared with another.
"""
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import CACHE, quietly, recorded, run_parts
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from torch import Tensor, nn
from training_race import tuned_loop

import fastdiffusion.all as fd
from fastdiffusion.data.tensors import fit_tensor_space
from fastdiffusion.evaluation.metrics import compute_frechet_distance, standardize
from fastdiffusion.utils.random import use_seed

SCAN = os.environ.get('SCAN', '/usr/share/mricron/templates/ch2bet.nii.gz')


def ours(x: object, seconds: float, **options: object) -> fd.Diffusion_P_Sampler:
    with quietly(fd.diffusion_learner(fd.DiffusionDataLoaders.from_tensors(x), seconds=seconds, **options)) as learn:
        learn.fit_for(seconds)
    return learn.sampler


def nearness(rows: Tensor, train: Tensor, held: Tensor) -> float:
    "The median distance from `rows` to the nearest training row, over that from rows that were held out."
    train, rows, held = (o.flatten(1) for o in standardize(train, rows, held))
    return float(torch.cdist(rows, train).min(1).values.median() / torch.cdist(held, train).min(1).values.median())


def tables() -> None:
    for load in load_wine, partial(load_diabetes, scaled=False), load_breast_cancer:
        df = load(as_frame=True).frame.sample(frac=1, random_state=0)
        train, held = df[30:], df[:30]
        rows = ours(train, 20).sample(2000, seed=0)
        fd.image_grid(rows).save(CACHE / f'table {df.shape}.png')
        print(df.shape, fd.compare_tensors(train, rows), f'nearness {nearness(rows, train, held):.2f}', flush=True)


@cache
def series(name: str) -> Tensor:
    "A shuffled data set (N, C, L), cut to a multiple of 8 steps for the peer."
    stem = Path(os.environ['AEON'], name, name + '_eq' * (name == 'JapaneseVowels'))
    lines = [line for split in ('TRAIN', 'TEST')
             for line in Path(f'{stem}_{split}.ts').read_text().partition('@data')[2].split()]
    x = np.array([[channel.split(',') for channel in line.split(':')[:-1]] for line in lines], np.float32)
    return torch.tensor(np.random.default_rng(0).permutation(x)[..., :x.shape[2] // 8 * 8])


@cache
def crops(n: int = 2256, side: int = 24) -> Tensor:
    "Cubes around random points in a brain, at half resolution."
    import nibabel
    scan = F.avg_pool3d(torch.tensor(nibabel.load(SCAN).get_fdata()).float()[None], 2)
    inside = (scan[0] > 0).nonzero()
    corners = inside[torch.randperm(len(inside), generator=torch.Generator().manual_seed(0))[:n]]
    padded = F.pad(scan, (side // 2,) * 6)
    return torch.stack([padded[:, i:i + side, j:j + side, k:k + side] for i, j, k in corners.tolist()])


def random_features(x: Tensor) -> Tensor:
    "The mean responses of three layers of an untrained convolutional network."
    sides, pooled = x.ndim - 2, []
    with use_seed('features'), torch.no_grad():
        for _ in range(3):
            kernel = 9 if sides == 1 else 3
            x = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[sides - 1](x.shape[1], 16, kernel, 2, kernel // 2)(x).relu()
            pooled.append(x.flatten(2).mean(2))
    return torch.cat(pooled, 1)


def spectrum_features(x: Tensor, bands: int = 16) -> Tensor:
    "The log power in bands of frequency."
    power = torch.fft.fftn(x, dim=tuple(range(2, x.ndim))).abs().square().mean(1).flatten(1)
    axes = torch.meshgrid(*[torch.fft.fftfreq(side, 1 / side) for side in x.shape[2:]], indexing='ij')
    radius = torch.stack(axes).norm(dim=0).flatten().log1p()
    band = (radius / radius.max() * (bands - 1)).round()
    return torch.stack([power[:, band == each].mean(1) for each in band.unique()], 1).add(1e-6).log()


def distances(fake: Tensor, train: Tensor, held: Tensor) -> dict[str, float]:
    "The Fréchet distance from `held`, for each feature, in two spaces whose features are standardized."
    scores = dict(nearness=nearness(fake, train, held))
    _, fake, held = standardize(train, fake, held)
    for name, features in dict(network=random_features, spectrum=spectrum_features).items():
        a, b = standardize(features(held), features(fake))
        scores[name] = compute_frechet_distance(a.double(), b.double()) / a.shape[1]
    return {name: round(score, 3) for name, score in scores.items()}


def peer(make_net: Callable, train: Tensor, seconds: float, **recipe: float) -> Callable[[int], Tensor]:
    "A network trained on the v target with an average of its weights, and sampled by our solver."
    q = fd.DDPM_Q_Sampling(noise_schedule='cosine', target='v')
    net, space = make_net(), fit_tensor_space(train.numpy())

    def loss_of(x: Tensor) -> Tensor:
        noise, t = torch.randn_like(x), torch.randint(1000, (len(x),))
        return F.mse_loss(net(fd.plain(q(x, noise, t)), t).float(), q.training_target(x, noise, t))
    average = tuned_loop(net, loss_of, space.encode(train), seconds, **recipe)
    return partial(fd.Diffusion_P_Sampler(average, q=q, space=space, shape=train.shape[1:]).sample, seed=0)


def race(name: str, x: Tensor, n_held: int, n: int, rivals: dict[str, Callable]) -> None:
    train, held = x[n_held:], x[:n_held]
    print(name, tuple(x.shape), 'training data:', distances(train[:n], train[n:], held), flush=True)
    for rival, make in rivals.items():
        def measure(rival: str = rival, make: Callable = make) -> dict:
            torch.manual_seed(0)
            samples = make(train)(n)
            fd.image_grid(samples[:16]).save(CACHE / f'{name} {rival}.png')
            return distances(samples, train, held)
        print(name, rival, recorded(f'shapes {name} {rival}', measure), flush=True)


def our_rival(seconds: float) -> Callable: return lambda train: partial(ours(train, seconds).sample, seed=0)


def signals() -> None:
    "For each set, the peer has the best of the widths, depths, batches and rates that were tried."
    from denoising_diffusion_pytorch import Unet1D
    settings = dict(OSULeaf=(16, (1, 1, 2, 2), 8, 5e-3), ACSF1=(16, (1, 1, 2, 2), 4, 3e-3),
                    JapaneseVowels=(32, (1, 2), 64, 3e-3))
    for name, (dim, mults, bs, lr) in settings.items():
        x = series(name)
        net = partial(Unet1D, dim, dim_mults=mults, channels=x.shape[1], attn_heads=2, attn_dim_head=16)
        theirs = partial(peer, net, seconds=100, bs=bs, lr=lr)
        race(name, x, len(x) // 4, 128, {'ours 10 s': our_rival(10), 'Unet1D 100 s': theirs})


def volumes() -> None:
    from monai.networks.nets import DiffusionModelUNet
    net = partial(DiffusionModelUNet, 3, 1, 1, num_res_blocks=1, channels=(16, 32, 32), attention_levels=[False] * 3,
                  norm_num_groups=1)
    race('brain', crops(), 256, 48, {'ours 30 s': our_rival(30), 'MONAI 150 s': partial(peer, net, seconds=150, bs=2)})


if __name__ == '__main__': run_parts(__doc__, tables, signals, volumes)
