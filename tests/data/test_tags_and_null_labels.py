"Tags as text, and missing labels."
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import get_max_error, make_images, randomize_zeros

import fastdiffusion.all as fd
from fastdiffusion.data.transforms import get_data_description

Loaders = fd.DiffusionDataLoaders


def decode_tags(condition, rows):
    return [[condition.vocab[index] for index in row[:-1].nonzero().flatten()] if row[-1] else None for row in rows]


@pytest.mark.parametrize('values, expected', [
    (['red, round', 'blue', None], [['red', 'round'], ['blue'], None]),
    (['red', 'blue', 'red'], [['red'], ['blue'], ['red']]),
    (['smile, ;d', ':|, c++', ';d', '[wip], smile', '[wip]'],
     [[';d', 'smile'], [':|', 'c++'], [';d'], ['[wip]', 'smile'], ['[wip]']]),
    (['red, dark;round', 'blue;round'], [['red, dark', 'round'], ['blue', 'round']]),
    ([['red, dark', 'a|b'], ['red']], [['a|b', 'red, dark'], ['red']]),
    (['["it\'s", \'a, b\']', "['x' 'y']", '["\\ud83d\\ude00"]', '[]'], [['a, b', "it's"], ['x', 'y'], ['😀'], []]),
    (['[1, 2]', '[2]'], [['1', '2'], ['2']]),
    (pd.DataFrame(dict(a=[1, 0], b=[1, 1])), [['a', 'b'], ['b']])])
def test_tags_encode_identically_in_training_previews_and_sampling(values, expected):
    dls = Loaders.from_arrays(make_images(len(values)), conds=dict(tags=fd.TagsCond(values)))
    condition, space = get_data_description(dls).conditions['tags'], fd.Space()
    assert decode_tags(condition, torch.tensor(dls.train_ds.cond)) == expected
    previewed = decode_tags(condition, condition.requested(dls.examples['tags'], space))
    assert previewed == [expected[row] for row in dls.valid_ds.rows]
    for tags in filter(None, expected):
        for request in tags, ', '.join(tags), [condition.parse(','.join(tags))]:
            assert decode_tags(condition, condition.requested(request, space)) == [tags]


def test_sample_accepts_comma_separated_tags():
    dls = Loaders.from_arrays(make_images(4), conds=dict(tags=fd.TagsCond(['red, round', 'blue'] * 2)))
    learn = fd.diffusion_learner(dls)
    randomize_zeros(learn.model)
    sample = lambda tags: learn.sample(2, tags=tags, steps=2, seed=0)
    assert get_max_error(sample('red, round'), sample(['red', 'round'])) == 0
    assert get_max_error(sample(['red, round', 'blue']), sample([['red', 'round'], ['blue']])) == 0
    with pytest.raises(ValueError, match="Unknown tag 'green'"): sample('red, green')


@pytest.mark.parametrize('labels, vocab', [
    (['b', None, 'a', 'b'], ['a', 'b']), (['b', '', 'a', 'b'], ['a', 'b']), (['b', np.nan, 'a', 'b'], ['a', 'b']),
    (torch.tensor([10, torch.nan, 2, 10]), ['2', '10']), (pd.Series([10, None, 2, 10], dtype='Int64'), ['2', '10'])])
def test_missing_label_is_null_condition(labels, vocab):
    for options in dict(y=labels), dict(conds=dict(kind=fd.LabelCond(labels))):
        dls = Loaders.from_arrays(make_images(4), **options)
        assert dls.vocab == vocab
        assert dls.train_ds.cond.tolist() == [1, -1, 0, 1]
    with pytest.raises(ValueError, match='1 of 4 labels are missing.*dropout'):
        Loaders.from_arrays(make_images(4), labels, label_dropout=0)
