import jax
import pytest


@pytest.fixture
def mesh():
    return jax.sharding.Mesh(jax.devices()[:4], ("x",))
