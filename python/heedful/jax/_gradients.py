"""Gives a forward pass its backward pass, which computes only the gradients that are asked for."""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from heedful._options import DIFFERENTIABLE
from heedful.jax._call import Named, kind_of, vary, varying_axes
from heedful.jax._sharding import sharded_like

Forward = Callable[[Named, bool], Named]
"""From the operands, and whether a backward pass follows, to the results."""
Backward = Callable[[Named, tuple[str, ...]], Named]
"""From the operands, the results and their gradients, and the names of the gradients wanted, to those."""

CHECKPOINT_NAME = "context"


def differentiable(forward: Forward, backward: Backward, operands: Named) -> Named:
    @jax.custom_vjp
    def function(operands: Named) -> Named:
        return forward(operands, False)

    def forward_rule(primals: Any) -> tuple[Named, Any]:
        operands = custom_vjp_primal_tree_values(primals)
        if "page_table" in operands:
            raise ValueError("page_table is given, but pages serve the forward pass only")
        if "alibi" in primals and primals["alibi"].perturbed:
            raise ValueError(
                "alibi is being differentiated, but has no gradient; use stop_gradient, or train a bias"
            )
        # What the backward pass reads must itself be tagged, or a policy that saves the name recomputes.
        results = forward(operands, True)
        if "v" in operands:
            results = checkpoint_name(results, CHECKPOINT_NAME)
        # Only arrays may be saved, so the names of the trained inputs travel as the keys of a dict.
        trained = {
            name: None
            for name, primal in primals.items()
            if primal.perturbed and kind_of(name) in (*DIFFERENTIABLE, "outs", "lses")
        }
        saved = results if "v" in operands else {}
        return {name: x for name, x in results.items() if name != "lse_residual"}, (operands, saved, trained)

    def backward_rule(residuals: Any, cotangents: Any) -> tuple[dict[str, Any]]:
        operands, saved, trained = residuals
        given = {}
        for name, cotangent in cotangents.items():
            if not isinstance(cotangent, SymbolicZero):
                given[f"d_{name}"] = cotangent
            elif name != "lse":
                given[f"d_{name}"] = jax.numpy.zeros(cotangent.shape, cotangent.dtype)
        gradients = (
            backward(operands | saved | given, tuple(f"d_{name}" for name in trained)) if trained else {}
        )
        return (
            {n: sharded_like(gradients[f"d_{n}"], x) if n in trained else None for n, x in operands.items()},
        )

    function.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    return function(vary(operands, varying_axes(operands)))
