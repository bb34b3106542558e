"""What other tools do, each with its best settings. They are imported only when they run."""

import contextlib
import os
import warnings
from unittest import mock

import numpy as np
import torch
from torch.nn.functional import interpolate

from benchmarks import reference as references


def spectral_root(matrix):
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * values.clamp_min(0).sqrt()[..., None, :]) @ vectors.mT


def _class_statistics(x, y):
    groups = [x[y == label] for label in y.unique()]
    return [(rows.mean(0), rows.T.cov(correction=0)) for rows in groups]


def spectral_table(left, right=None):
    """One float32 eigendecomposition per class pair. The left roots are computed once."""
    first = _class_statistics(*left)
    second = first if right is None else _class_statistics(*right)
    table = left[0].new_zeros(len(first), len(second))
    for i, (mean, covariance) in enumerate(first):
        root = _root_or_retry(covariance)
        for j in range(0 if right is not None else i + 1, len(second)):
            other_mean, other = second[j]
            cross = _root_or_retry(root @ other @ root).trace()
            table[i, j] = (
                (mean - other_mean).square().sum() + (covariance + other).trace() - 2 * cross
            )
    return table if right is not None else table + table.T


def _root_or_retry(matrix):
    """On some real classes float32 `eigh` fails or gives NaN, and float64 has to step in."""
    with contextlib.suppress(torch.linalg.LinAlgError):
        if (root := spectral_root(matrix)).isfinite().all():
            return root
    return spectral_root(matrix.double()).float()


def squared_distances(x, y):
    norms = x.square().sum(-1)[..., None] + y.square().sum(-1)[..., None, :]
    return norms.baddbmm_(x, y.mT, alpha=-2) if x.ndim == 3 else norms.addmm_(x, y.T, alpha=-2)


def dense_otdd(left, right, epsilon=0.2, right_table=None):
    """The method of microsoft/otdd, by default at its regularisation, on our scale (twice its)."""
    from geomloss import SamplesLoss

    cross = spectral_table(left, right)
    own = [spectral_table(left), spectral_table(right) if right_table is None else right_table]
    table = torch.cat([torch.cat([own[0], cross], 1), torch.cat([cross.T, own[1]], 1)])

    def cost(u, v):
        labels = table[u[0, :, -1].long()][:, v[0, :, -1].long()]
        return squared_distances(u[..., :-1], v[..., :-1]).add_(labels)

    u, v = (
        torch.cat([x, y.unique(return_inverse=True)[1][:, None] + offset], 1)
        for (x, y), offset in ((left, 0), (right, len(cross)))
    )
    loss = SamplesLoss("sinkhorn", blur=epsilon**0.5, cost=cost, backend="tensorized")
    return loss(u, v)


def pot_exact(x, y):
    import ot

    return ot.emd2([], [], ot.dist(x.numpy(), y.numpy()), numItermax=10**9)


def pot_labeled(a, b, p, method):
    """POT on a float64 cost, with the reference's label table if there is a `method`."""
    import ot

    (x, rows, left), (y, columns, right) = references.clean(a), references.clean(b)
    cost = ot.dist(x, y, "sqeuclidean" if p == 2 else "euclidean")
    if method is not None:
        index = (np.unique(labels, return_inverse=True)[1] for labels in (rows, columns))
        cost += references.label_table(a, b, method, p)[np.ix_(*index)]
    return ot.emd2(left, right, cost, numItermax=10**9)


def torchmetrics_frechet(mean_a, cov_a, mean_b, cov_b):
    from torchmetrics.image.fid import _compute_fid

    return _compute_fid(mean_a, cov_a, mean_b, cov_b)


def torchmetrics_frechet_of_rows(x, y):
    x, y = x.double(), y.double()
    return torchmetrics_frechet(x.mean(0), x.T.cov(), y.mean(0), y.T.cov())


def torchmetrics_epoch(batches, mean, covariance):
    """The sums that its FID metric keeps, without the module around them."""
    total, squares, n = torch.zeros_like(mean), torch.zeros_like(covariance), 0
    for batch in batches:
        x = batch.double()
        total, squares, n = total.add_(x.sum(0)), squares.add_(x.T @ x), n + len(x)
    own = (squares - total.outer(total) / n) / (n - 1)
    return torchmetrics_frechet(total / n, own, mean, covariance)


def torch_kl(x, y, shrinkage=0.01):
    normals = []
    for rows in (x.double(), y.double()):
        covariance = rows.T.cov()
        ridge = shrinkage * covariance.diagonal().mean() * torch.eye(len(covariance)).double()
        normals.append(
            torch.distributions.MultivariateNormal(
                rows.mean(0), (1 - shrinkage) * covariance + ridge, validate_args=False
            )
        )
    return torch.distributions.kl_divergence(*normals)


def plain_mmd(x, y, bandwidth):
    """Whole float64 kernel matrices: Gaussian, or with no bandwidth, KID's."""

    def kernel(u, v):
        if bandwidth is None:
            return (u @ v.T).div_(u.shape[1]).add_(1).pow_(3)
        return squared_distances(u, v).mul_(-0.5 / bandwidth**2).exp_()

    x, y = x.double(), y.double()
    own = (kernel(u, u).fill_diagonal_(0).sum() / (len(u) * (len(u) - 1)) for u in (x, y))
    return sum(own) - 2 * kernel(x, y).mean()


def numpy_round_trip(path, **arrays):
    with path.open("wb") as file:
        np.savez(file, **arrays)
        file.flush()
        os.fsync(file.fileno())
    with np.load(path) as archive:
        return dict(archive)


def geomloss_entropic(x, y, epsilon, scaling, backend="tensorized", debias=False):
    """GeomLoss halves the squared distance, and so its epsilon and its value."""
    from geomloss import SamplesLoss

    blur = (epsilon / 2) ** 0.5
    return 2 * SamplesLoss("sinkhorn", 2, blur, scaling=scaling, debias=debias, backend=backend)(
        x, y
    )


def pot_entropic(x, y, epsilon, method, steps, dtype):
    """The dual value after POT's iteration, which is nearer the truth than its primal."""
    import ot

    cost = squared_distances(x, y).to(dtype)
    a, b = (cost.new_full((count,), 1 / count) for count in cost.shape)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _, log = ot.sinkhorn(a, b, cost, epsilon, method, numItermax=steps, stopThr=0, log=True)
    log_u, log_v = (log[f"log_{k}"] if f"log_{k}" in log else log[k].log() for k in "uv")
    return epsilon * (a @ (log_u - a.log()) + b @ (log_v - b.log()))


def flash_entropic(x, y, epsilon, steps):
    from flash_sinkhorn import SamplesLoss

    options = {"backend": "alternating", "use_epsilon_scaling": False, "debias": False}
    return SamplesLoss("sinkhorn", eps=epsilon, n_iters=steps, **options)(x, y)


def flash_otdd(a, b, table, epsilon, scaling):
    from flash_sinkhorn import SamplesLoss

    options = {"label_cost_matrix": table.float(), "lambda_y": 1.0, "debias": False}
    loss = SamplesLoss("sinkhorn", blur=epsilon**0.5, scaling=scaling, **options)
    return loss(a.features, b.features, label_x=a.labels, label_y=b.labels)


def pot_lazy(x, y):
    import ot

    return ot.lp.emd2_lazy(
        x.double().numpy(), y.double().numpy(), numItermax=10**9, return_matrix=False
    )


def ortools_assignment(x, y):
    """OR-tools' cost scaling on costs rounded to 1e-8 of the largest. It needs equal sizes."""
    from ortools.graph.python.linear_sum_assignment import SimpleLinearSumAssignment

    cost, solver = squared_distances(x, y).numpy(), SimpleLinearSumAssignment()
    rows, columns = np.indices(cost.shape, dtype=np.int32).reshape(2, -1)
    solver.add_arcs_with_cost(rows, columns, (cost * (1e8 / cost.max())).astype(np.int64).ravel())
    assert solver.solve() == solver.OPTIMAL
    return np.mean([cost[row, solver.right_mate(row)] for row in range(len(x))], dtype=np.float64)


def mdot_rounded(x, y, inverse_epsilon):
    from mdot_tnt import solve_OT

    cost = squared_distances(x, y).double()
    a, b = (cost.new_full((count,), 1 / count) for count in cost.shape)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return cost.max() * solve_OT(a, b, cost / cost.max(), inverse_epsilon)


def regot_entropic(x, y, relative_epsilon):
    import regot

    cost = np.asfortranarray(squared_distances(x, y).double().numpy())
    a, b = (np.full(count, 1 / count) for count in cost.shape)
    return np.vdot(regot.sinkhorn_splr(cost / cost.max(), a, b, relative_epsilon).plan, cost)


def pytorch_fid_network(weights, **options):
    """Pytorch-fid's network, with the given weights file in place of its download."""
    from pytorch_fid import inception

    state = torch.load(weights, weights_only=True)
    with mock.patch.object(inception, "load_state_dict_from_url", return_value=state):
        return inception.InceptionV3(**options).eval()


@torch.no_grad()
def plain_inception(batches, device="cpu", state=None):
    """Torchvision's network in a float32 loop over uint8 batches."""
    from torchvision.models import inception_v3

    model = inception_v3(aux_logits=False, init_weights=False).eval()
    if state is not None:
        model.load_state_dict(state)
    model.fc = torch.nn.Identity()
    model.to(device)
    resized = (interpolate(x.to(device).contiguous() / 255, 299, mode="bilinear") for x in batches)
    return torch.cat([model(2 * x - 1) for x in resized])


def sentence_features(name, texts, batch_size, device="cpu"):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device=device).encode(texts, batch_size=batch_size)


def eigh_frechet_loss(reference):
    """Autograd through `eigvalsh` in float64, with the reference's root computed once."""
    mean, covariance = reference.double().mean(0), reference.double().T.cov()
    root = spectral_root(covariance)

    def loss(x):
        own = x.double().T.cov()
        cross = torch.linalg.eigvalsh(root @ own @ root).clamp_min(1e-18).sqrt().sum()
        return (x.double().mean(0) - mean).square().sum() + (own + covariance).trace() - 2 * cross

    return loss
