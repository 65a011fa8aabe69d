"""Programs that are exported from this host for an accelerator. Nothing here runs them."""

import re

import jax
import jax.numpy as jnp
import pytest

import adaspider_jax as asj
from tests.problems import classification


@jax.custom_vjp
def product(x, w):
    return x @ w


product.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, pull: (pull * saved[1], saved[0] @ jnp.diag(jnp.full(5, pull))),
)


def loss(w, example):
    return jax.nn.softplus(product(example[0], w)) + jnp.tanh(example[0] @ w) + w @ w


def epoch(method, batch_size=None):
    def run(start, data):
        problem, optimizer = asj.FiniteSum(loss, data), method()
        return asj.run_epoch(
            optimizer, problem, start, optimizer.init(start), 0, batch_size
        )[0]

    return run


def derivative(start, data):
    rotate = asj.prox.Prox(lambda x: 0.0, lambda x, step: x @ jnp.eye(5))
    return jax.grad(lambda x: asj.solve(loss, start, (x, data[1]), prox=rotate).params[0])(
        data[0]
    )


PROGRAMS = {
    "adaspider": epoch(asj.adaspider),
    "one row at a time": epoch(asj.adaspider, 1),
    "autospider": epoch(asj.autospider),
    "solve": derivative,
}


def products(name, platform):
    export = jax.export.export(jax.jit(PROGRAMS[name]), platforms=[platform])
    module = export(jnp.zeros(5), classification(600)).mlir_module()
    return module, re.findall(r"stablehlo\.dot_general.*", module)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x != "adaspider")) for x in PROGRAMS],
)
def test_every_product_has_full_precision_and_nothing_needs_the_host(name, platform):
    module, found = products(name, platform)
    assert len(found) > 3
    assert [line for line in found if "[HIGHEST, HIGHEST]" not in line] == []
    assert "xla_cpu" not in module
    assert not re.findall(r"custom_call @\w*(?:callback|lapack)\w*", module)


def test_a_cpu_keeps_its_fast_kernels():
    _, found = products("adaspider", "cpu")
    assert sum("HIGHEST" not in line for line in found) > len(found) / 2
