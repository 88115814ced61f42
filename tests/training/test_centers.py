"A saved model has no cluster centers, and further training gives each image the index that the network knows."
import pytest
import torch
from fastai.vision.all import Normalize
from helpers import get_max_error, make_images, make_stock_learner, save_images

import fastdiffusion.all as fd

COLORS = torch.tensor([[230, 20, 20], [20, 230, 20], [20, 20, 230], [230, 230, 230]])
INDICES = [2, 0, 3, 1]


def create_images(counts, seed=0):
    "Nearly flat images, with `counts` of each of `COLORS`."
    colors = COLORS.repeat_interleave(torch.tensor(counts), 0)[..., None, None]
    return (colors + make_images(len(colors), 3, 16, 16, seed) // 16).byte()


def create_learner(images, model, **options):
    return fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(images, bs=16, valid_pct=0), model, **options)


def assign_colors(network): return network.clusters(fd.Space().encode(create_images([1] * 4))).tolist()


@pytest.fixture(scope='module', params=['v', 'eps'])
def directory(request, tmp_path_factory):
    "A saved model that was trained with the cluster `INDICES` for the four colors."
    torch.manual_seed(0)
    learn = create_learner(create_images([16] * 4), fd.Unet(16, 3, (1,), clusters=4), target=request.param,
                           schedule='linear')
    learn.model.clusters.centres[INDICES] = fd.Space().encode(create_images([1] * 4, seed=1))[..., ::2, ::2].flatten(1)
    learn.model.clusters.shares.fill_(.25)
    with learn.no_logging(): learn.fit_for(epochs=50)
    learn.save_pretrained(directory := tmp_path_factory.mktemp('model'))
    return directory


def test_same_data_gets_identical_centers():
    images = make_images(96, 3, 16, 16)
    (learn := create_learner(images, None)).save_pretrained('model')
    assert not fd.load_sampler('model').model.clusters.centres.any()
    assert get_max_error(create_learner(images, 'model').model.clusters.centres, learn.model.clusters.centres) == 0


def test_fine_tuning_keeps_index_of_each_color(directory):
    learn = create_learner(create_images([0, 24, 0, 8], seed=2), directory)
    assert assign_colors(learn.model)[1::2] == INDICES[1::2]
    assert learn.model.clusters.shares[INDICES].tolist() == [0, .75, 0, .25]


def test_stock_loaders_keep_index_of_each_color(directory, tmp_path):
    sampler = fd.load_sampler(directory)
    data = save_images(create_images([8] * 4), tmp_path / 'data')
    learn = make_stock_learner(data, sampler.model, q=sampler.q, sampler=sampler, normalize=False,
                               tfms=[Normalize.from_stats([.5] * 3, [.5] * 3)])
    learn.fit(1, 1e-5)
    assert assign_colors(learn.model) == INDICES
