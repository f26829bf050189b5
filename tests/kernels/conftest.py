import pytest
from real_peers import importing_peers


@pytest.fixture
def mamba_ssm():
    """Imports a module of mamba-ssm without its CUDA extension, which its reference functions do not need."""
    with importing_peers() as load:
        yield lambda name: load(f"mamba_ssm.{name}")
