"Labels and file lists, from directories, archives and tables."
import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import get_max_error, make_images, save_images
from pyarrow import parquet

import fastdiffusion.all as fd
from fastdiffusion.data.sources import read_source

Loaders = fd.DiffusionDataLoaders


def assert_source_matches(source, labels=('cat', 'dog'), **options):
    images = read_source(source, labels=True, **options)
    assert images.labels == list(labels)
    assert get_max_error(torch.tensor(images.x), make_images(len(labels))) == 0


@pytest.mark.parametrize('directories, labels', [
    ('cat/images dog/images', 'cat dog'), ('cats/black cats/white dogs/black', 'cats/black cats/white dogs/black'),
    ('train/cat train/dog valid/cat', 'cat dog cat'), ('seg_test/seg_test/a seg_train/seg_train/a', 'a a'),
    ('cat/test cat/train dog/train', 'cat cat dog'), ('test/train train/bus train/train', 'train bus train'),
    ('train/cat/images train/dog/images val/cat/images', 'cat dog cat'), ('birds/owl mammals/cat', 'owl cat')])
def test_labels_come_from_directory_names(directories, labels):
    for directory, image in zip(directories.split(), make_images(len(labels.split())), strict=True):
        save_images([image], Path('d', directory))
    assert_source_matches('d', labels.split(), all_splits=True)


@pytest.mark.parametrize('name, text', [
    ('metadata.csv', 'file_name,text,label\n000.png,"a cat,\nasleep",cat\n001.png,,dog'),
    ('metadata.jsonl', '{"file_name": "000.png", "label": "cat", "boxes": [1]}\n'
                       '{"file_name": "001.png", "label": "dog"}')])
@pytest.mark.parametrize('directory', ['d', 'd/train'])
def test_labels_come_from_hugging_face_metadata(name, text, directory):
    (save_images(make_images(2), Path(directory)) / name).write_text(text)
    assert_source_matches('d')
    assert_source_matches(shutil.make_archive('zipped', 'zip', '.', 'd'))
    save_images(make_images(3), Path(directory))
    with pytest.warns(UserWarning, match='Skipped 1 images'): assert_source_matches('d')


def test_metadata_without_labels_keeps_directory_labels():
    for label, image in zip(('cat', 'dog'), make_images(2), strict=True): save_images([image], Path('d', label))
    Path('d/metadata.csv').write_text('file_name,text\ncat/000.png,asleep\ndog/000.png,awake')
    assert_source_matches('d')


def test_labels_come_from_parquet_class_names():
    cells = [dict(bytes=file.read_bytes(), path=None)
             for file in sorted(save_images(make_images(2), Path('i')).iterdir())]
    names = json.dumps(dict(info=dict(features=dict(label=dict(names=['dog', 'cat'])))))
    Path('d/data').mkdir(parents=True)
    for name, rows in ('train-0', [0]), ('train-1', [1]), ('test-0', [0]), ('../../one', [0, 1]):
        table = pa.table(dict(img=cells, label=[1, 0])).take(rows).replace_schema_metadata(dict(huggingface=names))
        parquet.write_table(table, f'd/data/{name}.parquet')
    assert_source_matches('one.parquet')
    with pytest.warns(UserWarning, match='1 Parquet files'): assert_source_matches('d')


def test_truncated_parquet_raises():
    parquet.write_table(pa.table(dict(img=[dict(bytes=b'', path='a.png')], label=[0])), 'one.parquet')
    Path('one.parquet').write_bytes(Path('one.parquet').read_bytes()[:-9])
    with pytest.raises(ValueError, match='not a whole Parquet'): read_source('one.parquet')


@pytest.mark.parametrize('text', [
    'id,breed\n000,cat\n001,dog', 'Pets\n\nlabel;id\ncat;train/000\ndog;train\\001', '000|cat\n001|dog',
    ',Id,label\n0,000,cat\n1,001,dog'])
def test_ids_without_suffixes_resolve_to_files(text):
    save_images(make_images(2), Path('train')), save_images(make_images(2, seed=1), Path('test'))
    Path('train.csv').write_text(text)
    assert_source_matches('train.csv')


@pytest.mark.parametrize('text, message', [
    ('x.heic,a\n000.png,b', 'x.heic'), ('x.svg,a\n000.png,b', 'x.svg'), ('007,a\n000,b\n001,c', '007'),
    ('lost,a\n000,b\n001,a', 'lost'), ('f,l\n000.png,a\n001.png,"b\n000.png,c', 'Line 3'),
    ('f,l\n000.png,"a\n001.png,b\n000.png,c"\n', 'Line 2'), ('f,l\n000.png,0.31\n001.png,0.72', 'real numbers')])
def test_invalid_row_raises(text, message):
    save_images(make_images(2), Path())
    Path('list.csv').write_text(text)
    with pytest.raises(ValueError, match=message): read_source('list.csv', labels=True)


def test_missing_files_error_is_truncated():
    df = pd.DataFrame(dict(file=[f'{i}.png' for i in range(5000)]))
    with pytest.raises(ValueError, match='(?s)5,000 of 5,000.*and 4,995 more') as error: Loaders.from_df(df)
    assert len(str(error.value)) < 1000


@pytest.mark.parametrize('y', [np.linspace(0, 1, 4), torch.tensor([0., 1., 2., torch.inf]), [None, '', ' ', np.nan]])
def test_real_valued_or_missing_labels_raise(y):
    with pytest.raises(ValueError, match='real numbers|missing'): Loaders.from_arrays(make_images(4), y)


def test_labels_match_across_unicode_forms():
    composed, decomposed = (unicodedata.normalize(form, 'café') for form in ('NFC', 'NFD'))
    for name in f'train/{decomposed}', f'valid/{composed}', 'train/tea': save_images(make_images(2), Path('d', name))
    learn = fd.diffusion_learner(Loaders.from_folder('d', labels=True, all_splits=True))
    assert len(learn.dls.vocab) == 2
    assert get_max_error(*(learn.sample(1, label=name, seed=0) for name in (composed, decomposed))) == 0


def test_corrupt_zip_raises():
    Path('a.zip').write_bytes(b'PK junk')
    with pytest.raises(ValueError, match='Cannot unpack a.zip'): read_source('a.zip')
