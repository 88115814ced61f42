"""Sampling `google/ddpm-cifar10-32`: error against network calls, and images per second at equal error.

Errors are distances from the converged sample of the same noise: RMSE on pixels from -1 to 1, and the mean cosine
distance of DINOv2 features. Nothing was fitted or tuned to these 256 noises, and calibration never sees DINOv2.
NOISE_SEED=2027 gives the noises that chose the solvers' constants, and tries all 13 of diffusers' schedulers.
"""
import copy
import os
import tempfile

import torch
from cifar_reference import MODEL, PEERS, cached, converged, peer_samples, run_scheduler, scheduler, unet
from common import (
    CACHE,
    DEVICE,
    distance_from_real,
    fashion,
    in_new_process,
    mixed_precision,
    peak_mib,
    run_parts,
    seconds_of,
    trained,
)
from torch import Tensor

import fastdiffusion.all as fd
from fastdiffusion.cli import main
from fastdiffusion.evaluation.metrics import extract_features

CALIBRATED = CACHE / 'calibrated'


N = 256


def errors(images: Tensor) -> dict[str, Tensor]:
    "For each image. Both sides are rounded to 8 bits, as a saved picture is."
    ours, truth = fd.plain(images), fd.plain(fd.Space().decode(converged(len(images))))
    cosine = torch.cosine_similarity(extract_features(ours, 'dinov2'), extract_features(truth, 'dinov2'))
    return dict(squared=((ours.float() - truth) / 127.5).square().mean((1, 2, 3)), dinov2=1 - cosine.float())


def compare(name: str, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> None:
    "Ratios of the errors, with the middle 90% of 2,000 bootstrap draws of the noises."
    draws = torch.randint(N, (2000, N), generator=torch.Generator().manual_seed(0))
    measures = {'RMSE': ('squared', lambda x: x.mean(-1).sqrt()), 'DINOv2': ('dinov2', lambda x: x.mean(-1)),
                'median RMSE': ('squared', lambda x: x.median(-1).values.sqrt())}
    for measure, (key, total) in measures.items():
        a, b = total(ours[key]), total(theirs[key])
        low, high = (total(ours[key][draws]) / total(theirs[key][draws])).quantile(torch.tensor([.05, .95]))
        print(f'{name}, {measure}: {a:.4f} against {b:.4f}, ratio {a / b:.2f} ({low:.2f} to {high:.2f})', flush=True)


def calibrated() -> fd.Diffusion_P_Sampler:
    if not CALIBRATED.exists():
        sampler = fd.load_sampler(MODEL)
        print(sampler.calibrate(5), flush=True)
        sampler.save_pretrained(CALIBRATED)
    return fd.load_sampler(CALIBRATED)


def quality() -> None:
    "Our 5 calibrated calls against diffusers' 10, with the scheduler that is best on the first 32 noises."
    trials = {name: errors(fd.Space().decode(peer_samples(name, 10, 32)))['squared'].mean().sqrt() for name in PEERS}
    print(trials)
    theirs = fd.Space().decode(peer_samples(min(trials, key=trials.get), 10, N))
    ours = cached('calibrated 5', lambda noise: fd.plain(calibrated().sample(noise=noise, steps=5)), N)
    compare('5 calibrated calls', errors(ours), errors(theirs))
    rows = fd.Space().decode(converged(16)), theirs, ours
    fd.image_grid(torch.cat([fd.plain(row[:12]) for row in rows]), ncols=12).save(CACHE / 'calibrated.png')


def speed() -> None:
    "Our 5 calibrated calls against diffusers' 10."
    os.environ['TORCHINDUCTOR_CACHE_DIR'] = tempfile.mkdtemp()  # so that compiling is timed in full
    from torch._inductor import config
    noise = torch.randn(32 if DEVICE.type == 'cpu' else 512, 3, 32, 32)
    eager, compiled, net = calibrated(), calibrated(), unet().to(DEVICE)
    eager.compile, compiled.compile = False, True
    tuned = torch.compile(copy.deepcopy(net).to(memory_format=torch.channels_last), dynamic=False)

    def theirs(model: torch.nn.Module) -> None:
        run_scheduler(lambda x, t: model(x, t.to(DEVICE)), scheduler('UniPC order 2'), noise.to(DEVICE), 10)

    def theirs_tuned() -> None:
        with mixed_precision(), config.patch(freezing=True): theirs(tuned)

    rivals = {'ours, compiled': lambda: compiled.sample(noise=noise, steps=5, bs=len(noise)),
              'ours': lambda: eager.sample(noise=noise, steps=5),
              'diffusers, default': lambda: theirs(net), 'diffusers, same precision and compilation': theirs_tuned}
    first, *rounds = ({name: seconds_of(work) for name, work in rivals.items()} for _ in range(3))
    for name in rivals:
        best = min(each[name] for each in rounds)
        print(f'{name}: {len(noise) / best:.2f} images/s; the first batch took {first[name] - best:.0f} s longer',
              flush=True)


def fashion_model() -> fd.Diffusion_P_Sampler:
    "A model of our own, trained for a minute."
    return trained('fashion', 60, fashion()[0])


def own_model() -> None:
    "The same comparison on Fashion-MNIST, with the distance from real images as well."
    from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler
    from diffusers.models.unets.unet_2d import UNet2DOutput
    sampler, noise = fashion_model(), torch.randn(1000, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    truth = fd.plain(sampler.sample(noise=noise[:128], steps=200))

    def report(name: str, images: Tensor) -> None:
        error = ((fd.plain(images)[:128].float() - truth) / 127.5).square().mean().sqrt()
        print(f'{name}: RMSE {error:.4f}, Fréchet distance {distance_from_real(images):.1f}', flush=True)

    def net(x: Tensor, t: Tensor) -> UNet2DOutput:
        with mixed_precision(): return UNet2DOutput(sampler.model(x, t.to(DEVICE).expand(len(x))))

    for cls in DPMSolverMultistepScheduler, UniPCMultistepScheduler:
        steps = cls(trained_betas=sampler.q.ns.betas.tolist(), prediction_type='v_prediction')
        for calls in 10, 20:
            images = torch.cat([run_scheduler(net, steps, x.to(DEVICE), calls).cpu() for x in noise.split(125)])
            report(f'{cls.__name__}, {calls} calls', fd.Space().decode(images))
    for calls in 5, 10, 20: report(f'ours, {calls} calls', sampler.sample(noise=noise, steps=calls))
    print(f'calibrating: {seconds_of(lambda: sampler.calibrate([5, 10])):.0f} s')
    for calls in 5, 10: report(f'ours calibrated, {calls} calls', sampler.sample(noise=noise, steps=calls))


def write_images(n: int) -> None:
    with tempfile.TemporaryDirectory() as out:
        main(['sample', str(CACHE / 'fashion'), '--out', out, '--n', str(n), '--steps', '2'])
        assert sum(name.endswith('.png') for name in os.listdir(out)) == n + 1
    print(f'{n} images: {peak_mib():.0f} MiB')


def memory() -> None:
    "Peak memory of the `sample` command."
    fashion_model()
    for n in 500, 50_000: in_new_process(f'from sampling import write_images; write_images({n})')


if __name__ == '__main__': run_parts(__doc__, quality, speed, own_model, memory)
