"Training, resuming, sampling and distillation in two processes."
import os
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import COMMAND, ON_CPU, TORCHRUN, get_max_error, make_images, make_unet_sampler

import fastdiffusion.all as fd

TESTS_DIRECTORY = Path(__file__).parent.parent


@pytest.fixture(scope='module')
def reports(tmp_path_factory, image_directory):
    "The results that each rank of `two_processes.py` saves."
    directory = tmp_path_factory.mktemp('ranks')
    python_path = os.pathsep.join(filter(None, [str(TESTS_DIRECTORY), os.environ.get('PYTHONPATH')]))  # for `helpers`
    subprocess.run([*TORCHRUN, TESTS_DIRECTORY / 'training/two_processes.py', image_directory], cwd=directory,
                   check=True,
                   env=ON_CPU | dict(ACCELERATE_MIXED_PRECISION='bf16', PYTHONPATH=python_path), timeout=300)
    return [torch.load(directory / f'rank{rank}.pt') for rank in range(2)]


@pytest.mark.parametrize('run', ['uninterrupted', 'resumed', 'timed', 'stock'])
def test_ranks_end_with_same_weights(reports, run):
    assert reports[0][run] == reports[1][run]


def test_distributed_run_resumes_exactly(reports):
    assert reports[0]['uninterrupted'] == reports[0]['resumed']


def test_ranks_get_different_images_and_noise(reports):
    first, second = reports
    assert get_max_error(first['noise'], second['noise']) > 1
    assert not set(first['images']) & set(second['images'])


def test_learner_dtype_overrides_accelerate_configuration(reports):
    assert reports[0]['dtypes'] == {torch.float32}


def test_only_rank_zero_writes_checkpoints(reports):
    assert reports[0]['write_count'] > 0 == reports[1]['write_count']


def test_train_command_under_torchrun():
    subprocess.run([*TORCHRUN, '-m', 'fastdiffusion', 'train', '--seconds', '1', '--out', 'trained'], env=ON_CPU,
                   check=True, timeout=300)
    assert fd.load_sampler('trained').shape == (1, 8, 8)


def test_sample_command_under_torchrun_matches_one_process(tmp_path):
    make_unet_sampler().save_pretrained('model')
    sample = ['sample', 'model', '--count', '100', '--bs', '8', '--steps', '3', '--out']
    subprocess.run([*TORCHRUN, '-m', 'fastdiffusion', *sample, 'two'], env=ON_CPU, check=True, timeout=300)
    subprocess.run([*COMMAND, *sample, 'one'], env=ON_CPU, check=True)
    one, two = ({file.name: file.read_bytes() for file in (tmp_path / name).glob('*.png')} for name in ('one', 'two'))
    assert len(one) == 101
    assert one == two


# A thread of the process group that is running at interpreter exit can abort the process.
MAIN_THEN_CHECK_THREADS = '''
import pathlib, sys
from fastdiffusion.cli import main
assert main(sys.argv[1:]) == 0
assert not [file for file in pathlib.Path('/proc/self/task').glob('*/comm') if 'gloo' in file.read_text()]
'''


def test_distill_command_under_torchrun_stops_its_process_group():
    Path('script.py').write_text(MAIN_THEN_CHECK_THREADS)
    fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(make_images(40, 1, 16, 16))).save_pretrained('model')
    command = 'distill model --out fast --steps 2 --seconds 2'.split()
    subprocess.run([*TORCHRUN, 'script.py', *command], env=ON_CPU, check=True, timeout=300)
    assert fd.load_sampler('fast').sample(1).shape == (1, 1, 16, 16)
