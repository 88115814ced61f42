"What `to_fast`, `lr_find` and the callbacks must leave unchanged."
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.vision.all import Callback, FlipItem, PILImage, RandomCrop, Resize, Transform, set_seed
from helpers import (
    AtStep,
    InjectedError,
    get_fingerprints,
    get_max_error,
    make_checkpoint,
    make_images,
    make_small_learner,
    make_stock_learner,
    save_images,
)

import fastdiffusion.all as fd


class Jitter(Transform):
    def encodes(self, x: PILImage): return PILImage(x.rotate(np.random.uniform(0, 90)))


@pytest.mark.parametrize('item_tfms, varies', [
    ([RandomCrop(8)], True), ([Resize(8)], True), ([Resize(8, 'squish'), FlipItem()], True),
    ([Jitter(), Resize(8, 'squish')], True), ([Resize(8, 'squish')], False), ([Resize((8, 16))], False)])
def test_to_fast_keeps_random_item_transforms_random(monkeypatch, item_tfms, varies):
    directory = save_images(make_images(1, 3, 40, 80).expand(40, -1, -1, -1), Path('d'))

    def create_learner():
        torch.manual_seed(0)
        net = fd.Unet(8, mults=(1,), cond_channels=3)
        return make_stock_learner(directory, net, [fd.EMA], cond='image', item_tfms=item_tfms, bs=8).to_fast()
    interrupted, resumed, uninterrupted = create_learner(), create_learner(), create_learner()
    monkeypatch.setattr('PIL.Image.open', None)  # every image is already decoded
    batch = interrupted.dls.one_batch()
    assert (get_max_error(batch.cond, batch.cond[:1]) > .05) == varies
    if not isinstance(item_tfms[0], Jitter):  # it draws a different angle for each item of a tuple
        assert get_max_error(interrupted.sampler.q.undo(batch.x, batch.y, batch.t), batch.cond) < .01
    with pytest.raises(InjectedError): interrupted.fit(2, cbs=[make_checkpoint(), AtStep(4)])
    resumed.fit(2, cbs=make_checkpoint(resume=True)), uninterrupted.fit(2)
    assert get_fingerprints(resumed) == get_fingerprints(uninterrupted)


@pytest.mark.parametrize('route', ['short', 'stock'])
def test_lr_find_does_not_change_seeded_fit(image_directory, route):
    def fit(with_lr_find):
        set_seed(0)
        learn = make_small_learner(dropout=.1) if route == 'short' else make_stock_learner(image_directory,
                                                                                           cbs=[fd.EMA])
        if with_lr_find: learn.lr_find(num_it=12, show_plot=False)
        learn.fit(1)
        return get_fingerprints(learn)
    assert fit(True) == fit(False)


def test_callbacks_do_not_replace_model_or_learner_methods():
    learn, models = make_small_learner(), set()
    last = Callback(before_batch=lambda cb: models.add(cb.learn.model))
    last.order = 10**6
    learn.fit(1, cbs=last), learn.save('one')
    assert models == {learn.model}
    assert not {'save', 'load'} & set(vars(learn))
    fd.Unet(**learn.model.config).load_state_dict(torch.load('models/one.pth', weights_only=False)['model'])
