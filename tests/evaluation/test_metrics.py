"Metrics against SciPy and scikit-learn."
import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import get_max_error, make_images, save_images
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import polynomial_kernel
from sklearn.neighbors import NearestNeighbors

import fastdiffusion.all as fd
from fastdiffusion.evaluation import metrics


@given(st.integers(0, 99), st.integers(12, 40), st.integers(12, 40))
def test_metrics_match_reference_formulas(seed, n, m):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(n, 5)), rng.normal(.3, 1.4, size=(m, 5))
    quality = metrics.Quality.from_features(torch.tensor(a), torch.tensor(b), 'test')
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    assert quality.frechet == pytest.approx(((a.mean(0) - b.mean(0))**2).sum()
                                            + np.trace(cov_a + cov_b - 2 * scipy.linalg.sqrtm(cov_a @ cov_b).real))
    within = lambda x: polynomial_kernel(x)[~np.eye(len(x), dtype=bool)].mean()
    assert quality.kid == pytest.approx(within(a) + within(b) - 2 * polynomial_kernel(a, b).mean())
    radii = lambda reference: NearestNeighbors().fit(reference).kneighbors(n_neighbors=3)[0][:, -1]
    covered = lambda x, reference: (np.linalg.norm(x[:, None] - reference, axis=2) <= radii(reference)).any(1).mean()
    assert (quality.precision, quality.recall) == pytest.approx((covered(b, a), covered(a, b)))


def test_frechet_distance_with_fewer_samples_than_features():
    rows = torch.randn(6, 50).double()
    expected = 4 * (rows.mean(0)**2 + rows.var(0)).sum().item()
    assert metrics.compute_frechet_distance(rows, 3 * rows) == pytest.approx(expected)


@pytest.mark.download
def test_distance_is_invariant_to_batch_size_and_grayscale_expansion():
    real, fake = make_images(6), make_images(6, seed=1) // 2
    first, second = fd.compare_images(real, fake, bs=1), fd.compare_images(real.expand(-1, 3, -1, -1), fake, bs=4)
    assert first.frechet == pytest.approx(second.frechet, rel=1e-3)
    assert first.frechet > 1


def test_custom_extractor_runs_in_eval_mode_and_is_restored():
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.BatchNorm1d(64), torch.nn.Dropout())
    assert fd.compare_images(make_images(8), make_images(8), net, bs=3).frechet < 1e-9
    assert net.training


def test_inception_features_match_pytorch_fid(monkeypatch, tmp_path):
    "With random weights, so that nothing is downloaded."
    from pytorch_fid import fid_score, inception
    weights = inception._inception_v3(num_classes=1008, aux_logits=False, weights=None).state_dict()
    for tensor in (each for each in weights.values() if each.ndim == 4): torch.nn.init.kaiming_normal_(tensor)
    monkeypatch.setattr(inception, 'load_state_dict_from_url', lambda *args, **kwargs: weights)
    images, features = make_images(2, 3, 20, 20), metrics.InceptionFeatures()
    files = sorted(save_images(images, tmp_path).glob('*.png'))
    expected = torch.tensor(fid_score.get_activations(files, features.net, batch_size=2, num_workers=0))
    actual = metrics.extract_features(images, features.train())
    assert get_max_error(actual, expected) < get_max_error(expected[0], expected[1]) / 100


@pytest.mark.download
def test_dinov2_features_match_reference_preprocessing():
    from transformers import AutoImageProcessor
    images, features = make_images(2, 3, 56, 56), metrics.DinoFeatures(size=56)
    prepare = AutoImageProcessor.from_pretrained('facebook/dinov2-small')
    inputs = prepare(list(images), do_resize=False, do_center_crop=False, return_tensors='pt')
    assert get_max_error(metrics.extract_features(images, features),
                         features.net(**inputs).pooler_output.detach()) < 1e-3
