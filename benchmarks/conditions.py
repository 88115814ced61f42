"Captions, numbers and the transformer: whether samples follow them, and what they cost. EMOJI is as in `colour.py`."
import json
import os
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from colour import report, score
from common import CACHE, classifier, fashion, quietly, run_parts
from torch import Tensor
from training_speed import best_times, epoch_of

import fastdiffusion.all as fd
from fastdiffusion.data.images import read_images

COLOURS = dict(red=(1, 0, 0), green=(0, 1, 0), blue=(0, 0, 1), yellow=(1, 1, 0), purple=(.7, 0, 1), white=(1, 1, 1))
ITEMS = ['t-shirt', 'pair of trousers', 'pullover', 'dress', 'coat', 'sandal', 'shirt', 'sneaker', 'bag', 'ankle boot']
OTHER_COLOURS = ['crimson', 'emerald', 'navy', 'lemon', 'violet', 'snowy']
OTHER_ITEMS = ['tee', 'pants', 'sweater', 'gown', 'jacket', 'flip-flop', 'blouse', 'trainer shoe', 'handbag', 'boot']
UNSEEN = [(item % len(COLOURS), item) for item in range(len(ITEMS))]
WORDINGS = {'as in training': lambda colour, item: f'a {list(COLOURS)[colour]} {ITEMS[item]}',
            'reworded': lambda colour, item: f'photo of one {ITEMS[item]} that is {list(COLOURS)[colour]} in colour',
            'in synonyms': lambda colour, item: f'a {OTHER_COLOURS[colour]} {OTHER_ITEMS[item]}'}
TINTS = torch.tensor(list(COLOURS.values()))


def tinted(n: int = 30_000) -> tuple[Tensor, list[str]]:
    "Fashion-MNIST in colours, with captions. One colour is never seen with each kind of item."
    (x, items), colours = fashion(), torch.randint(len(COLOURS), (n,), generator=torch.Generator().manual_seed(0))
    pairs = list(zip(colours.tolist(), items.tolist(), strict=False))
    rows = [row for row, pair in enumerate(pairs) if pair not in UNSEEN]
    images = (x[rows] * TINTS[colours[rows]][..., None, None]).byte()
    return images, [WORDINGS['as in training'](*pairs[row]) for row in rows]


def fitted(x: Tensor, seconds: float, arch: str | None = None, **conds: fd.Condition) -> fd.Diffusion_P_Sampler:
    dls = fd.DiffusionDataLoaders.from_arrays(x, conds=conds)
    with quietly(fd.diffusion_learner(dls, seconds=seconds, arch=arch)) as learn: learn.fit_for(seconds)
    return learn.sampler


def matches(sampler: fd.Diffusion_P_Sampler, name: str, guidance: float = 3.) -> None:
    wanted = torch.tensor(UNSEEN * 12)
    for wording, caption in WORDINGS.items():
        x = fd.plain(sampler.sample(text=[caption(*pair) for pair in wanted.tolist()], guidance=guidance, seed=0))
        fd.image_grid(x[:30], ncols=10).save(CACHE / f'{name} {wording}.png')
        colour = torch.cosine_similarity(x.float().mean((2, 3))[:, None], TINTS, 2).argmax(1) == wanted[:, 0]
        item = classifier()(x.amax(1, keepdim=True) / 255).argmax(1) == wanted[:, 1]
        report(f'{name}, {wording}', {key: hits.float().mean().item()
                                      for key, hits in dict(both=colour & item, colour=colour, item=item).items()})


def captions() -> None:
    x, texts = tinted()
    matches(fitted(x, 120, text=fd.TextCond(texts)), 'captions')


def emoji() -> None:
    root = Path(os.environ['EMOJI'])
    entries = [entry for entry in json.loads((root / 'emoji.json').read_bytes()) if entry['has_img_google']]
    x = read_images([root / 'img/google/64' / entry['image'] for entry in entries], size=32, channels=3).x
    sampler = fitted(x, 120, text=fd.TextCond([entry['name'].lower() for entry in entries]))
    prompts = ['grinning face', 'red heart', 'woman cook', 'clock face', 'flag of an island', 'a sad yellow cat',
               'green circle', 'a hand']
    rows = [sampler.sample(text=prompts, guidance=3, seed=seed) for seed in range(3)]
    fd.show_panels({'': torch.cat(rows, 2)}, prompts, ncols=8, figsize=(8, 3.4))
    plt.savefig(CACHE / 'emoji from names.png', dpi=80)


def numbers() -> None:
    "The share of a picture that its item covers."
    area = lambda x: (fd.plain(x) > 32).float().mean((1, 2, 3))
    x, wanted = fashion()[0], area(fashion('t10k')[0][:256])
    found = area(fitted(x, 30, area=fd.VectorCond(area(x))).sample(area=wanted, seed=0))
    print(f'area: correlation {torch.stack([wanted, found]).corrcoef()[0, 1]:.3f}, '
          f'mean error {(wanted - found).abs().mean():.3f}')


def transformer() -> None:
    x = fashion()[0]
    for arch in 'unet', 'dit':
        samples = fd.plain(fitted(x, 60, arch).sample(384, seed=0))
        fd.image_grid(samples[:48], ncols=12).save(CACHE / f'fashion {arch}.png')
        report(arch, score('fashion', x, samples))


def cost() -> None:
    "An epoch with captions that fill all 32 words, over one with none."
    x = tinted(800)[0][:512]
    texts, rivals = [f'{i} ' + 'and so on ' * 12 for i in range(len(x))], {}
    for arch, conds in product(('unet', 'dit'), ({}, dict(text=fd.TextCond(texts)))):
        dls = fd.DiffusionDataLoaders.from_arrays(x, conds=conds, valid_pct=0)
        rivals[arch, bool(conds)] = epoch_of(fd.diffusion_learner(dls, arch=arch, seconds=1))
    times = best_times(rivals)
    for arch in 'unet', 'dit':
        print(f'{arch}: {times[arch, True] / times[arch, False]:.2f} times as long with captions')


if __name__ == '__main__': run_parts(__doc__, captions, emoji, numbers, transformer, cost)
