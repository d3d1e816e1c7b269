import jax
import pytest


@pytest.fixture(autouse=True)
def as_users_write_it():
  with jax.numpy_rank_promotion("allow"):
    yield
