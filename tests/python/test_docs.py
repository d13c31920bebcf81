"""The examples in the docs run. Those of one page build on each other."""

import re

import pytest

PAGES = ["README.md", "docs/flash-attn.md", "docs/jax.md", "docs/numpy.md", "docs/pytorch.md"]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(repository, page):
    if page == "docs/jax.md":
        pytest.importorskip("jax_support")
        pytest.importorskip("flax")
    blocks = re.findall(r"^```python\n(.*?)^```", (repository / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page}, example {number}", "exec"), names)
