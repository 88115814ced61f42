"When `torch.compile` is used, and the fallback if it fails."

import pytest
import torch
from helpers import get_fingerprints, get_max_error, make_images, make_small_learner

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.utils import compilation


class BrokenBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, grad): raise RuntimeError('Python.h: No such file')


def no_triton(*_, **__): raise RuntimeError('Cannot find a working triton installation')


@pytest.mark.parametrize('compile', [no_triton, lambda f, **_: no_triton,
                                     lambda f, **_: lambda *x: BrokenBackward.apply(f(*x))])
def test_compiler_failure_falls_back_to_eager(monkeypatch, compile):
    def run(should_compile):
        torch.manual_seed(0)
        (learn := make_small_learner(compile=should_compile, dropout=.1)).fit(1)
        learn.sampler.compile = should_compile
        assert 'forward' not in vars(learn.model)
        return get_fingerprints(learn), learn.sample(2, seed=0).tolist()
    monkeypatch.setattr(torch, 'compile', compile)
    with pytest.warns(UserWarning, match='without torch.compile'): assert run(True) == run(False)


def test_compile_flags_override_default(monkeypatch):
    calls = []
    monkeypatch.setattr(torch, 'compile', lambda f, **_: calls.append(f) or f)
    monkeypatch.setattr('fastdiffusion.training.fast.should_compile', lambda *_, **__: True)
    assert main('train --epochs 1 --bs 512 --out m --no-compile'.split()) == 0
    assert not calls
    assert main('sample m --n 1 --out o --compile'.split()) == 0
    assert calls


def test_compiled_training_and_sampling():
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(32), bs=16)
    learn = fd.diffusion_learner(dls, fd.Unet(16, 1, mults=(1,)), compile=True)
    keys, before = list(learn.model.state_dict()), learn.validate()[0]
    learn.fit_for(epochs=10)
    assert learn.fast_path.compiled[learn.model].compiled
    assert list(learn.model.state_dict()) == keys
    assert learn.validate()[0] < .9 * before
    eager, learn.sampler.compile = learn.sample(5, seed=0, bs=4), True
    assert get_max_error(learn.sample(5, seed=0, bs=4), eager) <= 4


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_cpu_training_compiles_only_with_bfloat16(monkeypatch, dtype):
    monkeypatch.setattr(compilation, 'get_fastest_dtype', lambda device: dtype)
    assert compilation.should_compile(torch.device('cpu'), seconds=3600, training=True) == (dtype == torch.bfloat16)
    assert compilation.should_compile(torch.device('cpu'), seconds=3600)  # sampling gains either way
