"""A 25-parameter ReLU network fitted to exp(-x) cos(2πx), tested on shifted inputs."""

import torch

import otdist
from benchmarks.studies.reporting import arguments, panels, table

STARTS = 32


def curve(x):
    return torch.exp(-x) * torch.cos(2 * torch.pi * x)


def fitted(x):
    """One hidden layer of 8 units. Such a network often sticks, so the best of many starts wins."""
    torch.manual_seed(0)
    slopes, outputs = torch.randn(2, STARTS, 1, 8)
    biases = -slopes * torch.empty(STARTS, 1, 8).uniform_(-2, 2)
    weights = [
        w.clone().requires_grad_() for w in (slopes, biases, outputs, torch.zeros(STARTS, 1))
    ]

    def networks(inputs):
        return ((inputs * weights[0] + weights[1]).relu() * weights[2]).sum(2) + weights[3]

    optimiser = torch.optim.Adam(weights, 0.03)
    for _ in range(6000):
        optimiser.zero_grad()
        errors = (networks(x) - curve(x[:, 0])).square().mean(1)
        errors.sum().backward()
        optimiser.step()
    return lambda inputs: networks(inputs)[errors.argmin()].detach()[:, None]


def main():
    args = arguments(__doc__)
    x = torch.linspace(-2, 2, 200)[:, None]
    network, rows = fitted(x), []
    figure, axes = panels(2)
    for centered, panel in zip((False, True), axes, strict=True):
        panel.plot(x, curve(x), "k", linewidth=1, label="f(x)")
        for shift in (-0.5, 0, 0.5):
            seen = x + shift - centered * (x + shift).mean()
            errors = ((network(seen) - curve(truth)).square().mean() for truth in (x, x + shift))
            name = f"{shift:+g}" + ", centered" * centered
            rows.append([name, f"{otdist.frechet_distance(x, seen):.2f}", *errors])
            panel.plot(x, network(seen), label=f"shift {shift:+g}")
        panel.set(xlabel="x", title="centered inputs" if centered else "raw inputs")
    table(["shift", "Fréchet", "MSE against f(x)", "MSE against f(x + shift)"], rows)
    axes[1].legend(frameon=False)
    figure.savefig(args.out / "toy.png")


if __name__ == "__main__":
    main()
