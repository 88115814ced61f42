"""Data, judges and reporting shared by the benchmarks.

The data comes from Debian: `apt-get install dataset-fashion-mnist oxygen-icon-theme`. The variables FASHION_MNIST and
OXYGEN_ICONS name other places.
"""
import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from fastai.torch_core import default_device
from torch import Tensor, nn

import fastdiffusion.all as fd
from fastdiffusion.data.sources import read_directory, read_idx
from fastdiffusion.evaluation.metrics import compute_frechet_distance, extract_features
from fastdiffusion.utils.precision import autocast, get_fastest_dtype
from fastdiffusion.utils.random import use_seed

FASHION = Path(os.environ.get('FASHION_MNIST', '/usr/share/datasets/fashion-mnist'))
ICONS = Path(os.environ.get('OXYGEN_ICONS', '/usr/share/icons/oxygen/base'))
CACHE = Path(__file__).parent / 'cache'
DEVICE = default_device()
CACHE.mkdir(exist_ok=True)


def mixed_precision() -> torch.autocast: return autocast(DEVICE, get_fastest_dtype(DEVICE))


@cache
def fashion(split: str = 'train') -> tuple[Tensor, Tensor]:
    "The images and labels of `train` or `t10k`."
    images = read_idx(FASHION / f'{split}-images-idx3-ubyte.gz', labels=True)
    return torch.tensor(images.x), torch.tensor(images.labels)


@cache
def icons(size: int = 32) -> Tensor:
    "The distinct icons drawn at `size`, shuffled. Many of the files are links to one picture."
    x = np.unique(read_directory(ICONS / f'{size}x{size}', size=size, channels=3).x, axis=0)
    return torch.tensor(np.random.default_rng(0).permutation(x))


@cache
def classifier() -> nn.Sequential:
    "A small Fashion-MNIST classifier, trained on first use. It never sees a generated image or the test set."
    def layer(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    with use_seed('classifier'):
        net = nn.Sequential(*layer(1, 32, 1), *layer(32, 64, 2), *layer(64, 64, 2), nn.Flatten(),
                            nn.Linear(64 * 49, 128), nn.ReLU(), nn.Linear(128, 10))
        net.to(DEVICE, memory_format=torch.channels_last)
        if not (file := CACHE / 'classifier.pt').exists():
            (x, y), opt = fashion(), torch.optim.AdamW(net.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 3e-3, total_steps=1000)
            for rows in torch.randint(len(x), (1000, 128)):
                with mixed_precision(): loss = F.cross_entropy(net(x[rows].to(DEVICE) / 255), y[rows].to(DEVICE))
                loss.backward(), opt.step(), schedule.step(), opt.zero_grad()
            torch.save(net.state_dict(), file)
    net.load_state_dict(torch.load(file, DEVICE))
    return net.eval()


@cache
def _test_features() -> Tensor: return extract_features(fashion('t10k')[0], classifier()[:-1])


def distance_from_real(images: Tensor) -> float:
    "The Fréchet distance from Fashion-MNIST's test set, in the classifier's features."
    return compute_frechet_distance(_test_features(), extract_features(images, classifier()[:-1]))


def seconds_of(work: Callable[[], Any]) -> float:
    "The wall-clock time of `work`."
    wait = torch.get_device_module(DEVICE).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def peak_mib() -> float:
    "This process's peak resident memory, on Linux. `getrusage` would include its parent's."
    return int(Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0]) / 1024


def in_new_process(code: str) -> None:
    "Run `code` beside the benchmarks, with a memory record of its own."
    subprocess.run([sys.executable, '-W', 'ignore', '-c', code], cwd=CACHE.parent, check=True)


def recorded(name: str, measure: Callable[[], Any]) -> Any:
    "The result of `measure`, kept in the cache so that an interrupted benchmark continues. Delete it to measure again."
    if not (file := CACHE / f'{name} {DEVICE.type}.json').exists(): file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


@contextmanager
def quietly(learn: Any) -> Iterator[Any]:
    with learn.no_bar(), learn.no_logging(): yield learn


def trained(name: str, seconds: float, *data: Tensor, **options: object) -> fd.Diffusion_P_Sampler:
    if not (CACHE / name).exists():
        dls = fd.DiffusionDataLoaders.from_arrays(*data, **options)
        with quietly(fd.diffusion_learner(dls, seconds=seconds)) as learn: learn.fit_for(seconds)
        learn.save_pretrained(CACHE / name)
    return fd.load_sampler(CACHE / name)


def run_parts(description: str, *parts: Callable[[], None]) -> None:
    "A benchmark's command line: all its parts, or those named after `--only`."
    named, parser = {part.__name__: part for part in parts}, argparse.ArgumentParser(description=description)
    parser.add_argument('--only', nargs='+', choices=named, default=list(named))
    for name in parser.parse_args().only: named[name]()
