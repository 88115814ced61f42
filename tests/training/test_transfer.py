"Freezing, discriminative learning rates, and fine-tuning with new conditions."
import pytest
import torch
from helpers import get_max_error, make_images, make_small_learner, make_unet2d, randomize_zeros

import fastdiffusion.all as fd

Loaders = fd.DiffusionDataLoaders


NETWORKS = dict(unet=lambda **o: fd.Unet(16, 3, (1, 1), **o), dit=lambda **o: fd.DiT(16, 3, 2, 2, **o),
                diffusers=lambda n_classes=0: make_unet2d(3, num_class_embeds=n_classes + 1 if n_classes else None))


@pytest.mark.parametrize('family', NETWORKS)
def test_freezing_and_lr_slices_apply_per_group(family):
    learn = fd.diffusion_learner(Loaders.from_arrays(make_images(16, 3), bs=8), randomize_zeros(NETWORKS[family]()))
    def measure_updates(train):
        before = {p: p.detach().clone() for p in learn.model.parameters()}
        train()
        return [max(get_max_error(p, before[p]) for p in group['params']) for group in learn.opt.param_groups]
    learn.freeze()
    assert [bool(step) for step in measure_updates(lambda: learn.fit(1))] == [False, False, True]
    learn.unfreeze()
    first, second, last = measure_updates(lambda: learn.fit_for(epochs=2, lr=slice(1e-6, 1e-2)))
    assert 0 < 10 * first < second < last / 10
    assert all(measure_updates(lambda: learn.fine_tune(1)))
    assert sum(len(group['params']) for group in learn.opt.param_groups) == len(list(learn.model.parameters()))


@pytest.mark.parametrize('family', NETWORKS)
@pytest.mark.parametrize('has_labels', [False, True])
@pytest.mark.download
def test_extended_model_matches_base_before_training(family, has_labels):
    first = Loaders.from_arrays(make_images(8, 3), ['b', 'c'] * 4 if has_labels else None)
    network = randomize_zeros(NETWORKS[family](n_classes=2 * has_labels))
    base = fd.diffusion_learner(first, network, dtype=torch.float32).sampler
    x, conds = make_images(8, 4, 12, 16), dict(sketch=fd.ImageCond(make_images(8, 1, 12, 16), dropout=.1))
    if family != 'diffusers': conds |= dict(size=fd.VectorCond(range(8)), text=fd.TextCond(['x', 'y'] * 4))
    learn = fd.diffusion_learner(Loaders.from_arrays(x, ['a', 'c'] * 4, conds=conds, bs=8), base, dtype=torch.float32)
    noise, given = torch.randn(2, 4, 12, 16), dict(sketch=x[0, :1]) | dict.fromkeys(conds.keys() & {'size'}, 3)
    for label, old_label in ('a', None), ('c', 'c' if has_labels else None):
        actual = learn.sample(noise=noise, label=label, steps=3, **given)
        assert get_max_error(actual[:, :3], base.sample(noise=noise[:, :3], label=old_label, steps=3)) <= 1
    learn.fit(3), learn.save_pretrained('model')
    tuned = fd.load_sampler('model')
    assert get_max_error(*(tuned.sample(noise=noise, steps=3, **options) for options in (given, {}))) > 0


def test_fine_tuning_learns_new_labels():
    (base := make_small_learner(256)).fit_for(epochs=8)
    x = torch.cat([make_images(16) // 4, 255 - make_images(16) // 4])
    learn = fd.diffusion_learner(Loaders.from_arrays(x, ['dark'] * 16 + ['light'] * 16, bs=16), base.sampler)
    learn.fine_tune(40)
    dark, light = (learn.sample(64, label=label, seed=0).float().mean() for label in ('dark', 'light'))
    assert light - dark > 110  # of 190 in the data


def test_model_with_clusters_accepts_labels_or_alpha():
    base = fd.diffusion_learner(Loaders.from_arrays(make_images(64, 3, 16, 16)),
                                randomize_zeros(fd.Unet(8, 3, (1,), clusters=4)),
                                dtype=torch.float32).sampler
    noise = torch.randn(2, 4, 16, 16)
    for channels, y in (3, [0, 1] * 8), (4, None):
        learn = fd.diffusion_learner(Loaders.from_arrays(make_images(16, channels, 16, 16), y), base,
                                     dtype=torch.float32)
        assert get_max_error(learn.sample(noise=noise[:, :channels])[:, :3], base.sample(noise=noise[:, :3])) <= 1
        learn.fit(1)
