"""Whole programs in a baseline's fastest form: distances by matmul, closed-form gradients.

The first variant of each, in NumPy and float64, also computes the expected outputs.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.workloads.library import Formula, Library, Tensor, Tensors

# Rows whose distances are computed at once. More is better for matmul, fewer for the caches.
QUERY_BLOCK = 125


def _minimum_chain(library: Library, a: Tensor, row: Tensor, b: Tensor, g: Tensor) -> Tensors:
    return ((library.xp.minimum(a + row, b) * g).sum(1),)


def _compute_block_scores(a: Tensor, b: Tensor, block: int) -> Iterator[Tensor]:
    """Yield the squared distances to `b`, minus the squared norms of `a`, per `block` rows."""
    norms = (b * b).sum(-1)
    for first in range(0, len(a), block):
        yield (-2 * a[first : first + block]) @ b.T + norms


def _find_nearest(library: Library, a: Tensor, b: Tensor, blocks: int) -> Tensor:
    score_blocks = _compute_block_scores(a, b, -(-len(a) // blocks))
    return library.xp.concat([scores.argmin(1) for scores in score_blocks])


def _kmeans(library: Library, points: Tensor, centers: Tensor, *, blocks: int) -> Tensors:
    xp, labels = library.xp, _find_nearest(library, points, centers, blocks)
    sums = library["segment_sum"](points, labels, len(centers))
    counts = library["segment_sum"](xp.ones_like(points[:, :1]), labels, len(centers))
    return (sums / xp.clip(counts, 1, None),)


def _nearest_neighbors(library: Library, queries: Tensor, points: Tensor, *, k: int) -> Tensors:
    score_blocks = _compute_block_scores(queries, points, QUERY_BLOCK)
    block_results = [library["topk"](scores, k=k, largest=False) for scores in score_blocks]
    min_scores, indices = (library.xp.concat(arrays) for arrays in zip(*block_results, strict=True))
    return library.xp.sqrt(min_scores + (queries * queries).sum(-1)[:, None]), indices


def _chamfer(library: Library, a: Tensor, b: Tensor, *, blocks: int) -> Tensors:
    """Return the loss and gradients. If `blocks` is 0, broadcast, for a compiler to fuse."""

    def compute_direction(x: Tensor, y: Tensor) -> Tensors:
        if blocks:
            indices = _find_nearest(library, x, y, blocks)
        else:
            squares: Tensor = sum((x[:, i, None] - y[:, i]) ** 2 for i in range(x.shape[1]))
            indices = squares.argmin(1)
        differences = x - y[indices]
        distances = library.xp.sqrt((differences * differences).sum(-1))
        gradient = differences / (distances[:, None] * len(x))
        return distances.mean(), gradient, -library["segment_sum"](gradient, indices, len(y))

    (loss_ab, da, db), (loss_ba, db_reverse, da_reverse) = (
        compute_direction(a, b),
        compute_direction(b, a),
    )
    return loss_ab + loss_ba, da + da_reverse, db + db_reverse


def _drawdown(library: Library, returns: Tensor) -> Tensors:
    log_prices = library.xp.cumsum(returns, -1)
    return (1 - library.xp.exp(log_prices - library["running_max"](log_prices)),)


def _mlp(library: Library, x: Tensor, labels: Tensor, *weights: Tensor, rate: float) -> Tensors:
    w1, b1, w2, b2 = weights
    hidden = library["relu"](x @ w1 + b1)
    log_probabilities = library["log_softmax"](hidden @ w2 + b2)
    is_target = labels[:, None] == library.xp.arange(len(b2))
    probabilities = library.xp.exp(log_probabilities)
    d_logits = library.xp.where(is_target, probabilities - 1, probabilities) / len(x)
    d_hidden = (d_logits @ w2.T) * (hidden > 0)
    gradients = x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_logits, d_logits.sum(0)
    updated_weights = (w - rate * g for w, g in zip(weights, gradients, strict=True))
    return -(log_probabilities * is_target).sum() / len(x), *updated_weights


PROGRAMS: dict[str, tuple[Formula, ...]] = {
    "minimum chain": (_minimum_chain,),
    "k-means step": tuple(partial(_kmeans, blocks=blocks) for blocks in (1, 16)),
    "nearest neighbors": (_nearest_neighbors,),
    "Chamfer loss and gradients": tuple(partial(_chamfer, blocks=blocks) for blocks in (16, 0)),
    "running drawdown": (_drawdown,),
    "MLP training step": (_mlp,),
}
