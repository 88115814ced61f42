"The patches of `Learner.fit` and `Learner.load`."
import io
import signal
from pathlib import Path

import pytest
import torch
from fastai.learner import Learner
from helpers import AtStep, InjectedError, get_fingerprints, get_max_error, make_images, make_small_learner

import fastdiffusion.all as fd
from fastdiffusion.io.writing import LOCK_NAME
from fastdiffusion.training.patches import clear_batch

FORMAT_1_OUTPUTS = Path(__file__).parent.parent / 'format1_outputs'


@pytest.fixture
def crashed_learner():
    "A learner whose fit raised, with its `Checkpoint` still attached."
    learn = make_small_learner(32, cbs=[fd.Checkpoint('saves')])
    with pytest.raises(InjectedError): learn.fit(1, cbs=AtStep(1))
    return learn


def test_failed_fit_restores_signal_handler(crashed_learner):
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_failed_fit_releases_checkpoint_lock(crashed_learner):
    assert Path('saves').is_dir()
    assert not Path('saves', LOCK_NAME).exists()


def test_clear_batch_drops_loss(crashed_learner):
    assert crashed_learner.loss is not None
    clear_batch(crashed_learner)
    assert crashed_learner.loss is None


def test_stock_learner_loads_separate_ema_file():
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16), bs=8, path=FORMAT_1_OUTPUTS)
    learn = Learner(dls, fd.Unet(4, 1, (1,)), fd.mse_loss_weighted, cbs=[fd.FlattenCallback, fd.EMA])
    expected = torch.load(FORMAT_1_OUTPUTS / 'models/saved.ema.pth')['average']['head.weight']
    assert get_max_error(learn.load('saved', with_opt=False).ema.average.head.weight, expected) == 0


@pytest.mark.filterwarnings('error:.*optimizer state')
def test_load_reads_stream_with_scheduled_optimizer():
    (learn := make_small_learner(32)).fit_for(epochs=1, lr=slice(1e-4, 1e-3))
    stream = io.BytesIO(learn.save('saved').read_bytes())
    loaded = make_small_learner(32).load(stream)
    assert get_fingerprints(loaded) == get_fingerprints(learn)
    assert len(loaded.opt.state) == len(learn.opt.state) > 0


def test_load_warns_without_optimizer_state():
    (learn := make_small_learner(32)).save('saved', with_opt=False)
    with pytest.warns(UserWarning, match="doesn't contain an optimizer state"): learn.load('saved')


def test_load_warns_on_state_of_other_optimizer():
    (learn := make_small_learner(32)).fit(1)
    torch.save(torch.load(file := learn.save('saved'), weights_only=False) | {'opt': {'state': []}}, file)
    with pytest.warns(UserWarning, match='Could not load the optimizer state'): learn.load('saved')
