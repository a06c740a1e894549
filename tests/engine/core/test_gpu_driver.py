"""What the drivers say of their cards' memory. They are stand-ins."""

from infer.engine.core.gpu_driver import amd_driver, nvidia_driver

GIB = 2**30


def test_each_of_nvidias_cards_has_its_own_size(drivers):
    drivers.nvidia([90, 86], gib=[80, 24])
    assert [card.memory for card in nvidia_driver().cards] == [80 * GIB, 24 * GIB]


def test_an_amd_card_has_its_own_banks_and_graphics_that_borrow_the_hosts_have_no_size(drivers):
    drivers.amd([90402, 110501, 90010])
    banks = {"1/mem_banks/0": (1, 192), "1/mem_banks/1": (0, 500), "2/mem_banks/0": (1, 1)}
    for bank, (kind, gib) in banks.items():
        drivers.put(
            f"sys/class/kfd/kfd/topology/nodes/{bank}/properties", f"heap_type {kind}\nsize_in_bytes {gib * GIB}"
        )
    assert [card.memory for card in amd_driver().cards] == [192 * GIB, 0, 0]
