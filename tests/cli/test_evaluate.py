"`eval`: the protocol, and the conditions that samples are drawn with."
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import torch
from helpers import make_images, make_unet_sampler, save_images

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.learner import protocol


@pytest.fixture
def requests(monkeypatch):
    "The keywords of each call of `sample`, which returns random images. Features are pooled pixels."
    requests = []

    def sample(self, n, **options):
        requests.append(options | dict(n=n))
        return make_images(n, seed=len(requests))
    monkeypatch.setattr(fd.Diffusion_P_Sampler, 'sample', sample)
    monkeypatch.setattr('fastdiffusion.evaluation.metrics._load_extractor', lambda name: torch.nn.AdaptiveAvgPool2d(2))
    return requests


def test_streamed_frechet_distance_matches_scipy(monkeypatch):
    monkeypatch.setattr(protocol, 'MAX_PAIRWISE_ROWS', 25)
    monkeypatch.setattr(protocol, 'CHUNK_SIZE', 16)
    real, fake, pool = make_images(90), make_images(70, seed=1) // 2, torch.nn.AdaptiveAvgPool2d(2)
    a, b = (pool(each / 255).flatten(1).double().numpy() for each in (real, fake))
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    expected = ((a.mean(0) - b.mean(0))**2).sum() + np.trace(cov_a + cov_b - 2 * scipy.linalg.sqrtm(cov_a @ cov_b).real)
    quality = protocol.compare_batches(real, fake.split(16), pool)
    assert quality.frechet == pytest.approx(expected)
    assert (quality.n_real, quality.n_fake) == (90, 70)
    assert len(protocol.FeatureStatistics(real.split(16), pool, 8).rows) == 25


def test_paper_protocol_uses_50000_samples_and_all_real_images(requests, monkeypatch, capsys):
    monkeypatch.setattr(protocol, 'MAX_PAIRWISE_ROWS', 100)
    make_unet_sampler(labels=['0', '1']).save_pretrained('model')
    np.savez('real.npz', x=make_images(12_500).numpy(), y=np.arange(12_500) // 10_000)
    assert main('eval model real.npz --protocol paper'.split()) == 0
    out = capsys.readouterr().out
    assert 'inception features, 50000 generated and 12500 real' in out
    assert 'label as in the data' in out
    assert Counter(str(label) for each in requests for label in each['label']) == {'0': 40_000, '1': 10_000}
    assert max(each['n'] for each in requests) == 1000
    assert len({each['seed'] for each in requests}) == 50


def test_conditions_come_from_metadata_rows_or_training_counts(requests, capsys):
    conditions = dict(label=fd.LabelCond(list('abbb')).fitted(), age=fd.VectorCond([1, 9]).fitted(),
                      tags=fd.TagsCond(['x', 'y']).fitted())
    network = fd.Unet(8, 1, (1,), n_classes=2, features=5)
    fd.Diffusion_P_Sampler(network, space=fd.Space(), shape=(1, 8, 8), conditions=conditions).save_pretrained('model')
    save_images(make_images(4), Path('data'))
    assert main('eval model data --n 8'.split()) == 0
    assert 'age omitted' in capsys.readouterr().out
    assert Counter(requests[0]['label']) == dict(a=2, b=6)
    rows = [dict(file_name=f'{index:03d}.png', age=index, label='aaab'[index]) for index in range(4)]
    Path('data/metadata.jsonl').write_text('\n'.join(map(json.dumps, rows)))
    assert main('eval model data --n 8 --given tags=x'.split()) == 0
    assert 'label as in the data, age as in the data, tags as given' in capsys.readouterr().out
    pairs = zip(map(int, requests[1]['age']), requests[1]['label'], strict=True)
    assert sorted(pairs) == sorted([*enumerate('aaab')] * 2)


def test_captions_come_from_data(requests, capsys):
    text = fd.TextCond(encoder='me/encoder', mean=[0.], checksum='0')
    network = fd.Unet(8, 1, (1,), features=2)
    fd.Diffusion_P_Sampler(network, space=fd.Space(), shape=(1, 8, 8), conditions=dict(text=text)).save_pretrained('m')
    save_images(make_images(4), Path('data'))
    assert main('eval m data --n 4'.split()) == 0
    assert 'text omitted' in capsys.readouterr().out
    for index, caption in enumerate('abcd'): Path(f'data/{index:03d}.txt').write_text(caption)
    assert main('eval m data --n 4'.split()) == 0
    assert sorted(requests[1]['text']) == list('abcd')


def test_table_conditions_come_from_columns(capsys):
    table = pd.DataFrame(dict(x=np.arange(8.), y=np.arange(8.) % 3, group=list('aabbbbbb')))
    table.to_csv('table.csv', index=False)
    dls = fd.DiffusionDataLoaders.from_tensors(table, conds=dict(group=fd.LabelCond('group', dropout=0)))
    fd.diffusion_learner(dls).save_pretrained('model')
    assert main('eval model table.csv --n 16 --steps 2'.split()) == 0
    assert '16 generated and 8 real samples; group as in the data' in capsys.readouterr().out
