"""The alternatives, from their own packages. Each gives (familiarity score, probabilities)."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import vbll
from laplace import Laplace
from pytorch_ood import detector
from scipy.optimize import minimize_scalar
from sklearn.covariance import LedoitWolf
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from tasks import Split
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from natpn_head.data.rows import Reading

PROBE = "probe, temperature-scaled"
STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
STEPS, BATCH = 600, 128

Result = tuple[str, Tensor, Tensor]


def standardiser(train: Tensor) -> nn.Linear:
    """Centres; scales the columns of a narrow table apart, and those of an embedding together."""
    scale = (
        train.std(0)
        if train.shape[1] < 128
        else (train - train.mean(0)).std().expand(train.shape[1])
    )
    layer = nn.Linear(train.shape[1], train.shape[1]).requires_grad_(False)
    layer.weight.data, layer.bias.data = torch.diag(1 / scale), -train.mean(0) / scale
    return layer


def tuned_probe(x: Tensor, y: Tensor) -> tuple[nn.Linear, float]:
    """Logistic regression and its temperature, both by cross-validated log loss."""
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(x, y))[
        : 5 if len(x) < 2500 else 1
    ]
    truth = y[np.concatenate([held for _, held in folds])]
    models = [LogisticRegression(max_iter=300, warm_start=True) for _ in folds]
    best = (np.inf, 1.0, 1.0)
    for strength in STRENGTHS:
        fits = [
            _linear(m.set_params(C=strength).fit(x[rows], y[rows]))
            for m, (rows, _) in zip(models, folds, strict=True)
        ]
        logits = torch.cat([fit(x[held]) for fit, (_, held) in zip(fits, folds, strict=True)])
        found = minimize_scalar(
            lambda t, z=logits: float(functional.cross_entropy(z / np.exp(t), truth)),
            bounds=(-2, 2),
            method="bounded",
        )
        if found.fun > best[0]:
            break
        best = (found.fun, strength, float(np.exp(found.x)))
    return _linear(LogisticRegression(C=best[1], max_iter=500).fit(x, y)), best[2]


def _linear(model: LogisticRegression) -> nn.Linear:
    weight, bias = torch.tensor(model.coef_).float(), torch.tensor(model.intercept_).float()
    if len(weight) == 1:
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    layer = nn.Linear(*weight.shape[::-1]).requires_grad_(False)
    layer.weight.data, layer.bias.data = weight.contiguous(), bias
    return layer


def run_peers(split: Split, classifier: nn.Linear | None) -> Iterator[Result]:
    torch.manual_seed(0)
    asked = split.queries
    train, labels, queries = split.train.latent, split.labels, asked.latent
    if classifier is None:
        scaler = standardiser(train)
        x, q = scaler(train), scaler(queries)
        probe, temperature = tuned_probe(x, labels)
        train, queries = (x, q) if train.shape[1] < 128 else (train, queries)
        raw = (
            (probe.weight, probe.bias)
            if train is x
            else (probe.weight @ scaler.weight, probe(scaler.bias))
        )
    else:  # no labels: the model's own predictions stand in for them
        x, q, probe, temperature = train, queries, classifier.requires_grad_(False), 1.0
        labels, raw = probe(x).argmax(1), (probe.weight, probe.bias)
    logits = probe(q).double()
    probs = (logits / temperature).softmax(1)
    yield PROBE, probs.amax(1), probs
    yield "max softmax", -detector.MaxSoftmax(None).predict_logits(logits), probs
    yield "energy", -detector.EnergyBased(None).predict_logits(logits / temperature), probs
    dense = labels.unique(return_inverse=True)[1]
    views = [*_layers(split.train, asked), (train, queries)]
    for name, score in (
        *_distances(train, dense, queries, *raw),
        *_guided(train, dense, queries, *raw, temperature),
        *_over_layers(views, dense),
    ):
        yield name, score, probs
    trained = {"Laplace": lambda: _laplace(probe, x, labels, q)}
    if classifier is None:  # these would replace the classifier that is to be kept
        trained |= {"VBLL": lambda: _vbll(x, labels, q), "5 MLPs": lambda: _mlps(x, labels, q)}
    for name, run in trained.items():
        own = run().detach().double()
        yield name, own.amax(1), own


def _distances(
    x: Tensor, y: Tensor, q: Tensor, weight: Tensor, bias: Tensor
) -> Iterator[tuple[str, Tensor]]:
    def score(method: object, rows: Tensor, queries: Tensor) -> Tensor:
        return -method.fit_features(rows, y).predict_features(queries)

    yield "ViM", score(detector.ViM(None, min(x.shape[1], len(x)) // 2, weight, bias), x, q)
    for k in (1, 50):
        yield f"kNN, k = {k}", score(detector.KNN(None, k=min(k, len(x))), x, q)
    unit, unit_queries = functional.normalize(x), functional.normalize(q)
    for suffix, rows, queries in (("", x, q), ("++", unit, unit_queries)):
        plain, relative = (
            kind(None).fit_features(rows, y) for kind in (detector.Mahalanobis, detector.RMD)
        )
        yield f"Mahalanobis{suffix}", -_least_square(queries, plain.mu, plain.precision)
        overall = relative.background_mu.reshape(1, -1), relative.background_precision
        nearest = _least_square(queries, relative.mu, relative.precision)
        yield f"relative Mah.{suffix}", _least_square(queries, *overall) - nearest
    nearest, overall = _shrunk_distances(x, y, q)
    yield "Mahalanobis++, Ledoit-Wolf", -nearest
    yield "relative Mah.++, Ledoit-Wolf", overall - nearest


def _least_square(q: Tensor, means: Tensor, precision: Tensor) -> Tensor:
    """The package's distance to the nearest mean, in one product where it takes one per class."""
    centre = means.double().mean(0)
    q, means, precision = q - centre, means - centre, (precision.double() + precision.T) / 2
    pulled = means @ precision
    return (q @ precision * q).sum(1) + ((pulled * means).sum(1) - 2 * q @ pulled.T).amin(1)


def _shrunk_distances(x: Tensor, y: Tensor, q: Tensor) -> list[Tensor]:
    """Squared, to the nearest class and to all rows, with a covariance that few rows can bear."""
    unit, unit_queries = functional.normalize(x), functional.normalize(q)
    means = torch.stack([unit[y == label].mean(0) for label in y.unique()])
    shrunk = LedoitWolf(store_precision=False, assume_centered=True).fit((unit - means[y]).double())
    within, distances = torch.tensor(shrunk.covariance_), []
    total = within + (1 - shrunk.shrinkage_) * means[y].double().T.cov(correction=0)
    for centres, covariance in ((means, within), (unit.mean(0, True), total)):
        whitening = torch.linalg.cholesky(covariance).inverse().T.float()
        distances.append(
            torch.cdist(unit_queries @ whitening, centres @ whitening).amin(1).square()
        )
    return distances


def _guided(
    x: Tensor, y: Tensor, q: Tensor, weight: Tensor, bias: Tensor, temperature: float
) -> Iterator[tuple[str, Tensor]]:
    head = nn.Linear(*weight.shape[::-1]).requires_grad_(False)
    head.weight.data, head.bias.data = weight / temperature, bias / temperature
    yield "NNGuide", -detector.NNGuide(None, head).fit_features(x, y).predict_features(q)
    yield "fDBD", -detector.fDBD(None, head).fit_features(x).predict_features(q)


def _layers(train: Reading, queries: Reading) -> Iterator[tuple[Tensor, Tensor]]:
    """The earlier layers that our head reads, without their padding."""
    if train.layers is not None:
        for x, q in zip(train.layers.unbind(1), queries.layers.unbind(1), strict=True):
            width = int(x.any(0).nonzero().max()) + 1
            yield x[:, :width], q[:, :width]


def _over_layers(views: list[tuple[Tensor, Tensor]], y: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Layers count equally, as in the package: the paper weighs them on unfamiliar examples."""
    fitted = detector.MultiMahalanobis([nn.Identity()] * len(views))
    fitted.fit_structured([x for x, _ in views], y)
    distances = map(_least_square, [q for _, q in views], fitted.mu, fitted.precision)
    yield "MultiMahalanobis", -sum(distances)
    yield "MultiMahalanobis++, Ledoit-Wolf", -sum(_shrunk_distances(x, y, q)[0] for x, q in views)


def _laplace(probe: nn.Linear, x: Tensor, y: Tensor, q: Tensor) -> Tensor:
    model = nn.Sequential(nn.Identity(), copy.deepcopy(probe).requires_grad_(True))
    # The exact curvature takes a backward pass per class, and gigabytes for ImageNet's.
    curvature = {"stochastic": probe.out_features >= 1000}
    laplace = Laplace(model, "classification", "last_layer", "kron", backend_kwargs=curvature)
    laplace.fit(DataLoader(TensorDataset(x, y), batch_size=4096))
    laplace.optimize_prior_precision(pred_type="glm", method="marglik")
    if probe.out_features > 12:  # the package's Jacobians grow with the square of this
        return laplace(q, pred_type="nn", link_approx="mc", n_samples=50)
    probs = _probit(laplace.posterior_precision, probe(q), q)
    torch.testing.assert_close(probs[:8], laplace(q[:8], link_approx="probit"), atol=1e-3, rtol=0)
    return probs


def _probit(precision: Any, logits: Tensor, q: Tensor) -> Tensor:
    """The package's probit approximation, from the Kronecker factors instead of Jacobians."""
    (out_axes, in_axes), (bias_axes,) = precision.eigenvectors
    (out_values, in_values), (bias_values,) = precision.eigenvalues
    prior, bias_prior = precision.deltas.expand(2)
    inverse = 1 / (torch.outer(in_values, out_values) + prior)
    variances = (q @ in_axes).square() @ inverse @ out_axes.square().T
    variances += bias_axes.square() @ (1 / (bias_values + bias_prior))
    return (logits / (1 + np.pi / 8 * variances).sqrt()).softmax(1)


def _train(module: nn.Module, loss: object, x: Tensor, y: Tensor, rate: float) -> None:
    optimizer = torch.optim.AdamW(module.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=STEPS)
    for rows in torch.randint(len(x), (STEPS, BATCH)):
        optimizer.zero_grad()
        loss(x[rows], y[rows]).backward()
        optimizer.step()
        schedule.step()


def _vbll(x: Tensor, y: Tensor, q: Tensor) -> Tensor:
    layer = vbll.DiscClassification(
        x.shape[1], int(y.max()) + 1, 1 / len(x), parameterization="diagonal"
    )
    _train(layer, lambda rows, labels: layer(rows).train_loss_fn(labels), x, y, 2e-2)
    with torch.no_grad():
        return torch.cat([layer(part).predictive.probs for part in q.split(128)])


def _mlps(x: Tensor, y: Tensor, q: Tensor) -> Tensor:
    members = []
    for _ in range(5):
        mlp = nn.Sequential(nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, int(y.max()) + 1))
        _train(
            mlp, lambda rows, labels, m=mlp: functional.cross_entropy(m(rows), labels), x, y, 3e-3
        )
        members.append(mlp(q).double().softmax(1))
    return torch.stack(members).mean(0)
