"Labeled, paired and latent models, from training to sampling."
import matplotlib.pyplot as plt
import pytest
import torch
from helpers import get_max_error, make_images, make_stock_learner

import fastdiffusion.all as fd
from fastdiffusion.data.transforms import get_noising_transform


def test_labels_are_not_parsed_as_paths_or_mathtext(tmp_path):
    labels = ['../x', r'$a_b^$\bad']
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(8), labels * 4))
    learn.show_results(max_n=8)
    plt.gcf().savefig('results.png')
    assert {ax.get_title().rpartition(',')[0] for ax in plt.gcf().axes} == set(labels)
    learn.save_pretrained('model')
    assert set(fd.load_sampler('model').labels) == set(labels)


@pytest.mark.parametrize('cond, shape', [('lowres', (3, 4, 4)), ('grey', (1, 8, 8))])
def test_paired_samples_match_their_condition(cond, shape):
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(256, 3), cond=cond, bs=16)
    learn = fd.diffusion_learner(dls, fd.Unet(16, 3, (1, 2), 1, cond_channels=shape[0]))
    learn.fit_for(epochs=8)
    learn.save_pretrained('model')
    sampler, targets = fd.load_sampler('model'), torch.tensor(dls.valid_ds.x[dls.valid_ds.rows])
    samples = fd.plain(sampler.sample(cond=dls.example_conds[:len(targets)], seed=0)).float()
    error = lambda other: (samples - other).mean(1).abs().mean()
    assert error(targets) < error(targets.roll(1, 0)) / 1.5
    with pytest.raises(ValueError, match=', '.join(map(str, shape))): sampler.sample(cond=make_images(1, 2, 5, 5))


def test_latent_model_trains_saves_and_inpaints(image_directory, autoencoder):
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_folder(image_directory, autoencoder=autoencoder,
                                                                     labels=True))
    assert learn.dls.train_ds.x.shape == (160, 4, 8, 8)
    learn.fit(1)
    learn.show_results(max_n=1)
    learn.save_pretrained('model')
    sampler, images, mask = fd.load_sampler('model'), make_images(1, 3, 16, 16), torch.rand(16, 16) < .2
    assert (sampler.space.autoencoder, sampler.threshold) == (autoencoder, None)
    assert get_max_error(sampler.sample(2, seed=0), learn.sample(2, seed=0)) == 0
    assert get_max_error(sampler.inpaint(images, mask, steps=4)[..., ~mask], images[..., ~mask]) == 0


@pytest.mark.parametrize('fast', [False, True])
def test_latent_model_trains_in_datablock(image_directory, autoencoder, fast):
    learn = make_stock_learner(image_directory, fd.Unet(8, 4), tfms=[fd.ToLatent(autoencoder)], normalize=False)
    (learn.to_fast() if fast else learn).fit(1)
    assert learn.dls.one_batch().x.shape == (16, 4, 8, 8)
    assert get_noising_transform(learn.dls).p_sampler.sample(1).shape == (1, 3, 16, 16)
