"""A linear map as a step that PyTorch can differentiate. It is imported only for a tensor."""

from collections.abc import Callable
from typing import Any

import torch


class Linear(torch.autograd.Function):
    """`Linear.apply(tensor, function, transpose)`, for functions that batch over leading axes.

    Each derivative is this same step again, so there are derivatives of every order.
    """

    @staticmethod
    def forward(tensor: Any, function: Callable[[Any], Any], _: Callable[[Any], Any]) -> Any:
        return function(tensor)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], _: Any) -> None:
        context.function, context.transpose = inputs[1:]

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None]:
        return Linear.apply(gradient, context.transpose, context.function), None, None

    @staticmethod
    def jvp(context: Any, tangent: Any, *_: None) -> Any:
        return Linear.apply(tangent, context.function, context.transpose)

    @staticmethod
    def vmap(_: Any, axes: tuple[Any, ...], tensor: Any, *functions: Any) -> tuple[Any, int]:
        return Linear.apply(tensor.movedim(axes[0], 0), *functions), 0
