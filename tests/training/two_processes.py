"Run by `torchrun` from test_distributed_training.py. Each rank saves its results to `rank<N>.pt`."
import gc
import sys
from contextlib import suppress

import fastai.distributed  # noqa: F401
import torch
from fastai.vision.all import Callback, rank_distrib, set_seed
from helpers import AtStep, InjectedError, get_fingerprints, make_checkpoint, make_small_learner, make_stock_learner

import fastdiffusion.all as fd
from fastdiffusion.io.writing import OutputDirectory

report = dict(write_count=0, images=[])


def count_and_publish(output, files, publish=OutputDirectory.publish):
    report['write_count'] += 1
    publish(output, files)


class RecordBatches(Callback):
    run_valid = False
    def after_pred(self):
        if self.epoch: return
        images, report['noise'] = self.sampler.q.split(self.xb[0], self.yb[0], self.xb[1])
        report['images'] += [tuple(image.flatten().tolist()) for image in fd.plain(fd.Space().decode(images))]


def fit(create_learner, train):
    set_seed(0)
    learn = create_learner()
    with learn.distrib_ctx(sync_bn=False, cpu=True): train(learn)
    return get_fingerprints(learn), learn.ema.updates


OutputDirectory.publish = count_and_publish
create_learner = lambda: make_small_learner(200, dropout=.1)
report['uninterrupted'] = fit(create_learner, lambda learn: learn.fit_for(epochs=3, cbs=RecordBatches()))
with suppress(InjectedError):
    fit(create_learner, lambda learn: learn.fit_for(epochs=3, cbs=[make_checkpoint(), AtStep(7)]))
report['resumed'] = fit(create_learner, lambda learn: learn.fit_for(epochs=3, cbs=make_checkpoint(resume=True)))
report['timed'] = fit(create_learner, lambda learn: learn.fit_for(.5))
report['stock'] = fit(lambda: make_stock_learner(sys.argv[1], cbs=[fd.EMA]).to_fast(), lambda learn: learn.fit(1))


def get_forward_dtypes(dtype):
    learn, dtypes = make_small_learner(dtype=dtype), set()
    learn.model.stem.register_forward_hook(lambda layer, inputs, output: dtypes.add(output.dtype))
    with learn.distrib_ctx(sync_bn=False, cpu=True): learn.fit(1)
    return dtypes


report['dtypes'] = get_forward_dtypes(torch.float32)
torch.save(report, f'rank{rank_distrib()}.pt')
gc.collect()  # the crashed fit's wrapper would keep the group's threads running into the interpreter's exit
torch.distributed.destroy_process_group()
