"""Sizes and offsets past 2^31 elements.

The tensors are untouched pages, which read as zeros and take no memory, with a few marks. Eager
would take minutes on most of them, so the expected values follow from the marks.
"""

import contextlib
import mmap

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches

import ferrule

HUGE = 2**31 + 1003
MAP_NORESERVE = 0x4000  # Python names it only from 3.13


def untouched(count, dtype=torch.uint8):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    memory = mmap.mmap(-1, count * dtype.itemsize, flags)
    with contextlib.suppress(OSError):  # reading is then not one fault for each small page
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


@pytest.fixture(scope="module")
def marked():
    x = untouched(HUGE)
    x[5], x[2**31 + 1], x[-1] = 1, 9, 4
    return x


def test_reductions(marked):
    def reduce(x):
        return x.argmax(), (x == 0).sum()

    # The example is small, so the compiler may not take its sizes for a bound.
    fast = ferrule.optimize(reduce, (marked[:4000],), dynamic_shapes=True)
    assert [value.item() for value in fast(marked)] == [2**31 + 1, HUGE - 3]


def test_an_element_wise_result(marked):
    result = ferrule.optimize(lambda x: x + 1, (marked,))(marked)
    assert result.shape == (HUGE,)
    assert result[[0, 5, 2**31, 2**31 + 1, -1]].tolist() == [1, 2, 1, 10, 5]
    assert result[::4099].all() and result[2**31 :].all()


def test_views_and_a_transposition(marked):
    def look(x):
        columns = x[1003:].view(2**16, 2**15).t()
        return columns[-1] + 1, columns[-1100:, -2:].contiguous(), x[2**31 :] * 2, x[1 :: 2**30] + 1

    assert_matches(ferrule.optimize(look, (marked,))(marked), look(marked))


def test_an_expanded_tensor():
    def look(x):
        flat = x.expand(2**31 + 1, 3).reshape(-1)
        return flat[-4:] + torch.arange(flat.shape[0])[-4:]

    x = torch.tensor([[10, 20, 30]])
    last = 3 * 2**31 + 2
    expected = [last - 3 + 30, last - 2 + 10, last - 1 + 20, last + 30]
    assert ferrule.optimize(look, (x,))(x).tolist() == expected


@pytest.mark.parametrize("dynamic", [False, True])
def test_indexing_and_writes_in_place(dynamic):
    def update(line, table, places, rows):
        line[places] = torch.tensor([1, 2, 3], dtype=torch.uint8)
        line[-3:] = 7
        table.index_add_(0, rows, table.new_ones(2, table.shape[1]))
        return line[places], table.index_select(0, rows).sum(1)

    line, table = untouched(2**32 + 9), untouched(2**32 + 2**17).view(-1, 2**16)
    places = torch.tensor([3, 2**31 + 3, 2**32 + 3])
    rows = torch.tensor([2**15, 2**16], dtype=torch.int32)  # times the stride, these overflow
    fast = ferrule.optimize(update, (line, table, places, rows), dynamic_shapes=dynamic)
    assert [part.tolist() for part in fast(line, table, places, rows)] == [[1, 2, 3], [2**16] * 2]
    assert line[[3, 2**31 + 3, 2**32 + 3, -4, -3]].tolist() == [1, 2, 3, 0, 7]
    assert table[[0, 2**15, 2**16, -1], 5].tolist() == [0, 1, 1, 0]
    with pytest.raises(ferrule.Error, match="out of"):
        fast(line, table, places + 6, rows)


def test_contractions_whose_operands_span_more():
    def contract(x, weight):
        rows = x[:, 0, 0]
        return (
            rows @ weight.flatten(1)[:, :16].t(),
            weight[:, :3, 0, 0] @ rows,
            x @ x.mT,
            F.conv2d(x, weight, padding=1),
            F.conv2d(x, weight[:4, :1], groups=4),
            F.scaled_dot_product_attention(*[x.transpose(0, 2)] * 3),
        )

    x = untouched(2**32 + 1000, torch.float32).as_strided((3, 4, 5, 16), (2**31 + 8, 80, 16, 1))
    x.copy_(torch.randn(x.shape))
    weight = torch.randn(6, 4, 3, 3)
    actual = ferrule.optimize(contract, (x, weight))(x, weight)
    assert_matches(actual, contract(x.contiguous(), weight))
