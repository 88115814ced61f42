"""Students of one and two calls, beside their teacher and beside diffusers.

`students` distils the models that `colour.py --data fashion --seconds 30` and `--data emoji --seconds 120` leave in the
cache, each for as long as it trained. No judge plays any part in training.
"""
import timeit
from functools import partial

import torch
from cifar_reference import MODEL, peer_samples, run_scheduler, scheduler, unet
from colour import DATA, SAMPLES, report, score
from common import CACHE, run_parts, seconds_of
from diffusers import UniPCMultistepScheduler
from training_race import train_diffusers

import fastdiffusion.all as fd

TEACHERS = dict(fashion=30, emoji=120)


def student(data: str, steps: int) -> fd.Diffusion_P_Sampler:
    if not (folder := CACHE / f'student {data} {steps}').exists():
        teacher = fd.load_sampler(CACHE / f'colour {data} ours {TEACHERS[data]}')
        dls = fd.DiffusionDataLoaders.from_arrays(DATA[data]())
        teacher.distill(steps, TEACHERS[data], dls, quiet=True).save_pretrained(folder)
    return fd.load_sampler(folder)


def judge(name: str, data: str, samples: torch.Tensor) -> None:
    fd.image_grid(samples[:36], ncols=12).save(CACHE / f'{name}.png')
    report(name, score(data, DATA[data](), fd.plain(samples)))


def students() -> None:
    for data, seconds in TEACHERS.items():
        teacher = fd.load_sampler(CACHE / f'colour {data} ours {seconds}')
        for steps in 1, 2:
            judge(f'{data} student {steps}', data, student(data, steps).sample(SAMPLES, seed=0))
        judge(f'{data} teacher at 2', data, teacher.sample(SAMPLES, steps=2, seed=0))


def diffusers_samples(peer: fd.Diffusion_P_Sampler) -> torch.Tensor:
    "In 20 steps of UniPC."
    steps = UniPCMultistepScheduler(trained_betas=peer.q.ns.betas.tolist(), prediction_type='v_prediction')
    return torch.cat([run_scheduler(peer.model, steps, noise, 20)
                      for noise in torch.randn(SAMPLES, *peer.shape).split(64)])


def peers() -> None:
    "diffusers trains for 2.5 times the teacher's and the student's time together."
    for data, seconds in TEACHERS.items():
        torch.manual_seed(0)
        samples = diffusers_samples(train_diffusers(DATA[data](), 5 * seconds))
        judge(f'{data} diffusers', data, fd.Space().decode(samples))


def rates() -> None:
    "Its speed does not depend on how long it trained."
    for data in TEACHERS:
        theirs = seconds_of(partial(diffusers_samples, train_diffusers(DATA[data](), 1)))
        fast = min(seconds_of(partial(ours.sample, SAMPLES)) for ours in [student(data, 1)] * 3)
        print(f'{data}: {SAMPLES / fast:.0f} images/s against {SAMPLES / theirs:.1f}: {theirs / fast:.0f} times')


@torch.no_grad()
def one_picture() -> None:
    for data in TEACHERS:
        fast = student(data, 1)
        jobs = partial(fast.model, torch.randn(1, *fast.shape), torch.tensor([900.])), partial(fast.sample, 1)
        rounds = torch.tensor([[timeit.timeit(job, number=20) for job in jobs] for _ in range(15)])
        bare, whole = (50 * rounds.min(0).values).tolist()
        print(f'{data}: one picture takes {whole:.2f} ms, {whole / bare:.2f} times a bare call', flush=True)


def cifar() -> None:
    "Fifteen minutes and no data, against the best of diffusers' ten steps."
    if not (folder := CACHE / 'student cifar 3').exists():
        fd.load_sampler(MODEL).distill(3, 900).save_pretrained(folder)
    fast, theirs = fd.load_sampler(folder), peer_samples('UniPC order 2', 10, 512)
    judge('cifar student 3', 'cifar', fast.sample(512, seed=0))
    judge('cifar diffusers 10', 'cifar', fd.Space().decode(theirs))
    default = partial(run_scheduler, unet(), scheduler('UniPC order 2'), torch.randn(8, 3, 32, 32), 10)
    print(f'{seconds_of(default) / seconds_of(partial(fast.sample, 8)):.1f} times its default speed')


if __name__ == '__main__': run_parts(__doc__, students, peers, rates, one_picture, cifar)
