"Small data, networks and learners shared by the tests."
import io
import os
import subprocess
import sys
from contextlib import redirect_stderr

import torch
from fastai.vision.all import (
    Adam,
    Callback,
    CategoryBlock,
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
    parent_label,
)
from PIL import Image
from torchvision.transforms.functional import to_pil_image

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.models.adapters import compute_fingerprint

COMMAND = [sys.executable, '-m', 'fastdiffusion']
TORCHRUN = [sys.executable, '-m', 'torch.distributed.run', '--nproc-per-node=2', '--rdzv-backend=c10d',
            '--rdzv-endpoint=127.0.0.1:0', '--local-addr=127.0.0.1']
ON_CPU = os.environ | {'CUDA_VISIBLE_DEVICES': '', 'OMP_NUM_THREADS': '1', 'GLOO_SOCKET_IFNAME': 'lo'}


def make_images(n, channels=1, height=8, width=8, seed=0):
    "Smooth random uint8 images."
    coarse = torch.rand(n, channels, 2, 2, generator=torch.Generator().manual_seed(seed))
    return (torch.nn.functional.interpolate(coarse, (height, width), mode='bilinear') * 255).byte()


def save_images(images, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for i, image in enumerate(images): to_pil_image(image).save(directory / f'{i:03d}.png')
    return directory


def read_image(file):
    with Image.open(file) as image: return image.copy()


def get_max_error(a, b):
    "The largest difference between two tensors of any type."
    return (fd.plain(a).cpu().double() - fd.plain(b).cpu().double()).abs().max().item()


def randomize_zeros(net):
    "`net` with no layer left at zero, so that its output depends on all its inputs."
    with torch.no_grad():
        for p in net.parameters():
            if not p.any(): p.normal_(std=.05)
    return net


def make_oracle_sampler(mean=0., std=.5, schedule='cosine', target='v', shape=(1, 8, 8), **kwargs):
    q = fd.DDPM_Q_Sampling(noise_schedule=schedule, target=target)
    return fd.Diffusion_P_Sampler(fd.GaussianOracle(q, mean, std), q=q, shape=shape, **kwargs)


def make_unet_sampler(channels=1, labels=None, **kwargs):
    net = randomize_zeros(fd.Unet(8, channels, mults=(1, 2), n_classes=len(labels or ())))
    return fd.Diffusion_P_Sampler(net, q=fd.DDPM_Q_Sampling(noise_schedule='cosine', target='v'), space=fd.Space(),
                                  shape=(channels, 8, 8), labels=labels, dtype=torch.float32, **kwargs)


def make_unet2d(channels=1, **kwargs):
    from diffusers import UNet2DModel
    return UNet2DModel(**dict(
        sample_size=8, in_channels=channels, out_channels=channels, block_out_channels=(8, 16), layers_per_block=1,
        norm_num_groups=4, down_block_types=['DownBlock2D'] * 2, up_block_types=['UpBlock2D'] * 2) | kwargs)


def make_small_learner(n=64, bs=16, labels=None, **kwargs):
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(n), labels, bs=bs)
    net = fd.Unet(16, 1, mults=(1, 2), n_classes=len(set(labels or ())), dropout=kwargs.pop('dropout', 0.))
    return fd.diffusion_learner(dls, net, **kwargs)


def draw_timestep(_): return torch.randint(1, 1000, (1,))
def to_step(o): return fd.TensorStep(o)
def identity(o): return o


def make_stock_dls(path, net, q=None, cond=None, sampler=None, tfms=(), image=ImageBlock, normalize=True,
                   item_tfms=None, **kwargs):
    "The README's `DataBlock`; `cond` is None, 'label' or 'image'."
    sampler = sampler or fd.Diffusion_P_Sampler(net, fd.DDIM_P_Sampling(n_steps=4))
    noiser = fd.DiffusionSamplingTransform(q or fd.DDPM_Q_Sampling(), sampler)
    blocks, getters = [image(), TransformBlock(type_tfms=[Transform(enc=to_step)])], [identity, draw_timestep]
    if cond:
        blocks.append(CategoryBlock if cond == 'label' else image())
        getters.append(parent_label if cond == 'label' else identity)
    return DataBlock(blocks=(*blocks, image()), n_inp=len(blocks), get_items=get_image_files, get_x=getters,
                     splitter=IndexSplitter(range(16)), item_tfms=item_tfms or [Resize(16)],
                     batch_tfms=(*tfms, *[Normalize.from_stats(*cifar_stats)] * normalize, fd.ToDiffusionTuple,
                                 fd.LabelToNoise, noiser),
                     ).dataloaders(path, **dict(bs=16, num_workers=0) | kwargs)


def make_stock_learner(path, net=None, cbs=(), **kwargs):
    net = net or fd.Unet(8, 3, mults=(1, 2))
    return Learner(make_stock_dls(path, net, **kwargs), net, fd.mse_loss_weighted, opt_func=Adam,
                   cbs=[fd.FlattenCallback, fd.WeightedLinSched, *cbs])


def get_fingerprints(learn): return compute_fingerprint(learn.model), compute_fingerprint(learn.ema.average)


def run_failing(command_line):
    "The error message of a `fastdiffusion` command that must exit with status 1."
    with redirect_stderr(io.StringIO()) as stderr: status = main(command_line.split())
    assert status == 1, f'exit status {status}'
    return stderr.getvalue().partition('fastdiffusion: error: ')[2]


def run_python(code):
    "The output of `code` in a new process."
    process = subprocess.run([sys.executable, '-c', code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


class InjectedError(Exception): pass


class AtStep(Callback):
    "Calls `action` after training step `step`, or else raises `InjectedError`."
    order, run_valid = 99, False
    def __init__(self, step, action=None): self.at, self.action = step, action

    def after_batch(self):
        if self.train_iter != self.at: return
        if not self.action: raise InjectedError('crash')
        self.action()


def make_checkpoint(**kwargs): return fd.Checkpoint('saves', every=1e-9, **kwargs)
