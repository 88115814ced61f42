"Pretrained text encoders and autoencoders: references to local ones, checksums and token limits."
import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from fastai.vision.all import load_learner
from helpers import get_max_error, make_images, make_stock_learner, randomize_zeros, save_images

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.conditions import text
from fastdiffusion.encoders.space import load_autoencoder

pytestmark = pytest.mark.filterwarnings('ignore:load_learner')
AUTOENCODER = dict(block_out_channels=(8, 8), down_block_types=['DownEncoderBlock2D'] * 2, latent_channels=4,
                   up_block_types=['UpDecoderBlock2D'] * 2, norm_num_groups=4)
IMAGES = make_images(4, 3, 16, 16)


def clear_model_caches():
    for load in load_autoencoder, text.load_text_encoder: load.cache_clear()


@pytest.fixture(autouse=True)
def isolate_caches(monkeypatch, tmp_path):
    monkeypatch.setattr('fastdiffusion.utils.references.LOCATIONS_DIRECTORY', tmp_path / 'locations')
    monkeypatch.setattr('fastdiffusion.encoders.space.get_fastest_dtype', lambda device: torch.float32)
    clear_model_caches()


def save_tokenizer(directory, **options):
    words = '[PAD] [UNK] [CLS] [SEP] [MASK] a cat dog'.split()
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}, **options).save_pretrained(directory)


def save_text_encoder(directory, max_positions=512, **options):
    "A masked language model, whose checkpoint has no pooler."
    save_tokenizer(directory, **options)
    transformers.BertForMaskedLM(transformers.BertConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1,
        max_position_embeddings=max_positions)).save_pretrained(directory)


def save_autoencoder(directory): diffusers.AutoencoderKL(**AUTOENCODER).save_pretrained(directory)


def create_learner(directory='private'):
    save_text_encoder(f'{directory}/bert'), save_autoencoder(f'{directory}/vae')
    conds = dict(text=fd.TextCond(['a cat', 'a dog'] * 2, encoder=f'./{directory}/bert'))
    dls = fd.DiffusionDataLoaders.from_arrays(IMAGES, conds=conds, autoencoder=f'./{directory}/vae')
    return fd.diffusion_learner(dls, randomize_zeros(fd.Unet(8, 4, (1,), features=9)), dtype=torch.float32)


def sample_cat(model): return model.sample(2, text='a cat', seed=0, steps=2)


def test_local_references_hold_no_path_and_move_with_model(tmp_path):
    expected = sample_cat(learn := create_learner())
    learn.save_pretrained('model'), learn.export()
    for file in Path('model/fastdiffusion.json'), Path('export.pkl'):
        assert tmp_path.name.encode() not in file.read_bytes()
        assert b'private/' not in file.read_bytes()
    assert b'a cat' not in Path('export.pkl').read_bytes()
    for model in fd.load_sampler('model', dtype=torch.float32), load_learner('export.pkl'):
        assert get_max_error(sample_cat(model), expected) == 0
    Path('elsewhere').mkdir(), shutil.move('model', 'elsewhere'), shutil.move('private', 'moved')
    clear_model_caches()
    with pytest.raises(FileNotFoundError, match="needs the directory '(vae|bert)'"):
        sample_cat(fd.load_sampler('elsewhere/model'))
    shutil.move('moved/vae', 'elsewhere/model'), shutil.move('moved/bert', 'elsewhere')
    assert get_max_error(sample_cat(fd.load_sampler('elsewhere/model', dtype=torch.float32)), expected) == 0


def test_stock_export_finds_local_autoencoder(tmp_path):
    save_autoencoder('private/vae')
    learn = make_stock_learner(save_images(make_images(32, 3, 16, 16), tmp_path / 'data'), fd.Unet(8, 4, (1,)),
                               normalize=False,
                               tfms=[fd.ToLatent('private/vae')])
    learn.export()
    assert b'private/' not in Path('export.pkl').read_bytes()
    encoder, = (tfm for tfm in load_learner('export.pkl').dls.after_batch.fs if isinstance(tfm, fd.ToLatent))
    assert Path(encoder.autoencoder).samefile('private/vae')


@pytest.mark.parametrize('name, overwrite', [('bert', save_text_encoder), ('vae', save_autoencoder)])
def test_changed_weights_raise(name, overwrite):
    (learn := create_learner()).save_pretrained('model')
    learn.export()
    overwrite(f'private/{name}')
    clear_model_caches()
    for model in fd.load_sampler('model'), load_learner('export.pkl'):
        with pytest.raises(ValueError, match=f'{name} have checksum'): sample_cat(model)


def test_train_command_stores_portable_encoder(tmp_path):
    save_text_encoder('local')
    for file in list(save_images(make_images(4), Path('data')).iterdir()): file.with_suffix('.txt').write_text('a cat')
    assert main('train data --captions --encoder ./local --epochs 1 --out model'.split()) == 0
    assert not any(tmp_path.name.encode() in file.read_bytes() for file in Path('model').iterdir())
    assert main('train data --more --epochs 1 --out model'.split()) == 0


@pytest.mark.parametrize('options, sentence_limit, expected', [
    (dict(model_max_length=512), 128, 128), (dict(model_max_length=512), None, 512),
    (dict(model_max_length=77), None, 77), (dict(max_positions=40), None, 40)])
def test_text_encoder_reads_up_to_its_own_limit(options, sentence_limit, expected):
    save_text_encoder('bert', **options)
    if sentence_limit:
        Path('bert/sentence_bert_config.json').write_text(json.dumps(dict(max_seq_length=sentence_limit)))
    condition = fd.TextCond(['a cat', 'a dog'], encoder='bert').fitted()
    encode_pair = lambda length: condition.encode(['a ' * length + 'cat', 'a ' * length + 'dog'])
    with pytest.warns(UserWarning, match=f'first {expected} tokens'):
        assert get_max_error(*encode_pair(expected - 2)) == 0  # [CLS] and [SEP] count
        assert get_max_error(*encode_pair(expected - 3)) > 0


@pytest.mark.download
def test_multilingual_encoder_reads_128_tokens():
    with pytest.warns(UserWarning, match='first 128'):
        tokens, = text.load_text_encoder(text.MULTILINGUAL_ENCODER)(['猫 ' * 300])
    assert len(tokens) == 128


def test_encoder_only_t5_checkpoint_matches_transformers():
    save_tokenizer('t5')
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=1)
    (net := transformers.T5EncoderModel(config).eval()).save_pretrained('t5')
    assert get_max_error(text.load_text_encoder('t5')(['a cat'])[0], net(torch.tensor([[2, 5, 6, 3]]))[0][0]) < 1e-5


def test_format_2_model_reads_256_tokens():
    create_learner().save_pretrained('model')
    Path('private/bert/sentence_bert_config.json').write_text(json.dumps(dict(max_seq_length=128)))
    config = json.loads((file := Path('model/fastdiffusion.json')).read_text())
    stored = config['conditions']['text']['config']
    del stored['max_tokens'], stored['checksum'], config['space']['autoencoder_checksum']
    config['space']['autoencoder'], stored['encoder'] = f'{Path.cwd()}/private/vae', f'{Path.cwd()}/private/bert'
    file.write_text(json.dumps(config | dict(format=2)))
    clear_model_caches()
    with pytest.warns(UserWarning, match='first 256 tokens'): fd.load_sampler('model').sample(1, text='a ' * 300)
