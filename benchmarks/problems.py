"""Seeded random transport problems, ordinary and awkward."""

import numpy as np
import torch

from benchmarks.reference import Data

RELATIONS = ("shifted", "resampled", "noisy copy", "subset", "duplicates", "near duplicates")
# The sizes of both samples, and the dimension.
OVERLAPPING_SHAPES = {
    "tall": ((200_000, 100), 16),
    "clusters": ((50_000, 50_000), 16),
    "plane": ((50_000, 50_000), 2),
    "heavy-tails": ((20_000, 20_000), 8),
}
SHARED_COLUMNS = {
    "timestamp": [1.7e9 + 86400 * 365 * year for year in range(5)],
    "sentinel": [-9999999.0, 0.0, 0.0, 0.0, 0.0],
}


def blobs(seed, n, d, classes=3, gap=2.0, shift=0.0, dtype=np.float64):
    """Labelled Gaussian clusters. The centers depend on the shape alone, not on the seed."""
    centers = gap * np.random.default_rng([d, classes]).normal(size=(classes, d))
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.r_[np.arange(classes), rng.integers(classes, size=n)][:n])
    spread = np.geomspace(1, 0.2, d)
    return Data((centers[labels] + shift + spread * rng.normal(size=(n, d))).astype(dtype), labels)


def draw_overlapping_pair(name, scale=1.0, seed=0, dim=None, cluster_count=20):
    """Two float32 samples of one distribution, with `scale` times the usual number of rows."""
    rng = np.random.default_rng(seed)
    sizes, default_dim = OVERLAPPING_SHAPES[name]
    dim = dim or default_dim
    has_clusters = name in ("tall", "clusters")
    centers = 5 * rng.normal(size=(cluster_count, dim if has_clusters else 16))
    samples = []
    for size in sizes:
        shape = size if size <= 100 else round(scale * size), dim
        if has_clusters:
            sample = centers[rng.integers(cluster_count, size=shape[0])] + rng.normal(size=shape)
        else:
            sample = rng.normal(size=shape) if name == "plane" else rng.lognormal(0, 1.5, shape)
        samples.append(sample.astype(np.float32))
    return samples


def relu_features(seed, n, d):
    """Float32 features like a network's last layer: correlated, non-negative, a steep spectrum."""
    mixing = np.random.default_rng(d).normal(size=(d, d)) / np.arange(1, d + 1)[:, None] ** 0.6
    rng = np.random.default_rng(seed)
    return (rng.normal(0.05 * seed, size=(n, d)) @ mixing).clip(0).astype(np.float32)


def random_inception_weights():
    """A seeded state dict of the FID network, scaled so that its features depend on the image."""
    from torchvision.models import inception_v3

    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng([]):
        state = inception_v3(num_classes=1008, aux_logits=False, init_weights=False).state_dict()
    for name, value in state.items():
        if name.endswith(("bn.weight", "running_var")):
            value.uniform_(0.8, 1.2, generator=generator)
        elif value.is_floating_point():
            spread = (2 / value[0].numel()) ** 0.5 if value.ndim > 1 else 0.02
            value.normal_(0, spread, generator=generator)
    return state


def random_text_model(directory, layers):
    """Saves an untrained model of MiniLM's width, and returns the words that it knows."""
    import transformers

    words = [f"w{i}" for i in range(1000)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": layers}
    transformers.BertModel(
        transformers.BertConfig(vocab_size=len(tokens), **sizes)
    ).save_pretrained(directory)
    vocabulary = {token: i for i, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=256).save_pretrained(directory)
    return words


def add_shared_column(data, kind, scale=1.0):
    """Prepend a column whose few distinct values are far apart, in float64.

    Its values follow the row index. So their proportions match between two datasets whose sizes
    are equal or multiples of five, and little or no mass has to cross between them.
    """
    values = scale * np.array(SHARED_COLUMNS[kind])[np.arange(len(data.x)) % 5]
    return data._replace(x=np.c_[values, data.x])


def random_problem(seed, largest):
    """Two datasets, the options for `reference.cost_matrix`, and a description."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    n, m = (
        int(largest ** pick(rng.random(), 1 - rng.random() / 12, 1 - rng.random() / 12))
        for _ in "nm"
    )
    d, classes = pick(1, 2, 3, 8, 32, 200), pick(1, 2, 10, 100)
    gap, relation = pick(0, 1, 5, 100, 1e4), pick(*RELATIONS)
    a = blobs(rng, n, d, classes, gap)
    b = blobs(rng, pick(n, m), d, classes, gap, pick(0.3, 5) if relation == "shifted" else 0)
    if relation == "noisy copy":
        order = rng.permutation(n)
        b = Data(a.x[order] + pick(0, 1e-4, 1e-2) * rng.normal(size=(n, d)), a.y[order])
    elif relation == "subset":
        b = Data(a.x[: max(n - 10, 1)], a.y[: max(n - 10, 1)])
    elif relation.endswith("duplicates"):
        sides, noise = [], 1e-6 * (relation != "duplicates")
        for x, y, _ in (a, b):
            rows = rng.integers(min(len(x), pick(3, 30, 300)), size=len(x))
            sides.append(Data(x[rows] + noise * rng.normal(size=x.shape), y[rows]))
        a, b = sides
    tail, scale = pick(0, 0, 1, 4), pick(1, 1, 1e-6, 1e6)
    offset, dtype = pick(0, 0, 1e4), pick(np.float32, np.float64)
    a, b = (
        Data(
            ((x + offset) * scale).astype(dtype),
            y,
            rng.lognormal(0, tail, len(x)) if tail else None,
        )
        for x, y, _ in (a, b)
    )
    options = {"p": pick(2, 2, 1), "method": pick(None, None, "gaussian", "diagonal", "means")}
    # Drawn last, so that it changes nothing else about the problem of a seed.
    shared_column = pick(None, None, None, *SHARED_COLUMNS)
    if shared_column is not None:
        a, b = (add_shared_column(side, shared_column, scale) for side in (a, b))
        relation += f", {shared_column} column"
    description = (
        f"seed {seed}: {relation}, {len(a.x)} x {len(b.x)} x {d}, {classes} classes, gap {gap:g}, "
        f"tail {tail}, scale {scale:g}, offset {offset:g}, {dtype.__name__}, {options}"
    )
    return a, b, options, description
