"A user's file is never replaced or removed, and a managed file only with `overwrite`."
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fastai.data.transforms import get_image_files
from helpers import (
    COMMAND,
    get_max_error,
    make_images,
    make_small_learner,
    make_unet2d,
    make_unet_sampler,
    run_failing,
    save_images,
)
from PIL import Image

import fastdiffusion.all as fd
from fastdiffusion.cli import main, runs, train
from fastdiffusion.cli.parser import build_parser
from fastdiffusion.data.files import list_image_files
from fastdiffusion.data.sources import read_source
from fastdiffusion.io.writing import OutputDirectory
from fastdiffusion.models.adapters import compute_fingerprint

FORMAT_1_OUTPUTS = Path(__file__).parent.parent / 'format1_outputs'  # have no manifest; never regenerate them
TRAIN = 'train data --epochs 1 --out o'


def run_command(line): return main(line.split())
def list_visible(directory): return sorted(file.name for file in Path(directory).glob('[!.]*'))


def read_files(directory):
    return {str(file): file.read_bytes() for file in Path(directory).rglob('*') if file.is_file()}


def create_user_file(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(('png', 'gif')): Image.new('RGB', (600, 400), 'teal').save(name)
    else: Path(name).write_text('user')
    return Path(name).read_bytes()


@pytest.fixture(autouse=True)
def create_inputs(isolate_test, monkeypatch):
    save_images(make_images(8), Path('data'))
    make_unet_sampler().save_pretrained('model')
    monkeypatch.setattr('fastdiffusion.evaluation.metrics._load_extractor', lambda name: torch.nn.Flatten())


def save_unet2d(): fd.Diffusion_P_Sampler(make_unet2d(), space=fd.Space(), shape=(1, 8, 8)).save_pretrained('unet2d')


@pytest.mark.parametrize('flag', ['', '--overwrite'])
@pytest.mark.parametrize('line, name', [
    *[(TRAIN, name) for name in ('loss.png', 'samples.png', 'model.safetensors', 'checkpoints/step-000000001.pt')],
    *[('sample model --n 2 --gif --out o', name) for name in ('00001.png', 'grid.png', 'trajectory.gif')],
    ('edit model data --out o', '00007.png'), ('calibrate model --steps 2 --out o', 'calibration.safetensors'),
    ('eval data data --nearest o/near.png', 'near.png'), ('export unet2d --out o', 'unet/weights.bin'),
    ('export unet2d --out o', 'model_index.json'), ('export unet2d --out o', 'scheduler')])
def test_conflicting_user_file_raises_before_any_output(capsys, line, name, flag):
    if 'unet2d' in line: save_unet2d()
    create_user_file(f'o/{name}')
    before = read_files('o')
    error = run_failing(f'{line} {flag}')
    assert 'did not write' in error
    assert name.split('/')[-1] in error
    assert read_files('o') == before
    assert not capsys.readouterr().out


@pytest.mark.parametrize('line, names', [
    (TRAIN, ['checkpoints/best.pt', 'checkpoints/step-5.pt', 'checkpoints/old/step-000000001.pt', 'notes.txt']),
    ('sample model --n 2 --out o', ['00002.png', 'trajectory.gif', 'cat.png'])])
def test_overwrite_keeps_unrelated_user_files(line, names):
    user_files = {name: create_user_file(f'o/{name}') for name in names}
    assert run_command(line) == 0
    assert run_command(f'{line} --overwrite') == 0
    assert {name: Path('o', name).read_bytes() for name in names} == user_files


def test_edited_or_symlinked_sample_is_not_managed():
    assert run_command('sample model --n 4 --out o') == 0
    edited = create_user_file('o/00003.png')
    assert '00003.png, which fastdiffusion did not write' in run_failing('sample model --n 4 --out o --overwrite')
    assert run_command('sample model --n 2 --out o --overwrite') == 0
    assert list_visible('o') == ['00000.png', '00001.png', '00003.png', 'grid.png']
    assert Path('o/00003.png').read_bytes() == edited
    Path('o/00002.png').symlink_to('nowhere')
    assert '00002.png, which fastdiffusion did not write' in run_failing('sample model --n 3 --out o --overwrite')


def test_invalid_overwrite_keeps_earlier_result():
    assert run_command('sample model --n 20 --gif --steps 2 --out o') == 0
    before = read_files('o')
    assert 'from 1 to 1000' in run_failing('sample model --n 5 --steps 5000 --out o --overwrite')
    assert read_files('o') == before


def test_overwrite_removes_stale_files():
    assert run_command('sample model --n 20 --gif --steps 2 --out o') == 0
    assert run_command('sample model --n 5 --steps 2 --out o --overwrite') == 0
    assert len(list_visible('o')) == 5 + 1
    assert run_command('edit model o --out edited') == 0
    assert len(list_visible('edited')) == 5 + 1
    assert run_command('edit model o/00004.png --out o --overwrite') == 0
    assert list_visible('o') == ['00000.png', 'grid.png']


@pytest.mark.parametrize('line, failing_name', [
    *[('sample model --n 5 --bs 2 --gif', name) for name in ('00000.png', '00004.png', 'grid.png', 'trajectory.gif')],
    ('sample table --n 5', 'samples.csv'), ('edit model data', '00003.png'),
    ('train data --epochs 1', 'model.safetensors'), ('calibrate model --steps 2', 'fastdiffusion.json')])
def test_failed_overwrite_keeps_earlier_result(monkeypatch, line, failing_name):
    def open_on_full_disk(file, *args):
        if Path(file).name == failing_name: raise OSError(errno.ENOSPC, 'No space left on device')
        return open(file, *args)
    if 'table' in line:
        fd.diffusion_learner(fd.DiffusionDataLoaders.from_tensors(torch.randn(8, 2))).save_pretrained('table')
    read_results = lambda: {name: Path('o', name).read_bytes() for name in list_visible('o')
                            if name not in ('checkpoints', 'preview.png')}
    assert run_command(f'{line} --out o') == 0
    before = read_results()
    monkeypatch.setattr('fastdiffusion.io.writing.open', open_on_full_disk, raising=False)
    assert 'No space left' in run_failing(f'{line} --out o --seed 1 --overwrite')
    assert read_results() == before
    assert not list(Path('o').glob('.fastdiffusion-draft*'))


def test_save_writes_no_image_but_samples():
    make_unet_sampler().sample(3, steps=2).save('train/rare')
    assert sorted(file.name for file in get_image_files('train')) == ['00000.png', '00001.png', '00002.png']


@pytest.mark.parametrize('name, save', [
    ('o/model.safetensors', lambda: make_unet_sampler().save_pretrained('o', overwrite=True)),
    ('a.gif', lambda: fd.save_gif(make_unet_sampler().trajectory(1, frames=2), 'a.gif', overwrite=True)),
    ('p/epoch-0000.png', lambda: make_small_learner().fit(1, cbs=fd.SavePreviews('p')))])
def test_saving_method_raises_on_user_file(name, save):
    content = create_user_file(name)
    with pytest.raises(FileExistsError, match='did not write'): save()
    assert Path(name).read_bytes() == content


def test_save_gif_replaces_only_with_overwrite():
    frames = make_unet_sampler().trajectory(1, frames=2)
    fd.save_gif(frames, 'b.gif')
    with pytest.raises(FileExistsError, match='overwrite=True'): fd.save_gif(frames, 'b.gif')
    fd.save_gif(frames, 'b.gif', overwrite=True)


@pytest.mark.parametrize('line, name', [
    ('train data --epochs 1 --out old/trained', 'loss.png'), ('export unet2d --out old/pipeline', 'model_index.json'),
    ('sample model --n 2 --gif --out old/samples', 'trajectory.gif'),
    ('eval data data --nearest old/nearest.png', 'nearest.png')])
def test_unlisted_outputs_are_never_overwritten(line, name):
    save_unet2d()
    shutil.copytree(FORMAT_1_OUTPUTS, 'old')
    before = read_files('old')
    error = run_failing(f'{line} --overwrite')
    assert name in error
    assert 'did not write' in error
    assert read_files('old') == before


def test_unlisted_images_are_data():
    shutil.copytree(FORMAT_1_OUTPUTS / 'samples', 'data/old')
    assert len(list_image_files('data')) == 8 + 7


def test_unlisted_model_can_be_calibrated():
    shutil.copytree(FORMAT_1_OUTPUTS / 'trained', 'old')
    before = read_files('old')
    assert run_command('calibrate old --steps 2') == 0
    assert [name for name, data in before.items() if Path(name).read_bytes() != data] == ['old/calibration.safetensors']


def test_unlisted_model_counts_as_finished_run(capsys):
    shutil.copytree(FORMAT_1_OUTPUTS / 'trained', 'o')
    assert run_command(f'{TRAIN} --resume') == 0
    assert 'has finished' in capsys.readouterr().out


def test_unlisted_model_trains_further_and_keeps_its_images():
    shutil.copytree(FORMAT_1_OUTPUTS / 'trained', 'o')
    before = read_files('o')
    with pytest.warns(UserWarning, match='loss.png, which fastdiffusion did not'):
        assert run_command(f'{TRAIN} --more') == 0
    changed = [name for name, data in sorted(before.items()) if Path(name).read_bytes() != data]
    assert changed == ['o/fastdiffusion.json', 'o/model.safetensors']


@pytest.mark.filterwarnings('ignore:Skipped 3 files')
def test_managed_images_are_excluded_from_data(image_directory):
    shutil.copytree(image_directory, 'd')
    before = read_source('d', labels=True)
    assert run_command('train d --labels --epochs 1 --out d/model') == 0
    assert run_command('sample d/model --n 3 --gif --out d/cat') == 0
    assert run_command('eval d/dog d --nearest d/near.png') == 0
    with pytest.warns(UserWarning, match='3 .png samples'): after = read_source('d', labels=True)
    assert (after.x == before.x).all()
    assert after.labels == before.labels


def test_locked_directory_raises():
    with subprocess.Popen([*COMMAND, *'train data --seconds 600 --out o'.split()], stdout=subprocess.PIPE) as first:
        try:
            assert b'Training on' in first.stdout.readline()
            with pytest.raises(FileExistsError, match='in use'):
                make_unet_sampler().save_pretrained('o', overwrite=True)
            args = build_parser().parse_args('train nowhere --out o --overwrite'.split())
            with pytest.raises(FileExistsError, match='in use'): train.run(args)
        finally: first.kill()
    assert run_command(f'{TRAIN} --overwrite') == 0  # the lock was released when its process died


def test_failed_fit_releases_lock():
    with pytest.raises(FloatingPointError): make_small_learner().fit(3, 1e30, cbs=fd.Checkpoint('saves'))
    code = "import filelock; filelock.FileLock('saves/.fastdiffusion-lock', timeout=0).acquire()"
    subprocess.run([sys.executable, '-c', code], check=True)


@pytest.mark.parametrize('interrupted_function', ['_build_learner', '_generate_final_samples'])
@pytest.mark.parametrize('earlier_run', ['finished', 'unfinished'])
@pytest.mark.parametrize('flags', ['--resume', '--overwrite --resume'])
def test_resuming_interrupted_overwrite_trains_new_model(monkeypatch, capsys, interrupted_function, earlier_run, flags):
    def run_interrupted(line, function_name):
        def interrupt(*_): raise KeyboardInterrupt
        with monkeypatch.context() as patched:
            patched.setattr(runs if hasattr(runs, function_name) else train, function_name, interrupt)
            assert run_command(line) == 130
            assert '--resume' in capsys.readouterr().err
    save_images(make_images(8, 3), Path('new'))
    if earlier_run == 'finished': assert run_command(TRAIN) == 0
    else: run_interrupted(TRAIN, '_encode_loss_plot')
    run_interrupted('train new --epochs 1 --out o --overwrite', interrupted_function)
    line = f'train new --epochs 1 --out o {flags}'
    assert run_command(line) == 0
    assert fd.load_sampler('o').shape == (3, 8, 8)
    assert run_command(line) == 0
    assert 'has finished' in capsys.readouterr().out
    assert 'already holds a model' in run_failing(f'{TRAIN} --resume')  # the model is another command's


@pytest.mark.parametrize('rename_count', range(5))
@pytest.mark.parametrize('has_old_model', [False, True])
def test_model_is_published_atomically(monkeypatch, rename_count, has_old_model):
    sampler, directory = make_unet_sampler(3), 'model' if has_old_model else 'o'
    allowed_renames, replace = iter(range(rename_count)), os.replace

    def replace_or_interrupt(*paths):
        if next(allowed_renames, None) is None: raise KeyboardInterrupt
        replace(*paths)
    expected = compute_fingerprint(sampler.model if rename_count else fd.load_sampler('model').model)
    with monkeypatch.context() as patched:
        patched.setattr(os, 'replace', replace_or_interrupt)
        try: sampler.save_pretrained(directory, overwrite=True)
        except KeyboardInterrupt: assert rename_count < 4
    if not rename_count and not has_old_model: assert list_visible(directory) == []
    else: assert compute_fingerprint(fd.load_sampler(directory).model) == expected
    sampler.save_pretrained(directory, overwrite=True)
    assert len(os.listdir(directory)) == 4
    assert get_max_error(fd.load_sampler(directory).model.stem.weight, sampler.model.stem.weight) == 0


def test_user_file_created_during_run_is_not_replaced():
    with OutputDirectory('o', r'a\.txt', 'a note', overwrite=True) as output:
        content = create_user_file('o/a.txt')
        with pytest.raises(FileExistsError): output.publish({'a.txt': b'managed'})
    assert Path('o/a.txt').read_bytes() == content
