"Labels: omitted, renamed, and combined with a paired image."
from functools import partial

import numpy as np
import pytest
import torch
from helpers import (
    get_max_error,
    make_images,
    make_stock_learner,
    make_unet_sampler,
    randomize_zeros,
)

import fastdiffusion.all as fd


def test_label_and_paired_image_combine():
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(8, 3), conds=dict(
        kind=fd.LabelCond(list('abababab')), sketch=fd.ImageCond(make_images(8), dropout=.2)))
    learn = fd.diffusion_learner(dls, randomize_zeros(fd.Unet(8, n_classes=2, cond_channels=1)))
    learn.fit(1), learn.save_pretrained('model')
    sample = partial(fd.load_sampler('model').sample, 2, seed=0, steps=2)
    assert get_max_error(sample(kind='a', sketch=make_images(2)), sample(label='a', cond=make_images(2))) == 0
    assert get_max_error(sample(kind='a', sketch=make_images(2), guidance=0), sample()) == 0
    assert get_max_error(sample(kind='a'), sample()) > 0
    assert get_max_error(sample(sketch=make_images(2)), sample()) > 0


def test_omitted_label_follows_class_frequencies_without_dropout(image_directory):
    class Spy(torch.nn.Conv2d):
        seen = []

        def forward(self, x, t, label):
            self.seen.extend(label.tolist())
            return super().forward(x)
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(8, 3), list('abbbabbb'), label_dropout=0)
    fd.diffusion_learner(dls, Spy(3, 3, 1)).save_pretrained('model')
    for sampler, fraction in ((fd.load_sampler('model', Spy(3, 3, 1)), 3 / 4),
                              (make_stock_learner(image_directory, Spy(3, 3, 1), cond='label').sampler, 1 / 2)):
        sampler.sample(600, steps=1, seed=0)
        drawn = Spy.seen[-600:]
        assert set(drawn) == {0, 1}
        assert np.mean(drawn) == pytest.approx(fraction, abs=.1)
        sampler.sample(20, steps=1, seed=0, bs=3)
        assert Spy.seen[-20:] == drawn[:20]
        with pytest.raises(ValueError, match='never trained without'):
            sampler.sample(label=sampler.labels[0], guidance=2)


def test_sampler_labels_can_be_renamed():
    sampler = make_unet_sampler(labels=['0', '1'])
    before = sampler.sample(1, label=1, seed=0)
    sampler.labels = ['cat', 'dog']
    assert get_max_error(sampler.sample(1, label='dog', seed=0), before) == 0
