"The encoding of captions by pretrained text encoders."
from pathlib import Path

import pytest
import torch
from helpers import get_max_error, make_images

import fastdiffusion.all as fd
from fastdiffusion.conditions import text

Loaders = fd.DiffusionDataLoaders


@pytest.mark.download
def test_captions_are_encoded_once_and_match_transformers(monkeypatch):
    from transformers import pipeline
    captions, batch_sizes = ['one small cat', 'two dogs in a very large field'] * 20, []
    encoder = text.load_text_encoder(text.ENGLISH_ENCODER)
    encoder.cache.clear()
    hook = encoder.net.register_forward_hook(lambda _, __, output: batch_sizes.append(len(output[0])))
    dls = Loaders.from_arrays(make_images(40), conds=dict(text=fd.TextCond(captions)), bs=8)
    fd.diffusion_learner(dls).fit(2)
    hook.remove()
    tokens = torch.tensor(pipeline('feature-extraction', text.ENGLISH_ENCODER, device='cpu')(captions[0])[0])
    item = torch.tensor(dls.train_ds.cond[0]).float()
    assert sum(batch_sizes) == 2
    assert item[:, -1].sum() == 1 + len(tokens)
    assert get_max_error(item[1:6, :-1], torch.nn.functional.layer_norm(tokens, [384])) < .01


@pytest.mark.download
def test_long_caption_is_truncated_and_pooled():
    condition = fd.TextCond(['a cat', 'a dog']).fitted()
    with pytest.warns(UserWarning, match='only the first 256 tokens'):
        batch = condition.requested(['so ' * 100 + 'cat', 'so ' * 100 + 'dog', 'cat ' * 10**6], fd.Space())
    assert batch.shape[1] == 33
    assert get_max_error(batch[0, 0], batch[1, 0]) > .01  # tokens after the 32nd still affect the pooled embedding


@pytest.mark.download
def test_unknown_characters_warn():
    condition = fd.TextCond(['a cat', 'a dog']).fitted()
    with pytest.warns(UserWarning, match='does not know some characters'): condition.encode(['🐈 猫猫'])


@pytest.mark.download
def test_unicode_forms_encode_identically():
    assert get_max_error(*fd.TextCond(['a cat', 'a dog']).fitted().encode(['caf\u00e9', 'cafe\u0301'])) == 0


def test_default_encoder_depends_on_non_ascii_fraction():
    assert text.select_default_encoder(['红色的心', '蓝色的心']) == text.MULTILINGUAL_ENCODER
    assert text.select_default_encoder(['a heart'] * 20 + ['a café']) == text.ENGLISH_ENCODER


@pytest.mark.download
def test_encoder_decoder_model_loads_as_encoder():
    from transformers import AutoTokenizer, T5Config, T5Model
    AutoTokenizer.from_pretrained(text.ENGLISH_ENCODER).save_pretrained('t5')
    T5Model(T5Config(vocab_size=31000, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=1)).save_pretrained('t5')
    condition = fd.TextCond(['a cat', 'a dog'], encoder='t5').fitted()
    assert condition.encode(['a cat']).shape == (1, 5, 9)
    assert Path(condition.encoder).is_absolute()


@pytest.mark.download
def test_clip_text_model_matches_transformers():
    from transformers import AutoTokenizer, CLIPConfig, CLIPModel, CLIPTextModel
    tokenizer = AutoTokenizer.from_pretrained(text.ENGLISH_ENCODER, model_max_length=77)
    tiny = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    tokenizer.save_pretrained('clip')
    CLIPModel(CLIPConfig(text_config=tiny, vision_config=tiny)).save_pretrained('clip')
    ids = tokenizer(['a cat'], return_tensors='pt')['input_ids']
    with pytest.warns(UserWarning, match='first 77 tokens'):
        short, long = text.TextEncoder('clip')(['a cat', 'a ' * 99])
    assert len(long) == 77
    assert get_max_error(short, CLIPTextModel.from_pretrained('clip')(ids).last_hidden_state[0]) < 1e-5
