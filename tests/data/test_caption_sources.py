"Captions from text files, metadata files and table columns."
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from helpers import make_images, save_images

import fastdiffusion.all as fd
from fastdiffusion.data.transforms import get_data_description

Loaders = fd.DiffusionDataLoaders


def draw_results(learn):
    learn.show_results(max_n=2, shuffle=False)
    plt.gcf().canvas.draw()
    return plt.gcf().axes


CAPTIONS = ['a "big", red $x_{1$ ../heart', 'NA', 'une étoile; bleue', *['plain'] * 9]


def get_captions(dls):
    condition = get_data_description(dls).conditions['text']
    return [condition.title(torch.tensor(row)) for row in dls.train_ds.cond]


@pytest.mark.parametrize('form', ['txt', 'csv', 'semicolons', 'jsonl', 'list', 'frame', 'zip'])
@pytest.mark.download
def test_captions_load_from_every_source(form, recwarn):
    directory = save_images(make_images(12), Path('d'))
    df = pd.DataFrame(dict(caption=CAPTIONS, file_name=[f'{i:03d}.png' for i in range(12)]))
    if form in ('txt', 'zip'):
        for caption, name in df.to_numpy():
            (directory / name).with_suffix('.txt').write_text(f'{caption}\r\n', 'utf-8-sig')
    if form in ('csv', 'semicolons'): df[::-1].to_csv('d/metadata.csv', index=False, sep=',;'[form != 'csv'])
    if form == 'jsonl': df.to_json('d/metadata.jsonl', orient='records', lines=True)
    if form == 'list': df.to_csv('d/list.csv')
    if form == 'zip': shutil.make_archive('d', 'zip', 'd')
    if form == 'frame': dls = Loaders.from_df(df.set_axis(range(50, 62)), 'd', conds=dict(text=fd.TextCond('caption')))
    else: dls = Loaders.from_source(dict(list='d/list.csv', zip='d.zip').get(form, 'd'), captions=True)
    assert get_captions(dls) == CAPTIONS
    assert not [o for o in recwarn if 'Skipped' in str(o.message)]
    assert draw_results(fd.diffusion_learner(dls))


@pytest.mark.download
@pytest.mark.filterwarnings('ignore:Skipped 1 of 4 images')
def test_captions_stay_aligned_when_images_are_skipped():
    directory = save_images(make_images(4), Path('d'))
    for i in 0, 1, 3: (directory / f'00{i}.txt').write_text(f'number {i}')
    (directory / '001.png').write_bytes(b'broken')
    with pytest.warns(UserWarning, match='1 images have no caption'):
        assert get_captions(Loaders.from_folder('d', captions=True, skip_bad=True)) == ['number 0', '', 'number 3']


@pytest.mark.parametrize('name, content, message', [
    (None, None, 'Found no captions'), ('000.txt', 'wide'.encode('utf-16'), '000.txt is not UTF-8'),
    ('metadata.csv', b'file_name,text\n000.png,one, two', 'Row 2 .* more cells')])
def test_missing_or_invalid_captions_raise(name, content, message):
    directory = save_images(make_images(4), Path('d'))
    if name: (directory / name).write_bytes(content)
    with pytest.raises(ValueError, match=message): Loaders.from_folder('d', captions=True)
