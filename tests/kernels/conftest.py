import pytest
import torch


@pytest.fixture(autouse=True)
def _several_threads():
    """The kernels divide their work among threads, which `make test` otherwise limits to one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads, 2))
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
