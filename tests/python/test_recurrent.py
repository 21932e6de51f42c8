"""Recurrent layers through `optimize`."""

import pytest
import torch
from support import assert_matches
from torch import nn
from torch.export import Dim

import ferrule

DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.LSTM, DEEP, (2, 3, 4)),
        (nn.GRU, DEEP, (2, 3, 4)),
        (nn.LSTM, {"proj_size": 2, "bias": False}, (3, 4)),
        (nn.GRU, {"bias": False}, (3, 4)),
        (nn.RNN, {"nonlinearity": "relu"}, (3, 2, 4)),
    ],
)
def test_layer_continues_from_its_own_state(kind, options, shape):
    model, x = kind(4, 5, **options).eval(), torch.randn(shape)
    with torch.no_grad():
        _, state = model(torch.randn(shape))
        assert_matches(ferrule.optimize(model, (x, state))(x, state), model(x, state))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_cell(kind):
    model, x = kind(4, 5), torch.randn(2, 4)
    assert_matches(ferrule.optimize(model, (x,))(x), model(x))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_batch_varies_and_each_length_is_captured(kind, captures):
    model = kind(4, 5).eval()
    shapes = ({0: Dim.AUTO, 1: Dim("batch")},)
    fast = ferrule.optimize(model, (torch.randn(2, 3, 4),), dynamic_shapes=shapes)
    count = len(captures)
    for shape, new_captures in [((2, 6, 4), 0), ((2, 9, 4), 0), ((3, 6, 4), 1)]:
        x = torch.randn(shape)
        assert_matches(fast(x), model(x))
        assert len(captures) == count + new_captures


def test_packed_sequence_is_refused():
    packed = nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    with pytest.raises(ferrule.UnsupportedError):
        ferrule.optimize(nn.LSTM(4, 5).eval(), (packed,))


def test_dropout_in_training_mode_asks_for_eval():
    with pytest.raises(ferrule.UnsupportedError, match=r"eval\(\)"):
        ferrule.optimize(nn.GRU(4, 5, **DEEP), (torch.randn(2, 2, 4),))
