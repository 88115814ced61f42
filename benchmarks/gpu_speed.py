"""Training and sampling speed on a GPU, beside plain PyTorch loops. It downloads nothing.

    python benchmarks/gpu_speed.py [--only ROW ...] [--images DIRECTORY --out DIRECTORY]

Each row has its own process. They compile side by side, and are then timed one at a time. With `--images`, the
README's five lines then train on that directory, and the samples are saved in `--out`.
"""
import argparse
import copy
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import DEVICE, quietly, seconds_of
from fastai.vision.all import (
    Adam,
    Callback,
    CancelFitException,
    DataBlock,
    ImageBlock,
    IndexSplitter,
    Learner,
    Normalize,
    Resize,
    Transform,
    TransformBlock,
    cifar_stats,
    get_image_files,
)
from torchvision.transforms.functional import to_pil_image
from training_speed import bare_epoch

import fastdiffusion.all as fd

Measure = Callable[[], str]  # Times one row, and returns its result
synchronize = torch.get_device_module(DEVICE).synchronize


def create_images(count: int) -> torch.Tensor: return torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)


class StepTimer(Callback):
    "Times `step_count` training steps, after the steps that compile and capture, and then stops the fit."
    order, run_valid, capturable, skipped_steps = 90, False, True, 10

    def __init__(self, step_count: int) -> None: self.step_count = step_count

    def after_batch(self) -> None:
        if self.train_iter not in (self.skipped_steps, self.skipped_steps + self.step_count): return
        synchronize()
        if self.train_iter == self.skipped_steps: self.start_time = time.perf_counter()
        else:
            self.step_seconds = (time.perf_counter() - self.start_time) / self.step_count
            raise CancelFitException


def time_step(learn: Learner, step_count: int) -> float:
    "The seconds that one step takes, under a learning-rate schedule."
    timer = StepTimer(step_count)
    assert len(learn.dls.train) >= timer.skipped_steps + step_count
    with quietly(learn): learn.fit_flat_cos(1, cbs=timer)
    return timer.step_seconds


def prepare_training(learn: Learner, step_count: int = 80) -> Measure:
    "`learn` against a plain loop with mixed precision and AdamW, on the same network and batch size."
    batch_size, network = learn.dls.bs, copy.deepcopy(learn.model).to(DEVICE, memory_format=torch.contiguous_format)
    opt = torch.optim.AdamW(network.parameters(), 1e-4)
    loop = bare_epoch(network, opt, create_images(20 * batch_size), batch_size)
    startup_seconds = seconds_of(partial(time_step, learn, 1))
    loop()

    def measure() -> str:
        ours, plain = batch_size / time_step(learn, step_count), 20 * batch_size / seconds_of(loop)
        return (f'{ours:,.0f} images/s, plain loop {plain:,.0f}: {ours / plain:.2f} times; '
                f'start-up {startup_seconds:.0f} s')
    return measure


def prepare_default_network(compile: bool) -> Measure:
    dls = fd.DiffusionDataLoaders.from_arrays(create_images(50_000))
    return prepare_training(fd.diffusion_learner(dls, compile=compile))


def prepare_unet2d(compile: bool) -> Measure:
    "The architecture of `google/ddpm-cifar10-32`."
    from diffusers import UNet2DModel
    network = UNet2DModel(32, block_out_channels=(128, 256, 256, 256), attention_head_dim=None, downsample_padding=0,
                          down_block_types=('DownBlock2D', 'AttnDownBlock2D', 'DownBlock2D', 'DownBlock2D'),
                          up_block_types=('UpBlock2D', 'UpBlock2D', 'AttnUpBlock2D', 'UpBlock2D'))
    dls = fd.DiffusionDataLoaders.from_arrays(create_images(20_000), bs=128)
    return prepare_training(fd.diffusion_learner(dls, network, compile=compile), 50)


def prepare_stock_datablock() -> Measure:
    "The README's `DataBlock` and `Learner`, after `to_fast()`."
    with tempfile.TemporaryDirectory() as directory:
        for index, image in enumerate(create_images(12_000)): to_pil_image(image).save(f'{directory}/{index}.png')
        step_block = TransformBlock(type_tfms=[Transform(enc=lambda o: fd.TensorStep(o))])
        dls = DataBlock(blocks=(ImageBlock(), step_block, ImageBlock()), n_inp=2, get_items=get_image_files,
                        splitter=IndexSplitter(range(128)), get_x=[lambda f: f, lambda f: torch.randint(1, 1000, (1,))],
                        item_tfms=[Resize(32)],
                        batch_tfms=(Normalize.from_stats(*cifar_stats), fd.ToDiffusionTuple, fd.LabelToNoise,
                                    fd.DiffusionSamplingTransform())).dataloaders(directory, bs=128, val_bs=256)
        learn = Learner(dls, fd.Unet(dim=216, channels=3), fd.mse_loss_weighted, opt_func=Adam,
                        cbs=[fd.FlattenCallback, fd.WeightedLinSched])
        return prepare_training(learn.to_fast().to_fp16())


def prepare_table() -> Measure:
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_tensors(torch.randn(200_000, 30)), compile=False)
    time_step(learn, 1)
    return lambda: f'{1000 * time_step(learn, 500):.2f} ms a step'


def prepare_sampling(compile: bool) -> Measure:
    "The default network with autoguidance: 12 stochastic steps, and so 24 network evaluations."
    sampler = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(create_images(2000))).sampler
    with torch.no_grad():
        for p in sampler.model.parameters(): p.add_(torch.randn_like(p), alpha=.01)
    samplers = {count: fd.Diffusion_P_Sampler(sampler.diffusion, compile=compile, guide=copy.deepcopy(sampler.model))
                for count in (1, 512)}
    time_request = lambda count: 1000 * seconds_of(partial(samplers[count].sample, count))
    for count in samplers: time_request(count)

    def measure() -> str:
        results = []
        for count, each in samplers.items():
            repeated = statistics.median([time_request(count) for _ in range(9)][2:])
            each.get_graphs().is_enabled = False
            for predictor in each._predictors[each.diffusion, each.dtype, each.compile].values():
                predictor.graphs.is_enabled = False
            results.append(f'{count}: {repeated:.0f} ms, eager {time_request(count):.0f}')
        return '; '.join(results)
    return measure


ROWS: dict[str, Callable[[], Measure]] = dict(
    default=partial(prepare_default_network, False), default_compiled=partial(prepare_default_network, True),
    unet2d=partial(prepare_unet2d, False), unet2d_compiled=partial(prepare_unet2d, True),
    stock=prepare_stock_datablock, table=prepare_table,
    sampling=partial(prepare_sampling, False), sampling_compiled=partial(prepare_sampling, True))


def run_row(name: str, barrier: Any, lock: Any) -> None:
    empty_cache = torch.get_device_module(DEVICE).empty_cache
    try:
        with nullcontext() if name.endswith('compiled') else lock:  # all at once, they would run out of memory
            measure = ROWS[name]()
            empty_cache()
    finally: barrier.wait()
    with lock:
        print(f'{name}: {measure()}', flush=True)
        empty_cache()


def train_on_images(directory: Path, output_directory: Path) -> None:
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_folder(directory, size=32))
    learn.fit_for(seconds=60)
    learn.save_pretrained(output_directory / 'model', overwrite=True)
    fd.image_grid(learn.sample(64, seed=0), ncols=8).save(output_directory / 'samples.png')
    print(f'{len(learn.recorder.losses) * learn.dls.bs / 60:,.0f} images/s over the whole fit, with '
          f'{learn.fast_path.train_step.graphs.replay_count:,} of {len(learn.recorder.losses):,} steps replayed')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--only', nargs='*', choices=ROWS, default=list(ROWS))
    parser.add_argument('--images', type=Path)
    parser.add_argument('--out', type=Path, default=Path('runs/gpu-check'))
    args, context = parser.parse_args(), multiprocessing.get_context('spawn')
    with context.Manager() as manager, ProcessPoolExecutor(len(args.only) or 1, context) as pool:
        barrier, lock = manager.Barrier(len(args.only) or 1), manager.Lock()
        for row in [pool.submit(run_row, name, barrier, lock) for name in args.only]: row.result()
    if args.images: train_on_images(args.images, args.out)


if __name__ == '__main__': main()
