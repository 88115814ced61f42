"The previews of `train`: their time budget, and that their failure does not lose the model."
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from helpers import get_max_error, make_images, make_small_learner, save_images

import fastdiffusion.all as fd
from fastdiffusion.cli import main, runs


def test_tags_as_text_and_empty_labels_train_and_sample(recwarn):
    table = pd.DataFrame(dict(file_name=[f'{index:03d}.png' for index in range(8)], label=['a', 'b', '', 'a'] * 2,
                              tags=['red, round', 'blue, ;d', 'red', ''] * 2))
    table.to_csv(save_images(make_images(8), Path('data')) / 'metadata.csv', index=False)
    assert main('train data --out model --epochs 2 --labels --condition tags=tags'.split()) == 0
    assert Path('model/samples.png').exists()
    assert not [each for each in recwarn if 'failed' in str(each.message)]
    assert main(['sample', 'model', '--out=new', '--n=1', '--steps=2', '--given=tags=red, ;d']) == 0
    expected = fd.load_sampler('model').sample(1, tags=['red', ';d'], steps=2, seed=0)
    assert get_max_error(fd.load_pixels('new/00000.png'), expected[0]) == 0


@pytest.mark.parametrize('function_name', ['_generate_final_samples', '_encode_loss_plot', 'copied_share'])
def test_preview_failure_leaves_finished_run(monkeypatch, capsys, function_name):
    def raise_error(*_): raise RuntimeError('no preview')
    monkeypatch.setattr(runs, function_name, raise_error)
    save_images(make_images(4), Path('data'))
    command = 'train data --out model --epochs 1'.split()
    with pytest.warns(UserWarning, match='preview failed with RuntimeError: no preview'): assert main(command) == 0
    assert fd.load_sampler('model').sample(1, steps=2).shape == (1, 1, 8, 8)
    assert not Path('model/checkpoints').exists()
    assert main([*command, '--resume']) == 0
    assert 'has finished training' in capsys.readouterr().out


@pytest.mark.parametrize('seconds, expected_count', [(1, 1), (12, 5), (100, 16)])
def test_final_samples_respect_time_budget(monkeypatch, seconds, expected_count):
    "On a mock clock, where each network evaluation takes 0.1 s per image."
    learn, clock, sample = make_small_learner(labels=[0,
                                                      1] * 32), SimpleNamespace(now=0.), fd.Diffusion_P_Sampler.sample
    def sample_and_advance_clock(self, n, steps=20, **options):
        clock.now += n * steps / 10
        return sample(self, n, steps=steps, **options)
    monkeypatch.setattr(fd.Diffusion_P_Sampler, 'sample', sample_and_advance_clock)
    monkeypatch.setattr(runs, 'time', SimpleNamespace(monotonic=lambda: clock.now))
    assert len(runs._generate_final_samples(learn, 0, seconds)) == expected_count
    assert clock.now < seconds + .2
