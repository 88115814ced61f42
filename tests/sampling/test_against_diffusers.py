"The forward process and the solvers, with diffusers' schedulers as the reference."
import diffusers
import pytest
import torch
from helpers import get_max_error

import fastdiffusion.all as fd
from fastdiffusion.sampling.loop import SolverState, run_solver
from fastdiffusion.sampling.options import Options
from fastdiffusion.sampling.plan import SamplingPlan

PROCESSES = [(schedule, beta_schedule, target, prediction_type)
             for schedule, beta_schedule in (('linear', 'linear'), ('cosine', 'squaredcos_cap_v2'))
             for target, prediction_type in (('eps', 'epsilon'), ('x0', 'sample'), ('v', 'v_prediction'))]


def compute_relative_error(a, b): return ((fd.plain(a) - b).norm() / b.norm()).item()


@pytest.mark.parametrize('schedule, beta_schedule, target, prediction_type', PROCESSES)
def test_forward_process_matches_diffusers(schedule, beta_schedule, target, prediction_type):
    q = fd.DDPM_Q_Sampling(noise_schedule=schedule, target=target)
    reference = diffusers.DDPMScheduler(beta_schedule=beta_schedule)
    (x, noise), t = torch.randn(2, 1000, 1, 2, 2), torch.arange(1000)
    assert compute_relative_error(q(x, noise, t), reference.add_noise(x, noise, t)) < 1e-4
    expected = dict(eps=noise, x0=x, v=reference.get_velocity(x, noise, t))[target]
    assert compute_relative_error(q.training_target(x, noise, t), expected) < 1e-4


@pytest.mark.parametrize('solver, scheduler, options', [
    (fd.DDPM_P_Sampling(), 'DDPMScheduler', dict(variance_type='fixed_large', clip_sample=False)),
    (fd.DDPM_P_Sampling(variance='posterior'), 'DDPMScheduler', dict(clip_sample=False)),
    (fd.DDIM_P_Sampling(), 'DDIMScheduler', dict(clip_sample=False)),
    (fd.DDIM_P_Sampling(eta=.7), 'DDIMScheduler', dict(clip_sample=False)),
    (fd.DPMSolver_P_Sampling(), 'DPMSolverMultistepScheduler', {}),
    (fd.DPMSolver_P_Sampling(eta=1.), 'DPMSolverMultistepScheduler', dict(algorithm_type='sde-dpmsolver++'))])
@pytest.mark.parametrize('schedule, beta_schedule, target, prediction_type', PROCESSES)
def test_solver_matches_diffusers(schedule, beta_schedule, target, prediction_type, solver, scheduler, options):
    q = fd.DDPM_Q_Sampling(noise_schedule=schedule, target=target)
    oracle = fd.GaussianOracle(q, .1, .5)
    net = lambda x, t: oracle(x + .1 * q.ns(t).alpha * x.sin(), t)  # nonlinear, but smooth
    # At timestep 999 of the cosine schedule, reading x₀ from ε amplifies rounding 20,000 times, so start lower.
    spacing = 'leading' if (schedule, target) == ('cosine', 'eps') else 'trailing'
    reference = getattr(diffusers, scheduler)(beta_schedule=beta_schedule, prediction_type=prediction_type,
                                              timestep_spacing=spacing, **options)
    reference.set_timesteps(20)
    x = start = torch.randn(4, 1, 8, 8)
    reference_generator, generator = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    extra = dict(eta=solver.eta) if scheduler == 'DDIMScheduler' else {}
    for t in reference.timesteps:
        # diffusers adds noise after the last step; `DDPM_P_Sampling` does not
        if scheduler == 'DDPMScheduler' and t == reference.timesteps[-1]:
            x = reference.step(net(x, t), t, x).pred_original_sample
        else: x = reference.step(net(x, t), t, x, generator=reference_generator, **extra).prev_sample
    state = SolverState(solver.on(q), start, [*reference.timesteps.tolist(), -1],
                        noise=lambda: torch.randn(x.shape, generator=generator))
    denoise = fd.Diffusion_P_Sampler(net, q=q).denoiser(Options())
    assert compute_relative_error(run_solver(denoise, state), x) < 1e-4


@pytest.mark.parametrize('steps', [5, 10, 20])
@pytest.mark.parametrize('std', [.1, .5])
def test_unipc_is_more_accurate_than_diffusers(std, steps):
    q, noise = fd.DDPM_Q_Sampling(), torch.randn(4, 1, 8, 8)
    oracle, level = fd.GaussianOracle(q, .2, std), q.ns.level(999)
    exact = .2 + std * (noise - .2 * level.alpha) / ((level.alpha * std)**2 + level.sigma**2)**.5
    scheduler, reference = diffusers.UniPCMultistepScheduler(), noise
    scheduler.set_timesteps(steps)
    for t in scheduler.timesteps: reference = scheduler.step(oracle(reference, t), t, reference).prev_sample
    plan = SamplingPlan(fd.Diffusion_P_Sampler(oracle, q=q), Options(solver='unipc', steps=steps), None, noise)
    assert compute_relative_error(plan.run(noise, None), exact) < compute_relative_error(reference, exact)


def test_clipped_ddim_stays_on_exact_trajectory():
    "The data is one white image, which the network overshoots. Clipping corrects that if ε is recomputed."
    q, scheduler = fd.DDPM_Q_Sampling(), diffusers.DDIMScheduler(timestep_spacing='trailing')
    noise = torch.randn(1, 1, 8, 8)
    overshooting, level = fd.GaussianOracle(q, 1.5, 0.), q.ns.level(499)
    start = fd.plain(q(torch.ones_like(noise), noise, 999))
    scheduler.set_timesteps(2)
    reference = scheduler.step(overshooting(start, torch.tensor([999])), 999, start).prev_sample
    sampler = fd.Diffusion_P_Sampler(overshooting, fd.DDIM_P_Sampling(n_steps=2), q, space=fd.Space(), shape=(1, 8, 8))
    exact = level.alpha + level.sigma * noise
    assert get_max_error(next(sampler.iter_noise(start, 999)), exact) < 1e-4 < get_max_error(reference, exact) / 10
