"Labels, tags, numbers, text and aligned data: separately, combined, and through every interface."
import json
import pickle
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision.all import (
    Brightness,
    CategoryBlock,
    DataBlock,
    Flip,
    Learner,
    MultiCategoryBlock,
    RegressionBlock,
    TensorImage,
    TransformBlock,
)
from fastai.vision.all import IntToFloatTensor as ToFloat
from helpers import get_max_error, make_images, randomize_zeros, run_failing, save_images
from hypothesis import given
from hypothesis import strategies as st

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.conditions import text
from fastdiffusion.data.transforms import ConditionDropout, get_data_description

Loaders = fd.DiffusionDataLoaders
PROMPTS = ['a dark night', 'a bright day']
REQUEST, EXPECTED_MEANS = dict(kind='on', tags=[], size=300, text='a bright day'), [1, 0, .3, 1]
GUIDED_REQUEST = dict(tags=['lit', 'any'], size=500, text='a dark night', guidance=2)


def create_quadrant_data(n=256):
    "Images in which each of the four 2×2 blocks depends on one condition, and those conditions."
    on = torch.rand(4, n, generator=torch.Generator().manual_seed(0))
    on[[0, 1, 3]] = on[[0, 1, 3]].round()
    x = (on.T.view(n, 1, 2, 2) * 200 + 20).byte().repeat_interleave(2, 2).repeat_interleave(2, 3)
    return x, dict(kind=fd.LabelCond(['off' if o < .5 else 'on' for o in on[0]]),
                   tags=fd.TagsCond([['lit', 'any'] if o else [] for o in on[1]]), size=fd.VectorCond(on[2] * 1000),
                   text=fd.TextCond([PROMPTS[int(o)] for o in on[3]]))


def measure_quadrants(samples): return (fd.plain(samples)[:, 0, ::2, ::2].flatten(1).float() - 20) / 200


@pytest.fixture(scope='module', params=['unet', 'dit'])
def trained(request):
    torch.manual_seed(0)
    x, conds = create_quadrant_data()
    sizes = dict(channels=1, n_classes=2, features=3 + 2 + 385, patch=2)
    net = fd.Unet(32, mults=(1,), **sizes) if request.param == 'unet' else fd.DiT(32, depth=2, word_size=385, **sizes)
    learn = fd.diffusion_learner(Loaders.from_arrays(x, conds=conds, bs=60), net, dtype=torch.float32)
    learn.fit_for(epochs=110)
    return learn


@pytest.mark.download
def test_samples_match_all_conditions(trained):
    means = measure_quadrants(trained.sample(32, seed=0, **REQUEST)).mean(0)
    assert means.tolist() == pytest.approx(EXPECTED_MEANS, abs=.1)


@pytest.mark.download
@pytest.mark.parametrize('index, name', list(enumerate(REQUEST)))
def test_samples_match_one_condition_and_vary_in_omitted_one(trained, index, name):
    values = measure_quadrants(trained.sample(64, seed=0, **{name: REQUEST[name]}))
    assert values[:, index].mean() == pytest.approx(EXPECTED_MEANS[index], abs=.25)
    assert values[:, index - 1].std() > .15


@pytest.mark.download
def test_samples_match_unseen_prompt(trained):
    assert measure_quadrants(trained.sample(32, seed=0, text='the day is very bright', guidance=3))[:, 3].mean() > .8


@pytest.mark.download
def test_per_sample_values_match_shared_value(trained):
    samples = trained.sample(size=[100, None, 900], text=['', 'a bright day', None], tags=[['lit'], None, []], seed=0)
    assert get_max_error(samples[1], trained.sample(2, text='a bright day', seed=0)[1]) <= 1


@pytest.mark.download
def test_blank_prompt_is_null_condition(trained):
    assert get_max_error(trained.sample(2, text=' ', seed=0), trained.sample(2, seed=0)) <= 1


@pytest.mark.download
def test_mismatched_value_counts_raise(trained):
    with pytest.raises(ValueError, match='different numbers'): trained.sample(size=[1, 2], text=['a', 'b', 'c'])


@pytest.fixture
def loaded(trained):
    trained.save_pretrained('model')
    return fd.load_sampler('model', dtype=torch.float32)


@pytest.mark.download
def test_loaded_model_gives_same_samples(trained, loaded):
    assert get_max_error(loaded.sample(2, seed=0, **GUIDED_REQUEST), trained.sample(2, seed=0, **GUIDED_REQUEST)) == 0


@pytest.mark.download
def test_model_stores_encoder_name_and_no_captions(trained, loaded):
    config = Path('model/fastdiffusion.json').read_text()
    assert text.ENGLISH_ENCODER in config
    assert 'night' not in config
    assert b'dark night' not in pickle.dumps(trained.sampler.diffusion.conditions)


@pytest.mark.download
def test_edits_match_conditions(loaded):
    images = create_quadrant_data(2)[0]
    assert measure_quadrants(loaded.img2img(images, .9, seed=0, **GUIDED_REQUEST))[:, 1].min() > .7
    inpainted = loaded.inpaint(images, torch.arange(4) >= 2, steps=16, seed=0, **GUIDED_REQUEST)
    assert measure_quadrants(inpainted)[:, 3].max() < .3


@pytest.mark.download
def test_calibration_accepts_conditions(loaded, monkeypatch):
    monkeypatch.setattr('fastdiffusion.sampling.calibration.REFINEMENT_NFE', 16)
    assert loaded.calibrate(3, **GUIDED_REQUEST).error > 0


@pytest.mark.download
def test_result_titles_contain_captions(trained):
    titles = [ax.get_title().replace('\n', ' ') for ax in draw_results(trained)]
    assert all(any(prompt in title for prompt in PROMPTS) for title in titles)


def draw_results(learn):
    learn.show_results(max_n=2, shuffle=False)
    plt.gcf().canvas.draw()
    return plt.gcf().axes


@given(st.lists(st.floats(0, 1), min_size=2, max_size=4))
def test_each_condition_keeps_its_dropout_probability(probabilities):
    torch.manual_seed(0)
    conds = [fd.TensorCond(torch.ones(4000, 2))] * len(probabilities)
    dropout = ConditionDropout([fd.VectorCond(dropout=p, mean=[0], std=[1]) for p in probabilities])
    dropped = dropout(fd.DiffusionTuple(torch.ones(4000, 1), fd.TensorStep([0]), *conds), split_idx=0).conds
    assert [1 - batch.mean().item() for batch in dropped] == pytest.approx(probabilities, abs=.035)


@pytest.mark.download
def test_custom_network_receives_dict_with_null_conditions():
    received = []

    class Net(torch.nn.Linear):
        def forward(self, x, t, cond):
            received.append(cond)
            return x * self.weight
    x, conds = create_quadrant_data(8)
    fd.diffusion_learner(Loaders.from_arrays(x, conds=conds), Net(1, 1)).sample(2, steps=1, tags='lit')
    cond = received[-1]
    assert list(cond) == list(conds)
    assert cond['kind'].tolist() == [-1, -1]
    assert cond['tags'].tolist() == [[0, 1, 1]] * 2
    assert not cond['size'].any()
    assert not cond['text'].any()
    assert cond['text'].dtype == torch.float32
    assert all(type(batch) is torch.Tensor for batch in cond.values())


@pytest.mark.parametrize('condition, message', [
    (fd.VectorCond([1, 2, 'x', 4]), "'c'.*not a number"), (fd.VectorCond([1, 2, '0,5', 4]), 'one number or two'),
    (fd.VectorCond([1, 2, np.inf, 4]), 'Value 2 is infinite'),
    (fd.VectorCond([[1, 2], [3], [4, 5], [6, 7]]), 'Value 1'),
    (fd.TextCond(['', None, ' ', '']), 'Every caption is empty'), (fd.TextCond(['a', 'b', 3, 'd']), 'must be text'),
    (fd.TagsCond([[], [], [], []]), 'No sample has a tag'), (fd.TextCond('caption'), 'no table with a column'),
    (fd.LabelCond(['a', 'b', float('nan'), 'a'], 0), 'are missing'), (fd.VectorCond(), 'needs values'),
    (fd.ImageCond(np.zeros((4, 1, 8))), '8x8, or smaller'), (fd.ImageCond(np.full((4, 1, 8, 8), np.nan)), 'missing')])
def test_invalid_values_raise(condition, message):
    with pytest.raises(ValueError, match=message): Loaders.from_arrays(make_images(4), conds=dict(c=condition))


def test_tag_formats_encode_identically():
    forms = ([['a', 'b'], ['b'], []], ['a, b', 'b', ''], ["['a', 'b']", "['b']", '[]'], ['a;b', 'b;', ''],
             pd.DataFrame(dict(a=[1, 0, 0], b=[1, 1, 0])))
    for form in forms: assert fd.TagsCond(form).fitted().encode(form).tolist() == [[1, 1, 1], [0, 1, 1], [0, 0, 1]]


def create_depth_loaders(batch_tfms):
    "Loaders with a two-channel aligned condition, in arbitrary units, whose first channel is the image's red."
    x = make_images(16, 3)
    depth = torch.cat([x[:, :1] * 50. + 1e4, x[:, 1:2] / -1e3], 1)
    return Loaders.from_arrays(x, conds=dict(depth=fd.ImageCond(depth)), batch_tfms=batch_tfms, bs=16), depth


def test_aligned_data_is_standardized_and_skips_color_augmentation():
    dls, _ = create_depth_loaders([Flip(p=1), Brightness()])
    assert dls.one_batch().cond.std((0, 2, 3)).tolist() == pytest.approx([1, 1], abs=.02)


def test_aligned_data_is_flipped_with_image():
    dls, _ = create_depth_loaders(Flip(p=1))
    batch, model = dls.one_batch(), get_data_description(dls)
    red = model.q.split(batch.x, batch.y, batch.t)[0][:, 0]
    assert torch.stack([red.flatten(), fd.plain(batch.cond)[:, 0].flatten()]).corrcoef()[0, 1] > .999


def test_saved_model_samples_from_aligned_data():
    dls, depth = create_depth_loaders(Flip(p=1))
    learn = fd.diffusion_learner(dls, randomize_zeros(fd.Unet(8, 3, (1,), cond_channels=2)))
    learn.save_pretrained('model'), draw_results(learn)
    assert get_max_error(fd.load_sampler('model').sample(depth=depth[:2], seed=0),
                         learn.sample(cond=depth[:2], seed=0)) == 0
    np.save('depth.npy', depth[0].numpy())
    assert main('sample model --given depth=depth.npy --steps 2 --out o'.split()) == 0


@pytest.mark.parametrize('route', ['stock', 'fast', 'short'])
def test_datablock_with_label_tag_and_regression_blocks(route):
    x, conds = create_quadrant_data(64)
    images = TransformBlock(type_tfms=lambda i: TensorImage(x[i]), batch_tfms=ToFloat)
    steps = TransformBlock(type_tfms=lambda _: fd.TensorStep(torch.randint(1000, (1,))))
    getters = [lambda i: i] * 2 + [lambda i, name=name: conds[name].values[i] for name in ('kind', 'tags', 'size')]
    dls = DataBlock((images, steps, CategoryBlock, MultiCategoryBlock, RegressionBlock, images), n_inp=5, get_x=getters,
                    splitter=lambda items: (range(64), range(8)),
                    batch_tfms=[fd.ToDiffusionTuple, fd.LabelDropout(), fd.LabelToNoise,
                                fd.DiffusionSamplingTransform()]
                    ).dataloaders(list(range(64)), bs=16, num_workers=0)
    net = fd.Unet(8, 1, (1,), n_classes=2, features=5)
    if route == 'short': learn = fd.diffusion_learner(dls)
    else: learn = Learner(dls, net, fd.mse_loss_weighted, cbs=fd.FlattenCallback)
    (learn.to_fast() if route == 'fast' else learn).fit(1)
    for name, batch in zip(('tags', 'size'), learn.dls.valid.one_batch().conds[1:], strict=True):
        assert get_max_error(batch, conds[name].fitted().encode(conds[name].values[:8])) < 1e-4
    assert 0 < sum((batch.conds[2][:, -1] == 0).sum() for _ in range(3) for batch in learn.dls.train) < 50
    learn.save_pretrained('model'), draw_results(learn)
    assert len(fd.load_sampler('model').sample(2, steps=2, label='on', tags='lit', value=500, guidance=2)) == 2


@pytest.mark.download
def test_command_line_accepts_every_condition_type():
    directory = save_images(make_images(16), Path('d'))
    rows = [dict(file_name=f'{i:03d}.png', text=PROMPTS[i % 2], kind='ab'[i % 2], marks=['x', 'y'][:i % 3], at=[i, -i],
                 sketch=f'{15 - i:03d}.png') for i in range(16)]
    (directory / 'metadata.jsonl').write_text('\n'.join(map(json.dumps, rows)))
    kinds = [f'--condition={each}' for each in ('kind=label', 'marks=tags', 'at=number', 'sketch=image')]
    assert main([*'train d --out m --epochs 1 --captions --arch dit'.split(), *kinds]) == 0
    assert main('train d --out m --epochs 1 --more'.split()) == 0
    options = ['--text', '../a/$b', '--given=marks=x,y', '--given=at=[1,2]', '--given=sketch=d/000.png', '--steps=3']
    assert main(['sample', 'm', '--n=2', '--out=o', '--guidance=2', '--gif', *options]) == 0
    expected = fd.load_sampler('m').sample(2, text='../a/$b', marks=['x', 'y'], at=[1, 2], cond=make_images(16)[0],
                                           steps=3,
                                           guidance=2, seed=0)
    assert get_max_error(fd.load_pixels('o/00001.png'), expected[1]) == 0
    assert isinstance(fd.load_sampler('m').model, fd.DiT)
    assert main(['edit', 'm', 'd/001.png', '--out=e', *options]) == 0
    assert 'no condition' in run_failing('sample m --out x --given color=red')
