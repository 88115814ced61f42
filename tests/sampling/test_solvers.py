"Solvers and timestep spacings, on optimal denoisers."
import math
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from helpers import get_max_error, make_oracle_sampler
from hypothesis import given
from hypothesis import strategies as st

import fastdiffusion.all as fd
from fastdiffusion.process.schedules import SCHEDULES
from fastdiffusion.process.targets import TARGETS
from fastdiffusion.sampling.loop import SolverState, run_solver
from fastdiffusion.sampling.multistep import SOLVERS
from fastdiffusion.sampling.spacing import SPACINGS, get_timesteps

TENSOR_SPACE = fd.Space((0.,), (1.,), pixels=False)  # samples are not rounded
VALID_PROCESSES = [pair for pair in product(SCHEDULES, TARGETS) if pair != ('flow', 'eps')]
STEP_COUNTS = [*range(1, 10), 16, 25, 999, 1000]  # 1 to 9 cover every solver's warm-up and every repeated level


@pytest.mark.parametrize('schedule, target', VALID_PROCESSES)
def test_solvers_follow_exact_trajectory_of_constant_image(schedule, target):
    image, calls = torch.tensor([[-.9, .1], [.4, .8]]), []
    sampler = make_oracle_sampler(image, 0., schedule, target, (1, 2, 2), space=TENSOR_SPACE)
    oracle = sampler.model
    sampler.model = lambda x, t: calls.append((t.item(), x)) or oracle(x, t)
    for solver, steps in product(SOLVERS, STEP_COUNTS):
        if steps > 25 and target != 'v': continue  # a solver never sees the target
        calls.clear()
        sample, timesteps = sampler.sample(1, steps=steps, solver=solver, seed=0), [t for t, _ in calls]
        assert len(timesteps) == steps
        assert timesteps[0] == 999
        assert all(a > b or (a == b and solver in ('heun', 'repaint')) for a, b in pairwise(timesteps)), (solver, steps)
        # ε amplifies float32 rounding by 1/α, which is 20,000 at the end of the cosine schedule.
        assert get_max_error(sample, image) < (1e-5 if target != 'eps' or steps > 5 else 2e-2), (solver, steps)
        if not SOLVERS[solver]().stochastic and steps <= 25:
            implied = [(x - (level := sampler.q.ns.level(t)).alpha * image) / level.sigma for t, x in calls]
            assert get_max_error(torch.stack(implied), implied[0]) < 2e-2, (solver, steps)


@given(st.sampled_from(list(SCHEDULES)), st.sampled_from(list(SPACINGS)), st.integers(1, 1000), st.integers(0, 999))
def test_timesteps_decrease_strictly_from_any_start(schedule, spacing, n, start):
    timesteps = get_timesteps(spacing, SCHEDULES[schedule](), n, start)
    assert timesteps[0] == start
    assert timesteps[-1] >= 0
    assert len(timesteps) == min(n, start + 1)
    assert all(a > b for a, b in pairwise(timesteps))


@pytest.mark.parametrize('solver', SOLVERS)
def test_samples_do_not_depend_on_target(solver):
    samplers = [make_oracle_sampler(.2, .4, 'linear', target, space=TENSOR_SPACE) for target in TARGETS]
    first, *rest = (sampler.sample(4, steps=12, solver=solver, seed=0) for sampler in samplers)
    assert max(get_max_error(first, other) for other in rest) < 1e-3


@pytest.mark.parametrize('solver, order', [
    (fd.DDIM_P_Sampling(), 1), (fd.Heun_P_Sampling(), 2), (fd.DPMSolver_P_Sampling(), 2),
    (fd.UniPC_P_Sampling(order=1), 2),
    (fd.UniPC_P_Sampling(order=2), 3), (fd.UniPC_P_Sampling(order=3), 4), (fd.IPNDM_P_Sampling(order=2), 2),
    (fd.IPNDM_P_Sampling(order=3), 3), (fd.IPNDM_P_Sampling(order=4), 4)])
def test_order_of_convergence(solver, order):
    "For N(0, 1) data, x/α is proportional to √(1 + (σ/α)²) along a trajectory."
    has_uniform_ratios = isinstance(solver, fd.IPNDM_P_Sampling)  # its weights assume even steps in σ/α

    def compute_error(n):
        ratios = np.linspace(.05, 3, n) if has_uniform_ratios else np.geomspace(.05, 3, n)
        q = fd.DDPM_Q_Sampling(noise_schedule=fd.NoiseSchedule(np.ones(n), ratios))
        get_exact_sample = lambda t: torch.full((1, 1, 1, 1), math.hypot(1, ratios[int(t)]), dtype=torch.float64)
        bound_solver = solver.on(q)
        bound_solver.spacing = list(range(n - 1, -1, -1))
        denoise = lambda x, t, cond: x / (1 + ratios[int(t)]**2)
        state = SolverState(bound_solver, get_exact_sample(n - 1), bound_solver.times())
        for _ in range(0 if isinstance(solver, fd.Heun_P_Sampling) else 3):  # an exact warm-up, as the theory assumes
            state.advance(denoise(state.x, state.timesteps[0], None))
            state.x = get_exact_sample(state.timesteps[0])
        return get_max_error(run_solver(denoise, state), get_exact_sample(0))
    assert math.log2(compute_error(400) / compute_error(800)) > order - .25


@pytest.mark.parametrize('solver, order',
                         [(fd.DDPM_P_Sampling(variance='posterior'), 1), (fd.DPMSolver_P_Sampling(eta=1.), 2)])
def test_weak_order_of_stochastic_solvers(solver, order):
    "The sample is linear in its draws, so giving each draw its own pixel yields the variance exactly."
    def compute_error(n):
        ratios = np.geomspace(.01, 100, n)
        bound_solver = solver.on(fd.DDPM_Q_Sampling(noise_schedule=fd.NoiseSchedule(np.ones(n), ratios)))
        draws = iter(torch.eye(n).double().view(n, 1, 1, 1, n))
        state = SolverState(bound_solver, next(draws) * math.hypot(1, 100), range(n - 1, -1, -1), noise=draws.__next__)
        return abs(run_solver(lambda x, t, cond: x / (1 + ratios[int(t)]**2), state).square().sum().item() - 1.0001)
    assert math.log2(compute_error(200) / compute_error(400)) > order - .25
