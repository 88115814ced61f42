"No file that is meant for sharing holds training data or a local path."
import io
import json
import pickle
import re
import shutil
import sys
import zipfile
from pathlib import Path

import cloudpickle
import numpy as np
import onnx
import outsiders
import pytest
import torch
from fastai.vision.all import AccumMetric, Learner, SaveModelCallback, load_learner
from helpers import (
    get_max_error,
    make_images,
    make_stock_learner,
    make_unet2d,
    randomize_zeros,
    run_python,
    save_images,
)
from safetensors.torch import load_file

import fastdiffusion.all as fd

pytestmark = pytest.mark.filterwarnings('ignore:load_learner')
IMAGES = make_images(48, 3, 16, 16)


def find_arrays(root):
    "Every tensor and NumPy array that `root` can reach, as a flat float array."
    arrays = []

    class Collector(cloudpickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, torch.Tensor): value = fd.plain(value).detach().cpu().double().numpy()
            if not isinstance(value, np.ndarray): return None
            arrays.append(value.astype(float).ravel())
            return 'array'
    Collector(io.BytesIO()).dump(root)
    return arrays


def count_leaked_images(arrays, images=IMAGES):
    "How many `images` appear in `arrays`, at any brightness scale, in full or as 8x8 thumbnails."
    is_leaked = np.zeros(len(images), bool)
    for version in images.double(), torch.nn.functional.avg_pool2d(images.double(), 2):
        rows = version.flatten(1).numpy()
        for array in (each for each in arrays if each.size and each.size % rows.shape[1] == 0):
            with np.errstate(invalid='ignore', divide='ignore'):
                is_leaked |= (np.corrcoef(rows, array.reshape(-1, rows.shape[1]))[:len(rows), len(rows):] > .99).any(1)
    return is_leaked.sum()


def assert_no_local_path(file, directory):
    for name in directory.name, directory.parent.name, str(Path(__file__).parent), sys.prefix:
        assert name.encode() not in Path(file).read_bytes()


def find_library_modules(file):
    "The submodules of fastdiffusion that the export `file` names, except `all`, which a user's code may import."
    with zipfile.ZipFile(file) as archive:
        name, = (name for name in archive.namelist() if name.endswith('data.pkl'))
        return re.findall(rb'fastdiffusion\.(?!all)[\w.]+', archive.read(name))


def create_clustered_learner(**options):
    dls = fd.DiffusionDataLoaders.from_arrays(IMAGES, bs=16, path=Path.cwd())
    return fd.diffusion_learner(dls, randomize_zeros(fd.Unet(8, 3, (1,), clusters=24)), dtype=torch.float32, **options)


@pytest.mark.parametrize('kind', ['clusters', 'paired', 'stock'])
def test_export_holds_no_training_image_or_local_path(tmp_path, kind):
    if kind == 'clusters': learn, options = create_clustered_learner(target='x0'), dict(real=IMAGES)
    elif kind == 'stock': learn, options = make_stock_learner(save_images(IMAGES, tmp_path / 'data')), {}
    else:
        dls = fd.DiffusionDataLoaders.from_arrays(IMAGES, cond=IMAGES, bs=16, valid_pct=.2)
        learn, options = fd.diffusion_learner(dls, fd.Unet(8, 3, (1,), cond_channels=3)), dict(cond=IMAGES[:4])
    learn.path = learn.dls.path = tmp_path
    learn.metrics = [*fd.quality_metrics(torch.nn.Flatten(), n=4, steps=2, **options),
                     AccumMetric(lambda prediction, target: (prediction - target).abs().mean())]
    options.pop('real', None)
    learn.add_cbs([fd.SavePreviews(tmp_path / 'previews', 4, steps=2, **options), SaveModelCallback()])
    if kind != 'stock': learn.add_cb(fd.Checkpoint(tmp_path / 'checkpoints'))
    learn.fit(1)
    learn.export(tmp_path / 'export.pkl')
    loaded = load_learner('export.pkl')
    assert count_leaked_images(find_arrays(loaded)) == 0
    assert_no_local_path('export.pkl', tmp_path)
    assert find_library_modules('export.pkl') == []
    assert get_max_error(*(each.sample(4, seed=0, steps=2, **options) for each in (learn, loaded))) == 0
    assert learn.path.is_absolute() and learn.dls.train.n and learn.validate()[1] > 0  # the learner is unchanged


def test_export_of_imported_pipeline_holds_no_local_path(tmp_path):
    fd.export_diffusers(fd.Diffusion_P_Sampler(make_unet2d(3), space=fd.Space(), shape=(3, 16, 16)), 'pipeline')
    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(IMAGES), tmp_path / 'pipeline')
    learn.export(pickle_module=pickle, pickle_protocol=5)
    learn.save_pretrained('shared/model')
    fd.export_diffusers(learn.sampler, 'shared/pipeline')
    for file in 'export.pkl', *filter(Path.is_file, Path('shared').rglob('*')): assert_no_local_path(file, tmp_path)
    assert get_max_error(load_learner('export.pkl').model.conv_in.weight, learn.model.conv_in.weight) == 0


def calibrate(sampler, **options):
    "Calibrate `sampler`, and return a function that checks a copy of it for the calibrated samples."
    sample = lambda each: each.sample(4, seed=0, steps=2, **options)
    uncalibrated = sample(sampler)
    sampler.calibrate(steps=2, **options)
    assert get_max_error(expected := sample(sampler), uncalibrated) > 1
    return lambda copied: get_max_error(sample(copied), expected) == 0


def test_saved_model_holds_no_thumbnail_and_keeps_its_calibration():
    sampler = create_clustered_learner().sampler
    sampler.guide = randomize_zeros(fd.Unet(8, 3, (1,), clusters=24))
    sampler.guide.clusters.load_state_dict(sampler.model.clusters.state_dict())
    has_same_samples = calibrate(sampler, self_guidance=1.5)
    sampler.save_pretrained('model')
    assert count_leaked_images(find_arrays(sampler.model.state_dict())) > 5
    assert count_leaked_images(find_arrays([load_file(file) for file in Path('model').glob('*.safetensors')])) == 0
    assert has_same_samples(sampler)
    assert has_same_samples(fd.load_sampler('model', dtype=torch.float32))


@pytest.mark.parametrize('kind', ['paired', 'labels', 'stock'])
def test_loaded_learner_predicts_test_items(tmp_path, kind):
    files = sorted(save_images(IMAGES, tmp_path / 'data').iterdir())[:2]
    options = dict(cond=IMAGES) if kind == 'paired' else dict(y=['a', 'b'] * 24)
    if kind == 'stock': learn = make_stock_learner(tmp_path / 'data')
    else: learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(IMAGES, **options))
    learn.export(tmp_path / 'export.pkl')
    loaded = load_learner('export.pkl')
    (dl := loaded.dls.test_dl(files)).show_batch()
    assert loaded.get_preds(dl=dl)[0].shape == (2, 3, 16, 16)


def test_loaded_learner_is_saved_and_exported_again():
    table = fd.DiffusionDataLoaders.from_tensors(torch.randn(32, 3), conds=dict(age=fd.VectorCond(range(32))))
    (learn := fd.diffusion_learner(table, dtype=torch.float32)).fit(1)
    learn.export()
    load_learner('export.pkl').export('again.pkl')
    load_learner('again.pkl').save_pretrained('model')
    samplers = learn.sampler, fd.load_sampler('model', dtype=torch.float32)
    assert get_max_error(*(each.sample(4, age=3, seed=0) for each in samplers)) == 0


def test_custom_classes_of_script_load_in_new_process_without_library_modules():
    class Offset(fd.Condition, name='Shift'):
        def encode(self, values): return fd.plain(torch.tensor(values).float().view(-1, 1, 1, 1))
        def not_given(self): return torch.zeros(1, 1, 1)

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = fd.Unet(8, 3, (1,))

        def forward(self, x, t, cond): return self.inner(x, t) + cond['offset']

    dls = fd.DiffusionDataLoaders.from_arrays(IMAGES, conds=dict(offset=Offset([0, 1] * 24)), bs=16)
    fd.diffusion_learner(dls, network := randomize_zeros(Wrapper()))  # which leaves hooks on the network
    (learn := fd.diffusion_learner(dls, network, dtype=torch.float32)).fit(1)
    learn.export()
    assert find_library_modules('export.pkl') == []
    assert_no_local_path('export.pkl', Path.cwd())
    output = run_python("from fastai.learner import load_learner; "
                        "print(load_learner('export.pkl').sample(2, offset=1, seed=0).tolist())")
    assert get_max_error(torch.tensor(json.loads(output)), learn.sample(2, offset=1, seed=0)) <= 1


def test_export_keeps_custom_adapter_condition_and_solver():
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16), conds=dict(light=outsiders.Level(torch.arange(16.))))
    learn = fd.diffusion_learner(dls, outsiders.Mixer(64, 8), dtype=torch.float32)
    learn.sampler.sampling_function = outsiders.Renewing(kept=.5)
    learn.export()
    assert get_max_error(*(each.sample(2, light=3, seed=0) for each in (learn, load_learner('export.pkl')))) == 0


def test_subclass_of_unet_is_exported_with_warning():
    class Doubled(fd.Unet):
        def forward(self, x, t): return 2 * super().forward(x, t)

    learn = fd.diffusion_learner(fd.DiffusionDataLoaders.from_arrays(IMAGES), randomize_zeros(Doubled(8, 3, (1,))))
    with pytest.warns(UserWarning, match='later release'): learn.export()
    assert get_max_error(*(each.sample(2, seed=0, steps=2) for each in (learn, load_learner('export.pkl')))) == 0


def test_export_keeps_calibration():
    has_same_samples = calibrate((learn := create_clustered_learner()).sampler)
    learn.export()
    assert has_same_samples(load_learner('export.pkl').sampler)


def test_onnx_file_holds_no_thumbnail_or_local_path_and_has_pinned_opset(tmp_path):
    fd.export_onnx(create_clustered_learner().sampler, 'web', steps=1, reversible=False)
    model = onnx.load('web/model.onnx')
    assert count_leaked_images(find_arrays(list(map(onnx.numpy_helper.to_array, model.graph.initializer)))) == 0
    assert_no_local_path('web/model.onnx', tmp_path)
    assert {each.domain: each.version for each in model.opset_import}[''] == 18


def test_failed_export_keeps_earlier_file_and_loaders():
    (learn := create_clustered_learner()).export()
    shutil.copy('export.pkl', 'earlier.pkl')
    learn.model.head.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError): learn.export()
    assert Path('export.pkl').read_bytes() == Path('earlier.pkl').read_bytes()
    assert learn.dls.train.n == 46


def test_export_of_other_learners_is_unchanged(tmp_path):
    dls = make_stock_learner(save_images(IMAGES, tmp_path / 'data')).dls
    dls.train.after_batch.fs.pop()
    Learner(dls, torch.nn.Linear(1, 1), torch.nn.MSELoss(), path=tmp_path).export()
    assert load_learner('export.pkl').path == tmp_path
