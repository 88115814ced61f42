"CSV files and DataFrames that list images."
import pandas as pd
import pytest
import torch
from helpers import get_max_error, make_images, save_images

import fastdiffusion.all as fd
from fastdiffusion.data.sources import read_source


@pytest.mark.parametrize('text', [
    'path,label\nd/000.png,007\nd/001.png,"a, b"\n',
    '\ufeffLabel;File\r\n007;d\\000.png\r\na, b;d\\001.png\r\n;\r\n',
    'Export of today\n\nid\tfile\tclass\n1\td/000.png\t007\n\n2\td/001.png \t a, b\n',
    'd/000.png,007,\nd/001.png,"a, b",',
    'sep=;\npath;label\nd/000.png;007\nd/001.png;"a, b"'],
    ids=['comma', 'bom_and_backslashes', 'title_and_tabs', 'no_header', 'sep_line'])
def test_spreadsheet_csv_dialects_are_parsed(tmp_path, text):
    save_images(make_images(2), tmp_path / 'd')
    (tmp_path / 'list.csv').write_bytes(text.encode())
    images = read_source(tmp_path / 'list.csv', labels=True)
    assert images.labels == ['007', 'a, b']
    assert get_max_error(torch.tensor(images.x), make_images(2)) == 0


@pytest.mark.parametrize('data, message', [
    (b'f,a,b\n000.png,x,y', 'which column'), ('000.png,é'.encode('cp1252'), 'not UTF-8'),
    (b'f,l\n000.png,x\n,y', 'Row 3'), (b'', 'no column'), (b'f,l\n000.png,x\nmissing.png,y', 'missing.png'),
    (b'f,label\n000.png,a,b', 'quote labels')])
def test_invalid_csv_raises_with_cause(tmp_path, data, message):
    save_images(make_images(1), tmp_path)
    (tmp_path / 'list.csv').write_bytes(data)
    with pytest.raises(ValueError, match=message): read_source('list.csv', labels=True)


def test_from_df_reads_named_label_column(tmp_path):
    save_images(make_images(2), tmp_path)
    df = pd.DataFrame(dict(age=[3, 4], file=['000.png', '001.png'], kind=['dog', 'cat']))
    dataset = fd.DiffusionDataLoaders.from_df(df, tmp_path, labels='kind').train_ds
    assert [dataset.vocab[index] for index in dataset.cond] == ['dog', 'cat']
