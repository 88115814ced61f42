"""Fine-tuning, ordinary fastai loaders, and tiles.

`fine_tuning` starts from the model that `colour.py --data emoji --seconds 600` leaves in the cache.
"""
import time

import torch
from colour import report, score
from common import CACHE, fashion, icons, in_new_process, peak_mib, quietly, run_parts
from fastai.vision.all import ImageDataLoaders
from torchvision.transforms.functional import to_pil_image
from training_speed import best_times, epoch_of

import fastdiffusion.all as fd


def fit_icons(name: str, base: object, seconds: float, n: int = 384, lr: float | None = None,
              **options: object) -> None:
    x = icons()[:300]
    dls = fd.DiffusionDataLoaders.from_arrays(x, **options)
    with quietly(fd.diffusion_learner(dls, base, seconds=seconds)) as learn: learn.fit_for(seconds, lr=lr)
    samples = fd.plain(learn.sample(n, seed=0))
    fd.image_grid(samples[:48], ncols=12).save(CACHE / f'transfer {name}.png')
    report(f'{name}, {seconds:g} s', score('icons', x, samples))


def fine_tuning() -> None:
    fit_icons('from scratch', None, 120)
    fit_icons('from emoji', CACHE / 'colour emoji ours 600', 30)


def from_diffusers() -> None:
    before = fd.plain(fd.load_sampler('google/ddpm-cifar10-32').sample(24, steps=10, seed=0))
    report('before', score('icons', icons()[:300], before))
    fit_icons('from CIFAR-10', 'google/ddpm-cifar10-32', 400, n=24, lr=3e-4, bs=4)


def their_loaders() -> None:
    for i, (image, label) in enumerate(zip(fashion()[0][:1280], fashion()[1].tolist(), strict=False)):
        (folder := CACHE / 'labelled' / str(label)).mkdir(parents=True, exist_ok=True)
        to_pil_image(image.expand(3, -1, -1)).save(folder / f'{i}.png')
    loaders = dict(theirs=ImageDataLoaders.from_folder(CACHE / 'labelled', valid_pct=.05),
                   short=fd.DiffusionDataLoaders.from_folder(CACHE / 'labelled', labels=True, channels=3))
    times = best_times({name: epoch_of(fd.diffusion_learner(dls)) for name, dls in loaders.items()}, rounds=2)
    print(f'ImageDataLoaders: {times["theirs"] / times["short"]:.2f} times the short way')


def one_photo(height: int, width: int) -> None:
    dls = fd.DiffusionDataLoaders.from_arrays(icons()[:64], cond='lowres')
    sampler, small = fd.diffusion_learner(dls).sampler, torch.zeros(3, height // 2, width // 2, dtype=torch.uint8)
    sampler.predict(small[:, :64, :64], steps=1)
    before, start = peak_mib(), time.perf_counter()
    sampler.predict(small, steps=1)
    print(f'{height * width / 1e6:g} megapixels: {time.perf_counter() - start:.1f} s a step, '
          f'peak memory +{peak_mib() - before:.0f} MiB')


def tiles() -> None:
    for size in (750, 1000), (3000, 4000): in_new_process(f'from transfer import one_photo; one_photo{size}')


if __name__ == '__main__': run_parts(__doc__, fine_tuning, from_diffusers, their_loaders, tiles)
