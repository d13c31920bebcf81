import gc

import pytest


@pytest.fixture(autouse=True, scope="session")
def default_collections():
    """Paddle's to_static can read freed memory while earlier programs wait as garbage.

    So these tests do not take the rare collections of tests/python/sitecustomize.py.
    """
    gc.set_threshold(700)
    gc.freeze()  # which makes the collections below quick


@pytest.fixture(autouse=True)
def no_garbage():
    gc.collect()
