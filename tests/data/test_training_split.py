"Only the training split of a data set is read."
import io
from pathlib import Path

import pandas as pd
import pytest
from fastai.vision.all import GrandparentSplitter
from helpers import make_images, run_failing, save_images
from PIL import Image

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.data.sources import read_source
from fastdiffusion.data.tables import ColumnRequest


def write_parquets(paths):
    "For each of `paths`, a file of two images whose pixels are its index."
    for index, path in enumerate(paths.split()):
        Image.new('L', (4, 4), 10 + index).save(stream := io.BytesIO(), 'png')
        (file := Path('root', f'{path}.parquet')).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(dict(image=[dict(bytes=stream.getvalue(), path=None)] * 2)).to_parquet(file)


def read_indices(source='root', **options): return (read_source(source, **options).x[::2, 0, 0, 0] - 10).tolist()


@pytest.mark.parametrize('paths, expected', [
    ('training_data/train-0 training_data/train-1 training_data/test-0', [0, 1]),
    ('data/train-00000-of-00001-ab12 data/validation-00000-of-00001 data/unlabeled-00000-of-00001', [0]),
    ('train/0000 test/0000', [0]), ('default/train/0000 default/test/0000 large/train/0000', [0]),
    ('data/train-0 extra/train-0', [0]), ('constraints test', [0]), ('pets_train pets_val', [0])])
def test_other_parquet_splits_are_skipped_with_warning(paths, expected):
    write_parquets(paths)
    skipped = len(paths.split()) - len(expected)
    with pytest.warns(UserWarning, match=f'Skipped {2 * skipped} rows in {skipped} Parquet files'):
        assert read_indices() == expected
    assert sorted(read_indices(all_splits=True)) == list(range(len(paths.split())))


@pytest.mark.parametrize('paths', ['part-0 part-1', 'test-0 test-1', 'cats/train-0 cats/train-1'])
def test_single_parquet_split_is_read_completely(paths, recwarn):
    write_parquets(paths)
    assert read_indices() == [0, 1]
    assert not recwarn


@pytest.mark.parametrize('paths, message', [('cats/train-0 dogs/train-0', 'several configs.*cats, dogs'),
                                            ('test-0 validation-0', 'several splits.*test, validation')])
def test_parquet_files_without_default_raise(paths, message):
    write_parquets(paths)
    with pytest.raises(ValueError, match=message): read_source('root')


@pytest.mark.parametrize('training, held_out', [
    ('train', 'test'), ('train/cat train/dog', 'valid/cat test/cat'), ('images/train2017', 'images/val2017'),
    ('seg_train', 'seg_test'), ('cat/train', 'cat/test dog/test'), ('Training_set', 'Test_set'),
    ('bullet_train test_tube train', ''), ('test', ''), ('constraint contest', '')])
def test_other_split_directories_are_skipped_with_warning(training, held_out, recwarn):
    training, held_out = training.split(), held_out.split()
    for directory in training + held_out: save_images(make_images(1), Path('root', directory))
    assert [file.parent for file in read_source('root').files] == [Path('root', name) for name in training]
    expected = [f'Skipped {len(held_out)} of {len(training + held_out)} images in root'] if held_out else []
    assert [str(warning.message).partition(',')[0] for warning in recwarn] == expected


@pytest.mark.filterwarnings('ignore:Skipped 1 of 2 images')
def test_metadata_rows_of_other_splits_are_dropped():
    for split in 'train', 'test': save_images(make_images(1), Path('root', split))
    Path('root/metadata.csv').write_text('file_name,label,text\ntest/000.png,a,x\ntrain/000.png,b,y')
    assert read_source('root', labels=True).labels == ['b']
    assert read_source('root', request=ColumnRequest(captions=True)).table.text.tolist() == ['y']


@pytest.fixture
def split_directory():
    save_images(make_images(3), Path('root/train/cat')), save_images(make_images(2), Path('root/valid/cat'))


@pytest.mark.parametrize('method_name', ['from_folder', 'from_source'])
def test_splitter_receives_all_splits(split_directory, method_name):
    dls = getattr(fd.DiffusionDataLoaders, method_name)('root', splitter=GrandparentSplitter())
    assert (len(dls.train_ds), len(dls.valid_ds)) == (3, 2)


def test_all_splits_flag_reads_all_splits(split_directory, capsys):
    assert main('train root --out model --epochs 1 --all-splits'.split()) == 0
    assert '(5 + ' in capsys.readouterr().out


def test_all_splits_flag_fails_for_named_data_set():
    assert 'applies to a' in run_failing('train digits --out model --all-splits')
