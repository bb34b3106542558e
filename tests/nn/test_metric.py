import io

import pytest
import torch

from benchmarks import reference
from benchmarks.problems import blobs
from otdist.nn import FrechetMetric
from tests.assertions import assert_close


def test_state_is_preserved_by_half_and_checkpoint(device):
    a, b = blobs(0, 3000, 5, shift=1e4).x, blobs(1, 200, 5, shift=1e4).x
    metric, restored = FrechetMetric(b).to(device), FrechetMetric(b)
    batches = torch.tensor(a, device=device).split(700)
    for batch in (*batches[:2], batches[0][:0]):
        metric.update(batch)
    file = io.BytesIO()
    torch.save(metric.half().state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for batch in batches[2:]:
        restored.update(batch)
    assert_close(metric.compute(), reference.frechet(a[:1400], b), 1e-8)
    assert_close(restored.compute(), reference.frechet(a, b), 1e-8)
    restored.reset()
    with pytest.raises(ValueError, match="0 rows"):
        restored.compute()
    with pytest.raises(ValueError, match="batch has 2 columns but reference has 5"):
        restored.update(batches[0][:, :2])


def test_encoder_stays_frozen_inside_training_model(photos):
    encoder = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 14, 14), torch.nn.BatchNorm2d(2)).eval()
    images = torch.from_numpy(photos).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        features = encoder(images).flatten(1).numpy()
    model = torch.nn.ModuleDict({"metric": FrechetMetric(images[:20], encoder)}).train().half()
    with torch.autocast("cpu"):
        model["metric"].update(images[20:30])
        model["metric"].update([images[30:], torch.zeros(10)])
    assert not encoder[1].training and not encoder[1].running_mean.any()
    assert not list(model.parameters())
    assert_close(model["metric"].compute(), reference.frechet(features[20:], features[:20]), 1e-4)


def test_encoder_given_by_name(photos):
    metric = FrechetMetric(photos[:20], "pixels", size=4)
    for batch in torch.from_numpy(photos[:20]).split(7):
        metric(batch)
    assert metric.compute() < 1e-10
