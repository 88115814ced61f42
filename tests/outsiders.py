"A network family, a condition and a solver, as a user would write them."
import torch
from torch import nn

import fastdiffusion.all as fd


class Mixer(nn.Module):
    "Takes its arguments in its own order, and wraps its output."
    def __init__(self, size, width):
        super().__init__()
        self.size, self.width = size, width
        self.layers = nn.Sequential(nn.Linear(size + 3, width), nn.SiLU(), nn.Linear(width, size))

    def forward(self, extras, x): return dict(y=self.layers(torch.cat([extras, x.flatten(1)], 1)).view_as(x))


class MixerAdapter(fd.Adapter):
    family, optimizer = Mixer, dict(lr=1e-2)
    def config(self): return dict(size=self.network.size, width=self.network.width)
    def arguments(self, x, t, cond, inputs): return torch.cat([t[:, None] / 1000, cond['light']], 1), x
    def prediction(self, output): return output['y'].float()


class Level(fd.Condition):
    "A number, standardized, beside a flag that says it was given."
    def __init__(self, values=None, dropout=.1, mean=0., std=1.):
        super().__init__(values, dropout)
        self.mean, self.std = mean, std

    def learn(self, values): self.mean, self.std = float(values.mean()), float(values.std())
    def encode(self, values): return torch.tensor([[(float(value) - self.mean) / self.std, 1.] for value in values])
    def not_given(self): return torch.zeros(2)
    def title(self, row): return f'{row[0] * self.std + self.mean:.0f}' if row[1] else ''


class Renewing(fd.Solver):
    "Noises each estimate afresh, keeping only the fraction `kept` of the old noise."
    stochastic = True

    def __init__(self, kept=0., **kwargs):
        self.kept = kept
        super().__init__(**kwargs)

    def step(self, past, to, noise):
        now = past[-1]
        return to.alpha * now.x0 + to.sigma * (self.kept * now.eps + (1 - self.kept**2)**.5 * noise())
