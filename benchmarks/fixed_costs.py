"""Reading, training, sampling and storing with one and the same network, against an earlier checkout.

    python benchmarks/fixed_costs.py PATH

Each checkout runs in a process of its own. They alternate on each job, so that a change in the machine's speed affects
both. The table has each one's minimum time in milliseconds, and the median ratio of the earlier time to ours.
"""
import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from diffusers import UNet2DModel
from torchvision.transforms.functional import to_pil_image

import fastdiffusion.all as fd

SIZE = 48, 80
ROUND_COUNT = 15
# glibc returns freed memory to the system in some processes and not in others, which changes a time by up to 30%.
ALLOCATOR_SETTINGS = dict(MALLOC_TRIM_THRESHOLD_=str(2**32), MALLOC_MMAP_THRESHOLD_=str(2**25))


def smooth(n: int, size: tuple[int, int] = SIZE) -> torch.Tensor:
    return (torch.nn.functional.interpolate(torch.rand(n, 3, 6, 6), size, mode='bilinear') * 255).byte()


def build_jobs(root: Path) -> dict[str, Callable]:
    jobs, loaders = {}, fd.DiffusionDataLoaders
    cases = (8, SIZE, 'png', SIZE), (1000, SIZE, 'png', SIZE), (20, (1200, 1600), 'jpg', 128)
    for n, size, suffix, output_size in cases:
        if not (directory := root / str(n)).exists():
            directory.mkdir()
            for i in range(n): to_pil_image(smooth(1, size)[0]).save(directory / f'{i}.{suffix}')
        name = f'Reading {n:,} {suffix} files of {size[0]}×{size[1]}'
        jobs[name] = partial(loaders.from_folder, directory, output_size)
    for bs, steps in (1, 20), (32, 3):
        dls = loaders.from_arrays(smooth(bs * steps), bs=bs, valid_pct=0)
        dls.valid = dls.valid.new(dls.valid_ds.new_empty())
        learn = fd.diffusion_learner(dls, fd.Unet(32, 3, (1, 2, 2), norm=False))
        learn.logger = lambda _: None
        jobs[f'{steps} training steps at batch {bs}'] = partial(learn.fit, 1)
    table = loaders.from_tensors(torch.randn(2560, 30), valid_pct=0)
    table.valid = table.valid.new(table.valid_ds.new_empty())
    table_learner = fd.diffusion_learner(table)
    table_learner.logger = lambda _: None
    jobs['10 training steps on a table'] = partial(table_learner.fit, 1)
    unet = UNet2DModel(SIZE, block_out_channels=(16, 32, 64), layers_per_block=1, norm_num_groups=8,
                       down_block_types=['DownBlock2D'] * 3, up_block_types=['UpBlock2D'] * 3)
    sampler, model = fd.Diffusion_P_Sampler(unet, space=fd.Space(), shape=(3, *SIZE)), tempfile.mkdtemp(dir=root)
    jobs |= {**{f'Sampling {n}, 5 NFE': partial(sampler.sample, n, steps=5) for n in (1, 16)},
             'Saving': partial(sampler.save_pretrained, model, True), 'Loading': partial(fd.load_sampler, model)}
    return jobs


def serve_jobs(root: Path) -> None:
    "Print the names of the jobs, then the milliseconds of each job that is named on standard input."
    jobs = build_jobs(root)
    print(json.dumps(list(jobs)), flush=True)
    for line in sys.stdin: print(1e3 * timeit.timeit(jobs[json.loads(line)], number=1), flush=True)


def time_job(worker: subprocess.Popen, name: str) -> float:
    print(json.dumps(name), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare_checkouts(earlier: Path, root: str) -> None:
    workers = []
    for checkout in earlier, Path(__file__).parent.parent:
        workers.append(subprocess.Popen([sys.executable, '-W', 'ignore', __file__, '--serve', root], text=True,
                                        stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                                        env=os.environ | ALLOCATOR_SETTINGS | {'PYTHONPATH': str(checkout)}))
        names = json.loads(workers[-1].stdout.readline())
    for name in names:
        rounds = [[time_job(worker, name) for worker in workers] for _ in range(ROUND_COUNT)]
        earlier_time, our_time = map(min, zip(*rounds, strict=True))
        speedup = statistics.median(theirs / ours for theirs, ours in rounds)
        print(f'| {name} | {earlier_time:.3g} | {our_time:.3g} | {speedup:.2f} |', flush=True)
    for worker in workers: worker.communicate()


if __name__ == '__main__' and sys.argv[1] == '--serve': serve_jobs(Path(sys.argv[2]))
elif __name__ == '__main__':
    with tempfile.TemporaryDirectory() as scratch: compare_checkouts(Path(sys.argv[1]), scratch)
