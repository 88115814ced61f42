"The commands, on invalid input."
import re
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, make_images, make_unet_sampler, run_failing, run_python, save_images
from PIL import Image

import fastdiffusion.all as fd
from fastdiffusion.cli import main, train
from fastdiffusion.cli.parser import build_parser


@pytest.mark.parametrize('command_line, message', [
    ('train nowhere --out o', 'nowhere does not exist'),
    ('train empty --out o', 'no images'),
    ('train --size 0 --out o', 'size must be'),
    ('train --out model', 'already holds a model'),
    ('train --out o --lr 1e30 --epochs 2', 'not finite at step'),
    ('train --out o --schedule flow --target eps', "use the 'v'"),
    ('train --out data/000.png', 'File exists'),
    ('train data --labels --out o', 'subdirectories'),
    ('train data --out o --no-pixels', 'describe an array'),
    ('train --out o --model model --target v', '--target does nothing'),
    ('sample nowhere --out o', 'no directory nowhere'),
    ('sample empty --out o', 'not a model'),
    ('sample model --out o --label x', 'without labels'),
    ('sample model --out o --steps 2000', 'from 1 to 1000'),
    ('sample model --out o --n 99999999999', 'must be from 1'),
    ('sample model --out o --size 0', 'above 0'),
    ('sample model --out o --guide model', 'without guidance'),
    ('sample model --out o --guidance-interval 1 2', 'without guidance'),
    ('export model --out o', 'not a UNet2DModel'),
    ('eval data data --steps 3', '--steps does nothing'),
    ('eval model data --size 9', '--size does nothing'),
    ('eval data data --nearest a.txt', 'has no image suffix'),
    ('calibrate model --steps 2 --overwrite', '--overwrite does nothing')])
def test_invalid_input_prints_one_line_and_keeps_model(capsys, command_line, message):
    Path('empty').mkdir()
    save_images(make_images(2, 1, 9, 9), Path('data'))
    make_unet_sampler().save_pretrained('model')
    weights = Path('model/model.safetensors').read_bytes()
    assert main(command_line.split()) == 1
    error, = capsys.readouterr().err.splitlines()
    assert error.startswith('fastdiffusion: error: ')
    assert 'Exception' not in error
    assert message in error
    assert Path('model/model.safetensors').read_bytes() == weights


@pytest.mark.parametrize('command_line, message', [
    ('train --out o --size 4096', 'at 4096x4096 needs about'), ('train --out o --bs 1000000', 'needs about'),
    ('edit model a.png a.png --out o --interpolate 9000000', 'needs about'),
    ('edit model a.png a.png --out o --interpolate 1000000000', 'must be from 1 to')])
def test_request_above_memory_limit_fails_early(monkeypatch, command_line, message):
    monkeypatch.setattr('fastdiffusion.utils.devices.get_free_memory', lambda device: 6 * 2**30)
    if '--size' in command_line: monkeypatch.setattr(train, 'DiffusionDataLoaders', None)  # no data may be read
    make_unet_sampler().save_pretrained('model')
    Image.new('L', (8, 8)).save('a.png')
    assert message in run_failing(command_line)


@pytest.mark.parametrize('option, message', [
    ('--seconds=-1', '--seconds: must be above 0'), ('--size=big', "--size: must be N or HxW, got 'big'"),
    ('--condition=age', "--condition: must be NAME=VALUE, got 'age'")])
def test_usage_error_exits_with_status_2(option, message):
    process = subprocess.run([*COMMAND, 'train', '--out', 'o', option], capture_output=True, text=True)
    assert process.returncode == 2
    assert message in process.stderr


def test_parser_does_not_import_torch():
    code = 'import sys, fastdiffusion.cli as cli; cli.build_parser(); print("torch" in sys.modules)'
    assert run_python(code).strip() == 'False'


def test_flags_mentioned_in_messages_exist():
    commands = build_parser()._subparsers._group_actions[0].choices.values()
    flags = {flag for command in commands for flag in command._option_string_actions}
    source = ''.join(file.read_text() for file in Path(fd.__file__).parent.rglob('*.py'))
    mentioned = set(re.findall(r'(?<![-\w])--[a-z][a-z-]+', source))
    assert len(mentioned) > 20
    assert mentioned <= flags
