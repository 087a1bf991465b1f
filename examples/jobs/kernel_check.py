"""Check your own gradients against the service's, and train through a served op."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import opserve

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def my_cummin_grad(sens: Any, x: Any) -> Any:
    indices = torch.cummin(x, dim=1).indices
    return (
        torch.zeros_like(x, dtype=torch.float64).scatter_add(1, indices, sens.double()).to(x.dtype)
    )


def my_cdist_grad(sens: Any, x: Any, y: Any, p: float) -> Any:
    differences = x.double()[:, None] - y.double()
    distances = torch.linalg.vector_norm(differences, p, dim=-1, keepdim=True)
    derivatives = differences.sign() * (differences.abs() / distances) ** (p - 1)
    return (sens[..., None] * derivatives.nan_to_num()).sum(1).to(x.dtype)


def check_gradient(
    name: str, compute_gradient: Callable[..., Any], *inputs: Any, **attrs: Any
) -> None:
    """Compare the gradient for the first input, in units of the dtype's precision."""
    x = inputs[0].clone().requires_grad_()
    y = opserve.torch.run(name, x, *inputs[1:], **attrs)
    y = y[0] if isinstance(y, tuple) else y
    y.backward(sens := torch.randn_like(y))
    error = (compute_gradient(sens, *inputs) - x.grad).abs().max() / x.grad.abs().max()
    units = error / torch.finfo(x.dtype).eps
    print(f"{name:7} {attrs!s:12} {x.dtype!s:15} {units:.1f} eps")
    assert units < 16


class Prototypes(torch.nn.Module):  # type: ignore[misc]
    """Scores each class by its distance from a learned point."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = torch.nn.Linear(8, 4)
        self.points = torch.nn.Parameter(torch.randn(3, 4))

    def forward(self, x: Any) -> Any:
        return -opserve.torch.run("cdist", self.encode(x), self.points, p=3)


def main() -> None:
    torch.manual_seed(0)
    for dtype in FLOATS:
        ties = torch.randint(0, 9, (40, 300)).to(dtype)
        check_gradient("cummin", my_cummin_grad, ties, axis=1)
        x, y = torch.randn(2, 50, 20).to(dtype)
        for p in (1, 2, 3):
            check_gradient("cdist", partial(my_cdist_grad, p=p), x, y, p=p)

    labels = torch.arange(300) % 3
    x, model = torch.randn(300, 8) + 2 * torch.randn(3, 8)[labels], Prototypes()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(x), labels)).backward()
        optimizer.step()
    print(f"The loss after training is {loss.item():.3f}")
    assert loss < 0.1


if __name__ == "__main__":
    main()
