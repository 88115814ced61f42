"Converting fastai loaders preserves their behavior, or raises an error."
import numpy as np
import pytest
import torch
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    ImageBlock,
    IndexSplitter,
    Learner,
    PartialDL,
    Transform,
    WeightedDL,
    get_image_files,
    parent_label,
)
from helpers import make_stock_dls

import fastdiffusion.all as fd


def build_block(*blocks, **options):
    return DataBlock((ImageBlock, *blocks), get_items=get_image_files, splitter=IndexSplitter(range(16)), **options)


def get_dog_fraction(dl): return np.mean([label == 1 for _ in range(4) for batch in dl for label in batch.cond.numpy()])
def get_weights(files): return np.array([19. if file.parent.name == 'dog' else 1. for file in files])


def test_classifier_loaders_keep_sample_weights(image_directory):
    weights = get_weights(get_image_files(image_directory))
    dls = build_block(CategoryBlock, get_y=parent_label).weighted_dataloaders(image_directory, weights, bs=16,
                                                                              num_workers=0)
    expected = dls.train.wgts[dls.train.wgts == dls.train.wgts.max()].sum() * .9  # a tenth of the labels are dropped
    assert get_dog_fraction(fd.diffusion_learner(dls).dls.train) == pytest.approx(expected, abs=.05)


@pytest.mark.parametrize('convert', [
    lambda dls, network: fd.diffusion_learner(dls, network),
    lambda dls, network: Learner(dls, network, fd.mse_loss_weighted).to_fast()], ids=['diffusion_learner', 'to_fast'])
def test_diffusion_loaders_keep_sample_weights(image_directory, convert):
    network = fd.Unet(8, n_classes=2)
    dls = make_stock_dls(image_directory, network, cond='label')
    dls.train = dls.train.new(cls=WeightedDL, wgts=get_weights(dls.train.items))
    assert get_dog_fraction(convert(dls, network).dls.train) > .9


def test_cluster_frequencies_follow_sample_weights():
    black_then_white = torch.tensor([0, 255]).byte().repeat_interleave(32 * 256).view(64, 1, 16, 16)
    dls = fd.DiffusionDataLoaders.from_arrays(black_then_white, valid_pct=0)
    dls.train_ds.weights = np.repeat([1, 7], 32) / 256
    assert fd.diffusion_learner(dls, fd.Unet(8, 1, clusters=2)).model.clusters.shares.max() == 7 / 8


@pytest.mark.parametrize('options, message', [
    (dict(dl_type=PartialDL, partial_n=32), 'PartialDL'), (dict(get_idxs=lambda: [0] * 144), 'get_idxs'),
    (dict(before_batch=Transform(enc=lambda x: x)), 'before_batch'), (dict(n=32), 'n=32')])
def test_unsupported_loader_behavior_raises(image_directory, options, message):
    dls = build_block().datasets(image_directory).dataloaders(bs=16, after_item=build_block().item_tfms, **options)
    with pytest.raises(ValueError, match=message): fd.diffusion_learner(dls)
