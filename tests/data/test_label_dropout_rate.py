"Label dropout, which classifier-free guidance needs."
import torch
from helpers import make_images

import fastdiffusion.all as fd


def test_labels_are_dropped_only_in_training():
    dls = fd.DiffusionDataLoaders.from_arrays(make_images(2000), [0, 1] * 1000)
    dropped = [torch.cat([fd.plain(batch.cond) for batch in dl]).lt(0).float().mean() for dl in dls.loaders]
    assert .07 < dropped[0] < .13
    assert dropped[1] == 0
