"""Nearest neighbours from a stored graph, and a metric that is learned with `grad`.

    python search.py [PLOT.png]

The digits are those of UCI's Optical Recognition of Handwritten Digits, as scikit-learn ships them.
"""

import sys
import time
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors

import opserve
from opserve import nn

K = 5
SEARCH = {
    "inputs": ["queries"],
    "attrs": {"k": K},
    "nodes": [
        {"op": "cdist", "inputs": ["queries", {"ref": "vectors"}], "outputs": ["all"]},
        {
            "op": "topk",
            "inputs": ["all"],
            "attrs": {"k": {"attr": "k"}, "largest": False},
            "outputs": ["distances", "rows"],
        },
    ],
    "outputs": ["distances", "rows"],
}


def search(client: opserve.Client, vectors: Any, queries: Any) -> Any:
    """Return the rows of `vectors` nearest to each of `queries`, checked against scikit-learn."""
    client.put_tensor("vectors", vectors)
    client.run("search", queries)  # the first call compiles
    start = time.perf_counter()
    distances, rows = client.run("search", queries)
    print(
        f"{len(queries)} queries in {vectors.shape}: {1e3 * (time.perf_counter() - start):.1f} ms"
    )

    vectors, queries = np.asarray(vectors, float), np.asarray(queries, float)
    expected_distances, expected_rows = (
        NearestNeighbors(n_neighbors=K + 1).fit(vectors).kneighbors(queries)
    )
    np.testing.assert_allclose(distances, expected_distances[:, :K], rtol=1e-4, atol=1e-5)
    has_no_tie = (np.diff(expected_distances) > 1e-5).all(axis=1)
    np.testing.assert_array_equal(rows[has_no_tie], expected_rows[has_no_tie, :K])
    return rows


def learn_metric(images: Any, labels: Any) -> tuple[Any, Any]:
    """Neighbourhood components analysis: a map to the plane, before and after training."""
    start = np.linalg.svd(images, full_matrices=False).Vh[:2].T
    weight = nn.Parameter(start)
    x, is_same = opserve.asarray(images), opserve.asarray(labels[:, None] == labels)
    is_self = opserve.eye(len(labels), dtype=opserve.bool)

    def loss() -> opserve.Tensor:
        points = x @ weight
        similarity = opserve.where(is_self, -np.inf, -(opserve.cdist(points, points) ** 2))
        return -(opserve.softmax(similarity) * is_same).sum(axis=1).mean()

    @opserve.jit
    def step() -> None:
        (gradient,) = opserve.grad(loss, argnums=None, weights=[weight])()
        weight.assign(weight - 20 * gradient)

    for _ in range(100):
        step()
    return start, weight.numpy()


def plot(path: str, projections: dict[str, Any], labels: Any) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 4.5), layout="constrained")
    for axes, (title, points) in zip(figure.subplots(1, 2), projections.items(), strict=True):
        dots = axes.scatter(*points.T, c=labels, cmap="tab10", s=8)
        axes.set(title=title, xticks=[], yticks=[])
    figure.legend(*dots.legend_elements(), loc="outside right")
    figure.savefig(path)


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    images = ((images - images.mean(axis=0)) / 16).astype(np.float32)
    train, test, projections, scores = slice(1400), slice(1400, None), {}, []
    with opserve.local() as client:  # or opserve.Client(url)
        client.put_graph("search", SEARCH)
        maps = (np.eye(64, dtype=np.float32), *learn_metric(images[train], labels[train]))
        for name, weight in zip(("Pixels", "PCA", "Learned"), maps, strict=True):
            points = images @ weight
            rows = search(client, points[train], points[test])
            scores.append(np.mean(labels[rows[:, 0]] == labels[test]))
            print(title := f"{name}: the nearest digit is right for {scores[-1]:.0%}")
            if points.shape[1] == 2:
                projections[title] = points
        assert scores[2] > scores[1]

        million = np.random.default_rng(0).random((1_000_100, 32), np.float32)
        search(client, million[100:], million[:100])
    for path in sys.argv[1:]:
        plot(path, projections, labels)


if __name__ == "__main__":
    main()
