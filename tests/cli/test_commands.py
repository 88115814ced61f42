"The commands, on valid input."
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    COMMAND,
    get_max_error,
    make_images,
    make_unet2d,
    make_unet_sampler,
    read_image,
    run_failing,
    save_images,
)
from PIL import Image

import fastdiffusion.all as fd
from fastdiffusion.cli import main

IMAGES = make_images(4, 1, 12, 10)


def run_command(command_line): assert main(command_line.split()) == 0


@pytest.fixture(scope='module')
def trained_directory(tmp_path_factory):
    "A directory with `IMAGES` in `data/a` and `data/b`, and a `model` that `train` fitted to them."
    directory = tmp_path_factory.mktemp('trained')
    for label in 'a', 'b': save_images(IMAGES, directory / 'data' / label)
    run_command(f'train {directory}/data --out {directory}/model --epochs 2 --labels')
    return directory


def test_train_writes_model_and_previews(trained_directory):
    assert {file.name for file in trained_directory.glob('model/[!.]*')} == {
        'fastdiffusion.json', 'model.safetensors', 'calibration.safetensors', 'samples.png', 'loss.png'}


def test_sample_matches_python_api(trained_directory):
    run_command(f'sample {trained_directory}/model --out new --n 3 --label b --guidance 2 --steps 4 --seed 5 --gif')
    assert (read_image('new/00002.png').mode, read_image('new/grid.png').mode) == ('L', 'L')
    expected = fd.load_sampler(trained_directory / 'model').sample(3, label='b', guidance=2, steps=4, seed=5)
    assert get_max_error(fd.load_pixels('new/00002.png'), expected[2]) == 0


def test_edit_mask_preserves_unmasked_pixels(trained_directory):
    Image.fromarray(np.tile(np.arange(10) > 4, (12, 1))).save('mask.png')
    run_command(f'edit {trained_directory}/model {trained_directory}/data/a/000.png --out new --mask mask.png')
    assert get_max_error(fd.load_pixels('new/00000.png')[..., :5], IMAGES[0, ..., :5]) == 0


def test_edit_strength_writes_one_image_per_input(trained_directory):
    run_command(f'edit {trained_directory}/model {trained_directory}/data/a --out new --strength .3')
    assert len(list(Path('new').glob('0*'))) == 4


def test_edit_interpolate_writes_requested_count(trained_directory):
    images = trained_directory / 'data' / 'a'
    run_command(f'edit {trained_directory}/model {images}/000.png {images}/001.png --out new --interpolate 5')
    assert len(list(Path('new').glob('0*'))) == 5


@pytest.mark.parametrize('command_line', ['sample model --n 2 --out new', 'edit model new/00001.png --out new'])
def test_replacing_images_requires_overwrite(command_line):
    make_unet_sampler().save_pretrained('model')
    run_command('sample model --n 2 --seed 1 --out new')
    original = Path('new/00000.png').read_bytes()
    assert '--overwrite' in run_failing(command_line)
    assert Path('new/00000.png').read_bytes() == original
    run_command(f'{command_line} --overwrite')
    assert Path('new/00000.png').read_bytes() != original


def test_lowres_model_upscales_conditioning_images():
    save_images(make_images(2, 1, 4, 4), Path('small'))
    run_command('train --out model --cond lowres --seconds .5')
    run_command('sample model --out large --cond small')
    assert read_image('large/00001.png').size == (8, 8)


def test_non_image_array_is_sampled_in_original_units():
    np.save('fields.npy', np.random.default_rng(0).normal(50, 9, (8, 2, 6, 6)))
    run_command('train fields.npy --out model --epochs 1')
    run_command('sample model --out new --n 1')
    assert 35 < np.load('new/00000.npy').mean() < 65


def test_table_trains_and_samples_to_csv_then_signals_replace_it():
    rng = np.random.default_rng(0)
    area = rng.normal(100, 20, 100)
    pd.DataFrame({'area': area, 'rate': rng.normal(.03, 1e-4, 100), 'rooms': (area // 25).astype(int),
                  'sold': area > 110, '=year': 2020.5, 'time': 1.8e9 + rng.normal(0, 3, 100),
                  'town': ['Ely', 'Rye'] * 50}).to_csv('houses.csv', sep=';', decimal=',')
    assert "not numeric: 'town'" in run_failing('train houses.csv --tensors --out model --epochs 2')
    run_command('train houses.csv --tensors --condition town=label --out model --epochs 2')
    run_command('train houses.csv --more --out model --epochs 1')
    run_command('sample model --n 300 --bs 100 --label Ely --out new')
    samples = pd.read_csv('new/samples.csv')
    assert samples.columns.tolist() == ['area', 'rate', 'rooms', 'sold', "'=year", 'time']
    assert samples.rooms.dtype == int
    assert np.allclose(samples, fd.load_sampler('model').sample(300, bs=100, label='Ely', seed=0), rtol=1e-12)

    np.save('signals.npy', rng.random((16, 2, 30)))
    run_command('train signals.npy --tensors --out signal_model --epochs 1')
    run_command('sample signal_model --n 2 --out new --overwrite')
    assert np.load('new/00001.npy').shape == (2, 30)
    assert not Path('new/samples.csv').exists()


@pytest.fixture
def exported_pipeline():
    "A UNet2DModel in `model`, exported to `pipeline`."
    fd.Diffusion_P_Sampler(make_unet2d(), space=fd.Space(), shape=(1, 8, 8)).save_pretrained('model')
    run_command('export model --out pipeline')


def test_replacing_export_requires_overwrite(exported_pipeline):
    assert 'pipeline already holds' in run_failing('export model --out pipeline')


def test_exported_pipeline_can_be_fine_tuned(exported_pipeline):
    run_command('train --model pipeline --out tuned --seconds .5')
    assert type(fd.load_sampler('tuned').model).__name__ == 'UNet2DModel'


@pytest.mark.download
def test_eval_of_identical_directories_is_perfect(capsys):
    save_images(make_images(8), Path('real'))
    run_command('eval real real')
    assert 'precision 1.000, recall 1.000 (dinov2 features, 8 generated and 8 real' in capsys.readouterr().out


@pytest.mark.download
def test_eval_of_model_writes_nearest_images(capsys):
    make_unet_sampler().save_pretrained('model')
    save_images(make_images(8), Path('real'))
    run_command('eval model real --n 6 --steps 2 --nearest nearest.png')
    assert '6 generated' in capsys.readouterr().out
    assert Path('nearest.png').exists()


def test_eval_keeps_size_of_large_images(capsys, monkeypatch):
    monkeypatch.setattr('fastdiffusion.evaluation.metrics._load_extractor', lambda name: torch.nn.AdaptiveAvgPool2d(2))
    save_images(make_images(4, 3, 256, 200), Path('large'))
    run_command('eval large large')
    assert 'images of 256x200' in capsys.readouterr().out


@pytest.fixture
def tensor_model():
    "A model of non-image tensors (1, 8, 8) in `model`."
    sampler, space = make_unet_sampler(), fd.Space(pixels=False)
    fd.Diffusion_P_Sampler(sampler.model, q=sampler.q, space=space, shape=(1, 8, 8)).save_pretrained('model')


def test_eval_compares_non_image_tensors(tensor_model, capsys):
    np.save('real.npy', np.random.default_rng(0).normal(size=(20, 1, 8, 8)))
    run_command('eval model real.npy --n 8')
    assert 'correlations off by' in capsys.readouterr().out


def test_mixing_images_and_non_image_tensors_fails(tensor_model):
    save_images(make_images(4), Path('images'))
    run_command('sample model --out tensors --n 4')
    assert '4 .npy' in run_failing('eval tensors images')
    assert 'must be in a .npy' in run_failing('eval model images')
    assert 'models non-image tensors' in run_failing('edit model images --out new')


def test_sample_in_new_process_matches_python_api():
    make_unet_sampler(3).save_pretrained('model')
    subprocess.run([*COMMAND, 'sample', 'model', '--out', 'new', '--n', '2'], check=True)
    assert get_max_error(fd.load_pixels('new/00001.png'), fd.load_sampler('model').sample(2, seed=0)[1]) <= 1
