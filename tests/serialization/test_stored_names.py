"Every name that reaches a file. A failure here is a change of format: keep the stored name, or add a migration."
import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
from fastai.learner import load_learner
from helpers import AtStep, InjectedError, get_max_error, make_checkpoint, make_images, randomize_zeros
from safetensors.torch import load_file

import fastdiffusion.all as fd
import fastdiffusion.training.distillation  # noqa: F401 (defines an objective)
from fastdiffusion.training.checkpoints import load_checkpoint
from fastdiffusion.utils.registry import REGISTRY, Serializable

pytestmark = pytest.mark.filterwarnings('ignore:load_learner')
FORMAT_3 = Path(__file__).parent.parent / 'format3'
FIELDS = {
    'clip': {'Threshold': 'quantile limit higher_order'},
    'condition': {'Condition': 'dropout', 'LabelCond': 'dropout vocab counts', 'ImageCond': 'dropout shape units',
                  'VectorCond': 'dropout mean std', 'TagsCond': 'dropout vocab separators',
                  'TextCond': 'dropout encoder words mean spread max_tokens checksum'},
    'solver': {'Solver': '', 'DDIM_P_Sampling': 'eta', 'DDPM_P_Sampling': 'variance', 'DPMSolver_P_Sampling': 'eta',
               'RePaint_P_Sampling': 'resample eta', 'UniPC_P_Sampling': 'order', 'IPNDM_P_Sampling': 'order',
               'Heun_P_Sampling': '', 'CalibratedSolver': 'weights constants'},
    'space': {'Space': 'mean std pixels autoencoder white columns whole origin autoencoder_checksum'}}
NAMES = {kind: ' '.join(parts) for kind, parts in FIELDS.items()} | {
    'callback': 'ema time_budget', 'network': 'Adapter BackboneAdapter Unet DiT UNet2DModel',
    'objective': 'Objective EvenDenoising Distillation', 'target': 'eps x0 v edm flow',
    'schedule': 'NoiseSchedule LinearNoiseSchedule CosineNoiseSchedule SigmoidNoiseSchedule EDMNoiseSchedule '
                'FlowNoiseSchedule',
    'transform': 'ToLatent ToDiffusionTuple DrawSteps LabelToNoise DiffusionSamplingTransform'}
CONFIGURED_PARTS = [(kind, name) for kind, parts in FIELDS.items() for name in parts]
NETWORKS = {
    'Unet': (lambda: fd.Unet(8, 1, (1, 2), attention=1, clusters=2, augmentations=True, bands=2),
             'dim channels mults patch blocks attention dropout norm n_classes cond_channels clusters features sides '
             'augmentations bands groups',
             'activation attention augmentation bands bias centres clusters down embedding first gains grow head '
             'label middle mix out qkv scale_shift second shares shrink stem time up weight'),
    'DiT': (lambda: fd.DiT(16, 1, 1, n_classes=2, features=3, word_size=2),
            'dim channels depth patch dropout n_classes cond_channels clusters features sides augmentations bands '
            'word_size',
            'attention bias blocks embedding features first gains head label mix modulation neighbours out place '
            'qkv second stem time weight words')}


def get_key_paths(value, prefix=''):
    "The path of every string key in the nested dicts `value`, except within PyTorch's own state."
    if not isinstance(value, dict) or prefix.endswith(('/model', '/average', '/early', '/optimizer')): return set()
    return {path for key in value for path in (f'{prefix}/{key}', *get_key_paths(value[key], f'{prefix}/{key}'))}


def create_format_3_learner():
    "The run that made the checkpoint and the export in `FORMAT_3`: 3 epochs, with its checkpoint after step 4."
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(16), ['a', 'b'] * 8, bs=8, device='cpu')
    return fd.diffusion_learner(dls, randomize_zeros(fd.Unet(4, 1, (1,), n_classes=2)),
                                schedule=fd.CosineNoiseSchedule(50),
                                dtype=torch.float32, opt_func=fd.fused_opt)


def test_registry_has_exactly_pinned_names():
    names = {kind: {name for name in parts if not name.startswith('custom ')} for kind, parts in REGISTRY.items()}
    assert {kind: each for kind, each in names.items() if each} == {kind: {*NAMES[kind].split()} for kind in NAMES}


@pytest.mark.parametrize('kind, name', CONFIGURED_PARTS)
def test_part_has_pinned_fields(kind, name):
    assert list(REGISTRY[kind][name].get_fields()) == FIELDS[kind][name].split()


@pytest.mark.parametrize('kind, name', [each for each in CONFIGURED_PARTS if each[1] != 'CalibratedSolver'])
def test_part_stores_every_constructor_argument(kind, name):
    cls = REGISTRY[kind][name]
    arguments = inspect.signature(cls).parameters.keys() - {'args', 'kwargs', *cls.unsaved}
    assert arguments == set(cls.get_fields().values())


def test_library_class_without_stored_name_raises():
    with pytest.raises(TypeError, match='name='): type('New', (Serializable,), {'__module__': 'fastdiffusion.new'})


def test_subclass_stores_its_arguments_and_those_it_passes_on():
    class Ranked(fd.LabelCond):
        def __init__(self, rank=1, **kwargs):
            super().__init__(**kwargs)
            self.rank = rank
    assert Ranked(2, vocab=['a']).config() == {'rank': 2, 'dropout': .1, 'vocab': ['a'], 'counts': []}


@pytest.mark.parametrize('name', NETWORKS)
def test_network_has_pinned_config_keys(name):
    create_network, keys, _ = NETWORKS[name]
    description = create_network().state_dict()._metadata['']['network']
    assert (description['name'], list(description['config'])) == (name, keys.split())


@pytest.mark.parametrize('name', NETWORKS)
def test_network_has_pinned_layer_names(name):
    create_network, _, layers = NETWORKS[name]
    names = {part for key in create_network().state_dict() for part in key.split('.') if not part.isdigit()}
    assert names == set(layers.split())


def test_model_config_has_keys_of_fixture():
    fd.load_sampler(FORMAT_3 / 'captions').save_pretrained('model')
    configs = [json.loads(Path(each, 'fastdiffusion.json').read_text()) for each in ('model', FORMAT_3 / 'captions')]
    assert get_key_paths(configs[0]) == get_key_paths(configs[1])


def test_checkpoint_has_keys_of_fixture():
    with pytest.raises(InjectedError): create_format_3_learner().fit_for(epochs=3, cbs=[make_checkpoint(), AtStep(4)])
    assert get_key_paths(load_checkpoint('saves')) == get_key_paths(load_checkpoint(FORMAT_3 / 'checkpoints'))


def test_timed_checkpoint_has_pinned_keys():
    with pytest.raises(InjectedError): create_format_3_learner().fit_for(600, cbs=[make_checkpoint(), AtStep(1)])
    assert set(load_checkpoint('saves')['parts']['time_budget']) == {'used', 'progress'}


def test_format_3_checkpoint_resumes_to_exported_weights():
    shutil.copytree(FORMAT_3 / 'checkpoints', 'saves')
    torch.manual_seed(1)  # other initial weights than the fixture's
    (learn := create_format_3_learner()).fit_for(epochs=3, cbs=fd.Checkpoint('saves', resume=True))
    expected = load_learner(FORMAT_3 / 'export.pkl').model.state_dict()
    assert max(get_max_error(tensor, expected[name]) for name,
               tensor in learn.sampler.model.state_dict().items()) < 1e-4


@pytest.mark.parametrize('name, options', [('default', {}), ('calibrated', dict(steps=2))])
def test_format_3_export_gives_its_samples(name, options):
    samples = load_learner(FORMAT_3 / 'export.pkl').sample(4, label='b', seed=0, **options)
    assert get_max_error(samples, load_file(FORMAT_3 / 'export_samples.safetensors')[name]) <= 1
