"`push_to_hub` and `load_sampler`, through `huggingface_hub`, against a local mock of the Hub."
import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from helpers import get_max_error, make_small_learner, make_unet_sampler
from huggingface_hub import ModelCard

import fastdiffusion.all as fd


class MockHub(BaseHTTPRequestHandler):
    def log_message(self, *_): pass

    @property
    def commit(self): return hashlib.sha1(repr(self.server.repo['files']).encode()).hexdigest()

    def reply(self, body, status=200):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in {'Content-Length': len(data), 'X-Repo-Commit': self.commit,
                       'ETag': hashlib.sha1(data).hexdigest()}.items(): self.send_header(*header)
        self.end_headers()
        if self.command != 'HEAD': self.wfile.write(data)

    def do_POST(self):
        repo, body = self.server.repo, self.rfile.read(int(self.headers['Content-Length']))
        url = f'http://{self.headers["Host"]}/me/pets'
        if self.path.endswith('/repos/create'):
            request = json.loads(body)
            repo.setdefault('private', bool(request.get('private') or request.get('visibility') == 'private'))
            return self.reply(dict(url=url))
        if '/preupload/' in self.path:
            return self.reply(dict(files=[dict(path=file['path'], uploadMode='regular', shouldIgnore=False)
                                          for file in json.loads(body)['files']]))
        if '/commit/' not in self.path: return self.reply({})
        for change in map(json.loads, body.splitlines()):
            value = change['value']
            if change['key'] == 'file': repo['files'][value['path']] = base64.b64decode(value['content'])
            if change['key'] == 'deletedFile': del repo['files'][value['path']]
        self.reply(dict(commitOid=self.commit, commitUrl=f'{url}/commit/{self.commit}'))

    def do_GET(self):
        repo = self.server.repo
        if name := re.search(r'/resolve/\w+/([^?]+)', self.path): return self.reply(repo['files'][name[1]])
        if '/tree/' in self.path:
            return self.reply([dict(type='file', path=name, size=len(data), oid=hashlib.sha1(data).hexdigest())
                               for name, data in repo['files'].items()])
        self.reply(dict(id='me/pets', sha=self.commit, private=repo['private'],
                        siblings=[dict(rfilename=name) for name in repo['files']]))
    do_HEAD = do_GET


@pytest.fixture
def repo(monkeypatch, tmp_path):
    from huggingface_hub import constants
    server = ThreadingHTTPServer(('127.0.0.1', 0), MockHub)
    server.repo, address = dict(files={}), f'http://127.0.0.1:{server.server_port}'
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name, value in dict(ENDPOINT=address, HF_HUB_CACHE=str(tmp_path / 'cache'), HF_HUB_DISABLE_XET=True,
                            HF_HUB_OFFLINE=False,
                            HUGGINGFACE_CO_URL_TEMPLATE=address + '/{repo_id}/resolve/{revision}/{filename}').items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv('HF_TOKEN', 'mock')
    monkeypatch.setenv('NO_PROXY', '127.0.0.1')
    yield server.repo
    server.shutdown()
    server.server_close()


def test_pushed_model_is_private_and_loads_with_same_samples(repo, tmp_path):
    (learn := make_small_learner(labels=['cat', 'dog'] * 32, dtype=torch.float32)).fit(1)
    assert learn.push_to_hub('me/pets').endswith('/me/pets')
    assert repo['private']
    assert not any(str(tmp_path).encode() in data for data in repo['files'].values())
    loaded = fd.load_sampler('me/pets', dtype=torch.float32)
    assert get_max_error(loaded.sample(2, label='cat', seed=0), learn.sample(2, label='cat', seed=0)) == 0


def test_card_has_usage_samples_and_escaped_labels(repo):
    make_unet_sampler(labels=['cat', '<script>*x*']).push_to_hub('me/pets', steps=1)
    card = repo['files']['README.md'].decode()
    assert "load_sampler('me/pets')" in card
    assert '(samples.png)' in card
    assert '<script>' not in card
    assert repo['files']['samples.png'].startswith(b'\x89PNG')


def test_second_push_needs_overwrite_and_deletes_stale_guide(repo):
    (learn := make_small_learner()).push_to_hub('me/pets', steps=1)
    with pytest.raises(FileExistsError, match='overwrite=True'): learn.push_to_hub('me/pets', steps=1)
    repo['files']['guide.safetensors'] = b'of an earlier model'
    learn.push_to_hub('me/pets', overwrite=True, steps=1)
    assert 'guide.safetensors' not in repo['files']


def test_second_push_keeps_user_text_and_updates_description(repo):
    make_small_learner(labels=['cat', 'dog'] * 32).push_to_hub('me/pets', steps=1)
    edited = repo['files']['README.md'].replace(b'---\n', b'---\nlicense: cc-by-4.0\n', 1) + 'Crédits: Ada\n'.encode()
    repo['files'] |= {'README.md': edited, 'LICENSE': b'terms'}
    sampler = make_small_learner(labels=['ant', 'bee'] * 32).sampler
    sampler.push_to_hub('me/pets', overwrite=True, steps=1)
    card = repo['files']['README.md'].decode()
    assert ModelCard(card).data.license == 'cc-by-4.0'
    assert card.endswith('Crédits: Ada\n')
    assert 'ant, bee' in card
    assert 'cat, dog' not in card
    assert repo['files']['LICENSE'] == b'terms'
    repo['files']['README.md'] = edited = card.replace('A diffusion model', 'My best model').encode()
    with pytest.warns(UserWarning, match='was kept'): sampler.push_to_hub('me/pets', overwrite=True, steps=1)
    assert repo['files']['README.md'] == edited


def test_public_push_to_private_repository_warns(repo):
    repo['private'] = True
    with pytest.warns(UserWarning, match='private and stays so'):
        make_small_learner().push_to_hub('me/pets', private=False, steps=1)
    assert 'model.safetensors' in repo['files']


def test_hub_id_loads_beside_directory_named_like_its_owner(repo):
    (learn := make_small_learner()).push_to_hub('me/pets', steps=1)
    Path('me').mkdir()
    assert get_max_error(fd.load_sampler('me/pets').model.stem.weight, learn.model.stem.weight) == 0
    with pytest.raises(FileNotFoundError, match='There is no directory'): fd.load_sampler('./me/pets')


def test_push_to_public_repository_needs_private_false(repo):
    repo['private'], sampler = False, make_small_learner().sampler
    with pytest.raises(ValueError, match='is public'): sampler.push_to_hub('me/pets', steps=1)
    assert not repo['files']
    sampler.push_to_hub('me/pets', private=False, steps=1)
    assert 'model.safetensors' in repo['files']


def test_push_with_local_text_encoder_raises(repo):
    text = fd.TextCond(dropout=0, encoder=str(Path.cwd()), checksum='0')
    sampler = fd.Diffusion_P_Sampler(make_small_learner().sampler.diffusion, conditions=dict(text=text))
    with pytest.raises(ValueError, match='local directory'): sampler.push_to_hub('me/pets', private=False)
    assert not repo['files']
