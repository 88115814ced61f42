"fastai's loaders, transforms and splitters as the data of a diffusion learner."
import multiprocessing

import numpy as np
import pytest
import torch
from fastai.vision.all import (
    DataBlock,
    Flip,
    FuncSplitter,
    ImageBlock,
    ImageDataLoaders,
    MaskBlock,
    MultiCategoryBlock,
    Normalize,
    RandomCrop,
    RegressionBlock,
    Resize,
    aug_transforms,
    get_image_files,
    imagenet_stats,
)
from helpers import get_max_error, make_images, make_stock_dls

import fastdiffusion.all as fd
from fastdiffusion.data.transforms import get_data_description, get_noising_transform

Loaders = fd.DiffusionDataLoaders


def get_first_batch(dl):
    model, batch = get_data_description(fd.DiffusionDataLoaders(dl)), next(iter(dl))
    return fd.plain(model.space.decode(model.q.split(batch.x, batch.y, batch.t)[0])), batch


def test_image_loaders_keep_split_normalization_augmentation_and_labels(image_directory):
    fastai_dls = ImageDataLoaders.from_folder(image_directory, valid_pct=.25, seed=1, bs=8, num_workers=0,
                                              batch_tfms=[Flip(p=1), Normalize.from_stats(*imagenet_stats)])
    learn = fd.diffusion_learner(fastai_dls)
    (x, y), (images, batch) = fastai_dls.valid.one_batch(), get_first_batch(learn.dls.valid)
    assert get_max_error(learn.sampler.space.encode(images), x) < 1e-4
    assert batch.cond.tolist() == y.tolist()
    assert (learn.dls.train.n, learn.dls.valid.n, learn.dls.bs, learn.sampler.labels) == (120, 40, 8, ['cat', 'dog'])
    training = torch.stack([fd.load_pixels(file) for file in fastai_dls.train.items])
    assert torch.cdist(get_first_batch(learn.dls.train)[0].flip(3).flatten(1).float(),
                       training.flatten(1).float()).min(1).values.max() < 10
    learn.fit(1), learn.show_results(max_n=1)
    assert learn.sample(2, label='dog', guidance=2, steps=2).shape == (2, 3, 16, 16)


@pytest.mark.parametrize('blocks, get_y, names', [
    ((ImageBlock,), None, []), ((ImageBlock, ImageBlock), None, []),
    ((ImageBlock, MultiCategoryBlock), lambda f: [f.parent.name, 'pet'], ['tags']),
    ((ImageBlock, RegressionBlock), lambda f: float(f.stem), ['value']),
    ((ImageBlock, ImageBlock), lambda f: f.parent.parent / 'cat' / '000.png', ['cond'])])
def test_datablock_targets_become_conditions(image_directory, blocks, get_y, names):
    dls = DataBlock(blocks, get_items=get_image_files, get_y=get_y, item_tfms=Resize(14),
                    batch_tfms=aug_transforms(size=8)).dataloaders(image_directory, bs=64, num_workers=0)
    (learn := fd.diffusion_learner(dls)).fit(1)
    assert list(learn.sampler.diffusion.conditions) == names
    assert learn.sampler.shape == (3, 8, 8)
    assert learn.predict(image_directory / 'cat' / '001.png', steps=2).shape == (3, 16, 16)


def test_unsupported_loaders_raise(image_directory):
    block = DataBlock((ImageBlock, MaskBlock), get_items=get_image_files)
    with pytest.raises(ValueError, match='block.dataloaders'): fd.diffusion_learner(block)
    with pytest.raises(ValueError, match='Mask cannot be'): fd.diffusion_learner(block.dataloaders(image_directory))


def test_from_folder_accepts_item_transforms_and_splitter(image_directory):
    dls = Loaders.from_folder(image_directory, labels=True, item_tfms=RandomCrop(8), bs=40,
                              splitter=FuncSplitter(lambda file: file.stem < '005'))
    assert dls.valid_ds.rows.tolist() == [*range(5), *range(80, 85)]
    assert get_max_error(get_first_batch(dls.valid)[0][:5], make_images(160, 3, 16, 16)[:5, :, 4:12, 4:12]) == 0
    x, _, labels, _ = dls.train_ds.take(np.array([149] * 9), torch.device('cpu'))
    assert len(fd.plain(x).unique(dim=0)) > 3
    assert labels.tolist() == [1] * 9


def test_paired_images_get_same_augmentation():
    images = make_images(32, 3, 16, 16)
    dls = fd.DiffusionDataLoaders.from_arrays(images, cond=images, batch_tfms=aug_transforms(mult=2), bs=16)
    batch = dls.one_batch()
    original = get_noising_transform(dls).q.undo(batch.x, batch.y, batch.t)
    assert get_max_error(original, batch.cond) < 1e-4
    assert min(get_max_error(original[0], image / 127.5 - 1) for image in images) > .02


def test_stock_loaders_work_with_spawned_workers(image_directory):
    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method('spawn', force=True)
    try: batches = list(make_stock_dls(image_directory, fd.Unet(8), num_workers=1).valid)
    finally: multiprocessing.set_start_method(method, force=True)
    assert [type(batch.y) for batch in batches] == [fd.TensorNoise]
