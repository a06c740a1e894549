"""Large results reuse memory, but never while anything can still see it."""

from infer.kernels.cpu.memory import ResultPool


def test_a_results_memory_is_reused_only_after_its_last_view_is_dropped():
    pool = ResultPool()
    result = pool.empty(600, 1000).fill_(1)
    address, view = result.data_ptr(), result[5:7]
    del result
    other = pool.empty(600, 1000).fill_(2)
    assert other.data_ptr() != address
    assert view.eq(1).all()
    del view
    assert pool.empty(700, 900).data_ptr() == address
