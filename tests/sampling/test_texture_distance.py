"The texture distance that calibration uses."
import torch

from fastdiffusion.sampling.calibration import compute_texture_distance


def test_texture_distance_detects_noise_and_blur():
    a, b = (torch.randn(64, 1, 16, 16) for _ in range(2))
    blurred = torch.nn.functional.avg_pool2d(b, 3, 1, 1)
    for distorted in blurred, b + torch.randn_like(b):
        assert 5 * compute_texture_distance(a, b) < compute_texture_distance(a, distorted)
