"Selecting the target column of a table, and reading its other columns."
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import get_max_error, make_images, run_failing, save_images
from torchvision.transforms.functional import to_pil_image

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.data.sources import read_source
from fastdiffusion.data.tables import ColumnRequest
from fastdiffusion.data.tensors import read_array

pytestmark = pytest.mark.filterwarnings('error:.*deprecated')
Loaders = fd.DiffusionDataLoaders
FORMATS = ['csv', 'jsonl', 'parquet']
TARGETS, SOURCES = make_images(3), make_images(3, seed=1)
TARGET_PATHS, SOURCE_PATHS = ([f'{directory}/00{index}.png' for index in range(3)] for directory in 'ts')


def write_dataset(name='metadata.jsonl', directory='data', **columns):
    "`TARGETS` and `SOURCES` under `directory`, with a table of `columns`. Returns the table's path."
    save_images(TARGETS, Path(directory, 't')), save_images(SOURCES, Path(directory, 's'))
    file, df = Path(directory, name), pd.DataFrame(columns, dtype=object)
    if file.suffix == '.csv': df.to_csv(file, index=False)
    elif file.suffix == '.parquet': df.to_parquet(file)
    else: file.write_text('\n'.join(map(json.dumps, df.to_dict('records'))))
    return file


def is_equal(array, expected):
    return array.shape == expected.shape and get_max_error(torch.tensor(array), expected) == 0


def assert_pairs(dls): assert is_equal(dls.train_ds.x, TARGETS) and is_equal(dls.train_ds.cond, SOURCES)


def read_captions(source):
    images = read_source(source, request=ColumnRequest(captions=True))
    return images.x, [None if pd.isna(caption) else caption for caption in images.table['text']]


@pytest.mark.parametrize('suffix', FORMATS)
@pytest.mark.parametrize('directory', ['data', 'data/train'])
def test_image_condition_is_never_target(suffix, directory):
    table = write_dataset(f'metadata.{suffix}', directory, source=SOURCE_PATHS, target=TARGET_PATHS)
    for source in table, 'data', shutil.make_archive('zipped', 'zip', 'data'):
        assert_pairs(Loaders.from_source(source, conds=dict(source=fd.ImageCond('source'))))
        assert_pairs(Loaders.from_source(source, cond='source'))
        with pytest.raises(ValueError, match="target images: 'source' or 'target'"): Loaders.from_source(source)


def test_from_df_reads_source_and_target_columns():
    write_dataset(source=SOURCE_PATHS, target=TARGET_PATHS)
    assert_pairs(Loaders.from_df(pd.DataFrame(dict(source=SOURCE_PATHS, target=TARGET_PATHS)), 'data', cond='source'))


def test_command_line_reads_source_and_target_columns(capsys):
    write_dataset(source=SOURCE_PATHS, target=TARGET_PATHS)
    assert main('train data --out model --epochs 1 --condition source=image'.split()) == 0
    assert '(3 + 3 images' in capsys.readouterr().out
    error = run_failing('train data --out other --condition source=image --condition target=image')
    assert 'other than the condition source, target' in error


@pytest.mark.parametrize('suffix', FORMATS)
@pytest.mark.parametrize('name', ['file_name', 'File Name', 'image'])
@pytest.mark.filterwarnings('ignore:Skipped 2 images that the metadata pairs')
def test_file_name_or_image_column_takes_priority(suffix, name):
    urls = [f'https://example.invalid/{index}.jpg' for index in range(3)]
    table = write_dataset(f'metadata.{suffix}', url=urls, mask_file_name=[None, *SOURCE_PATHS[1:]],
                          **{name: TARGET_PATHS}, text=['a', 'b', 'c'])
    Path('data', SOURCE_PATHS[0]).unlink()
    with pytest.warns(UserWarning, match='Skipped 2 images that the metadata pairs'):
        assert is_equal(read_source('data').x, TARGETS)
    for source in table, 'data':
        x, captions = read_captions(source)
        assert is_equal(x, TARGETS)
        assert captions == ['a', 'b', 'c']


def test_urls_and_base_names_are_not_image_columns():
    table = write_dataset('list.csv', url=['http://example.invalid/a.jpg'] * 3, path=TARGET_PATHS,
                          base=[Path(path).name for path in TARGET_PATHS])
    assert is_equal(read_source(table).x, TARGETS)


def test_parquet_embeds_conditioning_images():
    def encode(image):
        to_pil_image(image).save(stream := io.BytesIO(), 'png')
        return dict(bytes=stream.getvalue(), path='a.png')
    Path('data').mkdir()
    df = pd.DataFrame(dict(conditioning_image=map(encode, SOURCES), image=map(encode, TARGETS), kind=list('aba')))
    df.to_parquet('data/train.parquet')
    for source in 'data', 'data/train.parquet':
        assert_pairs(Loaders.from_source(source, conds=dict(edges=fd.ImageCond('conditioning_image'))))
        assert read_source(source, labels=True).labels == list('aba')
    df.rename(columns=dict(image='photo')).to_parquet('unnamed.parquet')
    assert_pairs(Loaders.from_source('unnamed.parquet', cond='conditioning_image'))
    with pytest.raises(ValueError, match='Cannot tell which column'): read_source('unnamed.parquet')


def test_images_without_pair_row_are_skipped_with_warning():
    write_dataset(file_name=TARGET_PATHS, source=SOURCE_PATHS)
    save_images(make_images(1), Path('data/unlisted'))
    with pytest.warns(UserWarning, match='Skipped 1 images that have no row'):
        assert_pairs(Loaders.from_folder('data', cond='source'))


def test_unknown_cond_lists_columns():
    write_dataset(file_name=TARGET_PATHS, source=SOURCE_PATHS)
    with pytest.raises(ValueError, match=r'a column \(file_name, source\)'): Loaders.from_folder('data', cond='unknown')


def test_empty_paired_image_cell_raises():
    write_dataset(file_name=TARGET_PATHS, source=[*SOURCE_PATHS[:2], None])
    with pytest.raises(ValueError, match="Row 3 .* no image in the column 'source'"):
        Loaders.from_folder('data', cond='source')


@pytest.mark.parametrize('suffix', FORMATS)
def test_caption_list_gives_one_sample_per_caption(suffix):
    table = write_dataset(f'list.{suffix}', file_name=TARGET_PATHS, text=[['one, two', "it's"], [], ['three']])
    x, captions = read_captions(table)
    assert captions == ['one, two', "it's", None, 'three']
    assert is_equal(x, TARGETS[[0, 0, 1, 2]])


@pytest.mark.parametrize('suffix', ['csv', 'jsonl'])
@pytest.mark.parametrize('files', [['1.png', '2.png', '3.png'], ['1', '2', '3']])
def test_multiline_and_numeric_captions_are_preserved(suffix, files):
    captions = ['chapter\n2', 'sizes\n1, 2, 3', 1984]
    table = write_dataset(f'list.{suffix}', file_name=files, text=captions)
    for index, path in enumerate(TARGET_PATHS, 1): Path('data', path).rename(f'data/{index}.png')
    x, actual = read_captions(table)
    assert actual == list(map(str, captions))
    assert is_equal(x, TARGETS)


def test_unmatched_quote_among_ids_raises():
    save_images(make_images(3), Path())
    Path('list.csv').write_text('id,text\n000,"a\n001,b\n002,c"')
    with pytest.raises(ValueError, match='Line 2 .* runs on'): read_captions('list.csv')


def test_caption_list_argument_suggests_conds():
    directory = save_images(TARGETS, Path('data'))
    with pytest.raises(ValueError, match='conds=dict'): Loaders.from_folder(directory, captions=['a', 'b', 'c'])


def test_caption_files_are_found_by_suffix_priority(recwarn):
    directory = save_images(TARGETS, Path('data'))
    for name in '000.caption', '001.png.caption', '002.caption', '002.txt': (directory / name).write_text(name)
    assert read_captions('data')[1] == ['000.caption', '001.png.caption', '002.txt']
    assert not recwarn


@pytest.mark.parametrize('suffix', FORMATS)
@pytest.mark.parametrize('labels, vocab', [(['b', None, 'a'], ['a', 'b']), ([7, None, 3], ['3', '7'])])
def test_empty_label_cell_is_null_condition(suffix, labels, vocab):
    table = write_dataset(f'metadata.{suffix}', file_name=TARGET_PATHS, label=labels)
    shutil.rmtree('data/s')
    for source in table, 'data':
        for options in dict(labels=True), dict(conds=dict(kind=fd.LabelCond('label'))):
            dls = Loaders.from_source(source, **options)
            assert dls.vocab == vocab
            assert dls.train_ds.cond.tolist() == [1, -1, 0]
            assert is_equal(dls.train_ds.x, TARGETS)


def test_empty_tags_or_number_cell_is_null_condition():
    table = write_dataset('list.csv', file_name=TARGET_PATHS, tags=['a, b', '', '[]'], age=[1, '', 3])
    dls = Loaders.from_source(table, conds=dict(tags=fd.TagsCond('tags'), age=fd.VectorCond('age')))
    assert [rows[:, -1].tolist() for rows, _ in dls.train_ds.conds] == [[1, 0, 1], [1, 0, 1]]


@pytest.mark.parametrize('cell, message', [('(5.0)', 'positive or negative'), ('1,200.25', 'one number or two'),
                                           ('1.200,25', 'one number or two'), ('1 200,25', 'one number or two')])
def test_ambiguous_number_raises(cell, message):
    table = write_dataset('list.csv', file_name=TARGET_PATHS, price=[cell] * 3)
    with pytest.raises(ValueError, match=message): Loaders.from_source(table, conds=dict(price=fd.VectorCond('price')))


def test_rows_without_image_file_are_skipped_with_warning():
    write_dataset(file_name=[*TARGET_PATHS, 'missing.png'], text=list('abcd'))
    shutil.rmtree('data/s')
    with pytest.warns(UserWarning, match='Skipped 1 metadata rows.*missing.png'):
        assert read_captions('data')[1] == list('abc')


def test_unneeded_metadata_without_images_is_skipped():
    (save_images(TARGETS, Path('data')) / 'metadata.csv').write_text('camera,lens\nx,y')
    with pytest.warns(UserWarning, match='Skipped metadata.csv'): assert is_equal(read_source('data').x, TARGETS)


def test_dataframe_columns_keep_dtypes():
    save_images(TARGETS, Path('t'))
    df = pd.DataFrame(dict(file=TARGET_PATHS, date=pd.to_datetime(['2020-01-01', None, None]),
                           kind=pd.Categorical(['b', None, 'a']), age=pd.array([1, None, 3], dtype='Int64'),
                           embedding=list(np.eye(3))), index=[7, 7, 8])
    dls = Loaders.from_df(df, labels='kind', conds={name: fd.VectorCond(name) for name in ('age', 'embedding')})
    labels, ages, embeddings = (rows for rows, _ in dls.train_ds.conds)
    assert labels.tolist() == [1, -1, 0]
    assert ages.tolist() == [[-1, 1], [0, 0], [1, 1]]
    assert embeddings.argmax(1).tolist() == [0, 1, 2]


def test_json_values_keep_types():
    table = write_dataset('list.jsonl', file_name=TARGET_PATHS, date=['2024-01-02'] * 3, created_at=[1700000000] * 3)
    assert read_source(table).table.iloc[0].tolist() == [TARGET_PATHS[0], '2024-01-02', 1700000000]


def test_invalid_json_line_raises_with_line_number():
    table = write_dataset('list.jsonl', file_name=TARGET_PATHS)
    table.write_text('{"file_name": "t/000.png"}\n\n{broken')
    with pytest.raises(ValueError, match='not JSON Lines: line 3'): read_source(table)


def test_csv_numbers_round_trip():
    values = np.random.default_rng(0).normal(size=(200, 2)) * [1e-9, 1e9]
    pd.DataFrame(values, columns=['a', 'b']).to_csv('numbers.csv', index=False)
    assert (read_array('numbers.csv').to_numpy() == values).all()
