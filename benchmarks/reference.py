"""Slow, plain float64 references in NumPy and SciPy. They share no code with the engine.

A dataset here is a `Data` tuple, or a bare array of features.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import svdvals
from scipy.linalg.lapack import dgejsv
from scipy.spatial.distance import cdist
from scipy.special import logsumexp


class Data(NamedTuple):
    x: Any
    y: Any = None
    w: Any = None


def clean(data):
    """Float64 features, labels and normalised weights of the rows that have weight."""
    x, y, w = data if isinstance(data, tuple) else Data(data)
    x = np.asarray(x, np.float64)
    w = np.ones(len(x)) if w is None else np.asarray(w, np.float64)
    y = np.zeros(len(x), int) if y is None else np.asarray(y)
    return Data(x[w > 0], y[w > 0], w[w > 0] / w.sum())


def root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.sqrt(values.clip(0))) @ vectors.T


def frechet_from_statistics(mean_a, cov_a, mean_b, cov_b):
    cross = svdvals(root(cov_a) @ root(cov_b)).sum()
    return np.square(mean_a - mean_b).sum() + np.trace(cov_a) + np.trace(cov_b) - 2 * cross


def _gaussian(data, correction):
    x, _, w = clean(data)
    mean = w @ x
    rows = (x - mean) * np.sqrt(w / (1 - correction * (w @ w)))[:, None]
    return mean, np.linalg.qr(rows, mode="r") if len(rows) > rows.shape[1] else rows


def _between_gaussians(left, right, method):
    (mean_a, f), (mean_b, g) = left, right
    total = np.square(mean_a - mean_b).sum()
    if method == "diagonal":
        total += np.square(np.linalg.norm(f, axis=0) - np.linalg.norm(g, axis=0)).sum()
    elif method == "gaussian":
        traces = np.square(f).sum() + np.square(g).sum()
        bures = traces - 2 * svdvals(f @ g.T).sum()
        if bures < 1e-3 * traces:  # That cancelled: align the factors and subtract them instead.
            f, g = sorted((f, g), key=len)
            u, _, vh = np.linalg.svd(f @ g.T, full_matrices=False)
            if np.square(f[:, 0]).sum() > 1e8 * np.square(f[:, 1:]).sum() > 0:
                # One huge column. Jacobi's method keeps the small singular vectors accurate.
                f, g = np.linalg.qr(f, mode="r"), np.linalg.qr(g, mode="r")
                _, v, u, *_ = dgejsv(g @ f.T, joba=3, jobr=0, jobp=0)
                vh = v.T
            bures = np.square((u @ vh).T @ f - g).sum()
        total += bures
    return total


def frechet(a, b):
    a, b = clean(a), clean(b)
    left, right = (_gaussian(side._replace(x=side.x - a.x[0]), 1) for side in (a, b))
    return _between_gaussians(left, right, "gaussian")


def label_table(a, b, method="gaussian", p=2, correction=0):
    a, b = clean(a), clean(b)
    left, right = (
        [Data(s.x[s.y == c] - a.x[0], None, s.w[s.y == c]) for c in np.unique(s.y)] for s in (a, b)
    )
    if method == "empirical":
        return np.array([[wasserstein(u, v, p) for v in right] for u in left])
    left, right = ([_gaussian(part, correction) for part in side] for side in (left, right))
    return np.array([[_between_gaussians(u, v, method) for v in right] for u in left]) ** (p / 2)


def cost_matrix(a, b, p=2, method=None, label_weight=1.0, correction=0):
    """The cost of every pair; `method=None` ignores labels."""
    a, b = clean(a), clean(b)
    if a.x.size * len(b.x) < 1e9:
        cost = cdist(a.x, b.x, "sqeuclidean")
    else:
        x, y = a.x - a.x.mean(0), b.x - a.x.mean(0)
        norms = np.square(x).sum(1)[:, None] + np.square(y).sum(1)
        cost = norms - 2 * x @ y.T
        for i, j in zip(*np.nonzero(cost < 1e-3 * norms), strict=True):
            cost[i, j] = np.square(a.x[i] - b.x[j]).sum()
    if p == 1:
        np.sqrt(cost, out=cost)
    if method is not None:
        rows, columns = (np.unique(side.y, return_inverse=True)[1] for side in (a, b))
        cost += label_weight * label_table(a, b, method, p, correction)[np.ix_(rows, columns)]
    return cost


def transport_bounds(cost, a, b):
    """The exact cost as (dual, primal). POT proposes a solution, and duality checks it here."""
    import ot

    scale = cost.max() or 1.0
    plan, log = ot.emd(a, b, cost / scale, numItermax=10**9, log=True)
    assert np.abs(plan.sum(1) - a).sum() + np.abs(plan.sum(0) - b).sum() < 1e-11
    g = log["v"] * scale
    dual, primal = a @ (cost - g).min(1) + b @ g, np.vdot(plan, cost)
    assert primal - dual <= 1e-9 * scale
    return dual, primal


def wasserstein(a, b, p=2):
    return otdd(a, b, p, None)


def otdd(a, b, p=2, method="gaussian", label_weight=1.0, correction=0):
    cost = cost_matrix(a, b, p, method, label_weight, correction)
    return transport_bounds(cost, clean(a).w, clean(b).w)[1]


def entropic(cost, a, b, epsilon):
    """`min <P, C> + epsilon KL(P, a⊗b)` and its plan."""
    value, plan, error = _newton(cost, a, b, epsilon)
    assert error < 1e-7
    return value, plan


def entropic_bounds(cost, a, b, epsilon):
    """The dual value, and that plus the most that the misplaced mass can cost."""
    value, _, error = _newton(cost, a, b, epsilon)
    return value, value + error * np.ptp(cost)


def _newton(cost, a, b, epsilon):
    """Damped Newton steps on the semi-dual. Returns the value, the plan and its marginal error."""

    def evaluate(g, level_epsilon):
        logits = (g - cost) / level_epsilon + np.log(b)
        norm = logsumexp(logits, axis=1)
        return b @ g - level_epsilon * (a @ norm), np.exp(logits - norm[:, None])

    g, level_epsilon = np.zeros(len(b)), max(np.ptp(cost), epsilon)
    while True:
        level_epsilon = max(level_epsilon / 4, epsilon)
        value, shares = evaluate(g, level_epsilon)
        for _ in range(200):
            arriving = a @ shares
            error = np.abs(b - arriving).sum()
            if error < (1e-10 if level_epsilon == epsilon else 1e-5):
                break
            hessian = np.diag(arriving + (1e-11 + 1e-2 * error) * b) - (shares.T * a) @ shares
            step = level_epsilon * np.linalg.solve(hessian, b - arriving)
            while (trial := evaluate(g + step, level_epsilon))[0] < value - 1e-13 * abs(value):
                step /= 2
            g, (value, shares) = g + step, trial
        if level_epsilon == epsilon:
            return value, a[:, None] * shares, np.abs(b - a @ shares).sum()


def entropic_by_scaling(cost, a, b, epsilon):
    """The same value for large problems, by annealed Sinkhorn steps until the marginals agree."""
    g, level_epsilon = np.zeros(len(b)), max(cost.mean(), epsilon)
    while True:
        level_epsilon = max(level_epsilon / 3, epsilon)
        f = (cost - g).min(1)
        kernel, v = np.exp(np.maximum((f[:, None] + g - cost) / level_epsilon, -300)), b
        while True:
            u = a / (kernel @ v)
            arriving = u @ kernel
            if np.abs(v * arriving - b).sum() < (1e-4 if level_epsilon == epsilon else 1e-2):
                break
            v = b / arriving
        g = g + level_epsilon * np.log(v / b)
        if level_epsilon == epsilon:
            return a @ (f + epsilon * np.log(u / a)) + b @ g


def sinkhorn(a, b, epsilon, debias=True, p=2, method=None):
    def term(left, right):
        cost = cost_matrix(left, right, p, method)
        return entropic(cost, clean(left).w, clean(right).w, epsilon)[0]

    return term(a, b) - ((term(a, a) + term(b, b)) / 2 if debias else 0)
