"""Kills a training run at random moments and checks that it ends with the weights of one left alone.

Usage: python tests/stress_kills.py [KILLS]. A slow disk and a checkpoint at every step make kills land inside saves.
"""
import os
import random
import signal
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

os.environ['CUDA_VISIBLE_DEVICES'] = ''  # bit-exactness is promised on a CPU

import fastdiffusion.cli.train  # noqa: E402, F401 (imported once, so that each forked run starts at once)
from fastdiffusion.cli import main  # noqa: E402


def train(out, epochs):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    os.fsync = lambda _: time.sleep(.03)
    sys.stdout = sys.stderr = open(f'{out}.log', 'a')
    sys.exit(main(['train', '--labels', '--epochs', str(epochs), '--checkpoint-every', '1e-6', '--resume', '--out',
                   str(out)]))


def start(out, epochs):
    process = get_context('fork').Process(target=train, args=(out, epochs))
    process.start()
    return process


if __name__ == '__main__':
    expected, rng, kills, torn = int(sys.argv[1]) if sys.argv[1:] else 30, random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        whole, killed, epochs = Path(folder, 'whole'), Path(folder, 'killed'), expected * 4 // 3
        while kills < expected:
            process = start(killed, epochs)
            kind = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
            time.sleep(rng.uniform(.3, 1.5))
            os.kill(process.pid, kind)
            process.join()
            assert process.exitcode in (-kind, 130), Path(f'{killed}.log').read_text()[-2000:]
            kills, torn = kills + 1, torn + any(killed.glob('checkpoints/.fastdiffusion-draft*'))
        reached = max(killed.glob('checkpoints/step-*')).stem
        for out in killed, whole:
            (process := start(out, epochs)).join()
            assert process.exitcode == 0
        assert (killed / 'model.safetensors').read_bytes() == (whole / 'model.safetensors').read_bytes()
    print(f'{kills} kills up to {reached}, {torn} of which left a half-written file: identical weights')
