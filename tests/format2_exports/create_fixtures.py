"""Wrote the files of this directory with the release b5df478. Never regenerate them.

It ran from standard input in an empty directory, with `tests/helpers.py` importable and copies of `bert` and `vae` from
`tests/format3/captions`, so that no file holds a local path. In `stock.pkl`, the source path of one of fastai's lambdas
was then shortened with `remove_path_strings`.
"""
from pathlib import Path
from unittest import mock

import torch
from fastai.vision.all import (
    Adam,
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
from helpers import blobs, lively, save_images, tiny_unet2d
from safetensors.torch import save_file

import fastdiffusion.all as fd
import fastdiffusion.space
import fastdiffusion.training.callbacks

torch.manual_seed(0)
fastdiffusion.training.callbacks.FEWEST_EARLY_STEPS = 2
fastdiffusion.space.fastest_dtype = lambda device: torch.float32
samples = {}


def train(network, x, y=None, **options):
    dls = fd.DiffusionDataLoaders.from_arrays(x, y, bs=8, **options)
    learn = fd.diffusion_learner(dls, lively(network), dtype=torch.float32)
    learn.fit_for(epochs=5)
    return learn


def export(learn, name, **options):
    learn.export(f'{name}.pkl')
    samples[name] = fd.plain(learn.sample(4, seed=0, **options))


learn = train(fd.Unet(4, 1, (1,), clusters=2), blobs(16, 1, 16, 16))
assert learn.sampler.guide is not None
learn.sampler.calibrate(steps=2)
export(learn, 'unet')
samples['unet calibrated'] = fd.plain(learn.sample(4, seed=0, steps=2))

conds = dict(age=fd.VectorCond(range(16)), tags=fd.TagsCond(['x', 'x,y'] * 8), sketch=fd.ImageCond(blobs(16, 1, 4, 4)))
learn = train(fd.DiT(16, 1, 1, n_classes=2, cond_channels=1, features=5), blobs(16), ['a', 'b'] * 8, conds=conds)
learn.sampler.clip, learn.sampler.sampling_function = fd.Threshold(.9, 2.), fd.DDIM_P_Sampling(n_steps=3, eta=.5)
export(learn, 'dit', label='b', age=3, tags=['y'], sketch=blobs(4, 1, 4, 4), guidance=2)

network = tiny_unet2d(block_out_channels=(8,), down_block_types=['DownBlock2D'], up_block_types=['UpBlock2D'])
export(train(network, blobs(16)), 'unet2d')

with mock.patch.object(Path, 'resolve', lambda path, strict=False: path):
    conds = dict(text=fd.TextCond(['a cat', 'a dog'] * 8, encoder='bert'))
    learn = train(fd.Unet(4, 2, (1,), features=9), blobs(16, 3, 16, 16), conds=conds, autoencoder='vae')
export(learn, 'captions', text='a cat', steps=3)

net = lively(fd.Unet(4, 3, (1,)))
noiser = fd.DiffusionSamplingTransform(fd.DDPM_Q_Sampling(),
                                       fd.Diffusion_P_Sampler(net, fd.DDIM_P_Sampling(n_steps=4), dtype=torch.float32))
step_block = TransformBlock(type_tfms=[Transform(enc=lambda o: fd.TensorStep(o))])
dls = DataBlock(blocks=(ImageBlock(), step_block, ImageBlock()), n_inp=2, get_items=get_image_files,
                splitter=IndexSplitter(range(8)), get_x=[lambda f: f, lambda f: torch.randint(1, 1000, (1,))],
                item_tfms=[Resize(8)],
                batch_tfms=(Normalize.from_stats(*cifar_stats), fd.ToDiffusionTuple, fd.LabelToNoise, noiser),
                ).dataloaders(save_images(blobs(24, 3), Path('data')), bs=8, num_workers=0)
learn = Learner(dls, net, fd.mse_loss_weighted, opt_func=Adam, cbs=[fd.FlattenCallback, fd.WeightedLinSched]).to_fp16()
learn.fit_flat_cos(1, lr=2e-4, wd=1e-4)
export(learn, 'stock')


class ExportedNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 3, padding=1), torch.nn.BatchNorm2d(1))
        self.register_buffer('gain', torch.tensor(.5), persistent=False)

    def forward(self, x, t, cond): return self.gain * self.layers(x) + cond['level'][:, :, None, None]


class ExportedCondition(fd.Condition):
    def __init__(self, values=None, dropout=.1, scale=1.):
        super().__init__(values, dropout)
        self.scale = scale

    def encode(self, values): return self.scale * torch.tensor(values).float().view(-1, 1)
    def not_given(self): return torch.zeros(1)


conds = dict(level=ExportedCondition([0, 1] * 8, scale=.25))
export(train(ExportedNetwork(), blobs(16), conds=conds), 'custom', level=1)
save_file({name: tensor.contiguous() for name, tensor in samples.items()}, 'samples.safetensors')
