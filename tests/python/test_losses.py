"""The CTC loss against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches

import ferrule

# Among them: repeated labels, padding that is out of range, no target, and one that cannot align.
TARGETS = torch.tensor([[1, 1, 2, 3], [2, 3, -1, 99], [0, 0, 0, 0], [3, 3, 3, 0], [1, 2, 1, 2]])
INPUT_LENGTHS, TARGET_LENGTHS = torch.tensor([7, 5, 3, 4, 0]), torch.tensor([4, 2, 0, 3, 0])


def scores(steps):
    torch.manual_seed(steps)
    return torch.randn(steps, 5, 5).log_softmax(-1)


def test_ctc_loss_as_the_input_grows():
    def losses(x, targets, inputs, lengths):
        joined = torch.cat([targets[0], targets[1, :2], targets[3, :3]])
        return (
            F.ctc_loss(x, targets, inputs, lengths, reduction="none"),
            F.ctc_loss(x, joined, inputs, lengths, blank=4, zero_infinity=True),
            F.ctc_loss(x[:, :2], targets[:2], (7, 2), (3, 2), reduction="sum"),
            F.ctc_loss(x[:, 0], targets[0], inputs[0], lengths[0], reduction="none"),
        )

    rest = TARGETS, INPUT_LENGTHS, TARGET_LENGTHS
    shapes = ({0: torch.export.Dim.DYNAMIC}, None, None, None)
    fast = ferrule.optimize(losses, (scores(7), *rest), dynamic_shapes=shapes)
    for x in map(scores, (7, 30)):
        assert_matches(fast(x, *rest), losses(x, *rest))


def test_ctc_loss_rejects_what_does_not_fit():
    def loss(*args):
        return F.ctc_loss(*args)

    x = scores(7)
    fast = ferrule.optimize(loss, (x, TARGETS, INPUT_LENGTHS, TARGET_LENGTHS))
    with pytest.raises(ferrule.Error, match="input lengths do not fit"):
        fast(x, TARGETS, INPUT_LENGTHS + 1, TARGET_LENGTHS)
    with pytest.raises(ferrule.Error, match="target lengths do not fit"):
        fast(x, TARGETS, INPUT_LENGTHS, TARGET_LENGTHS - 1)
    with pytest.raises(ferrule.Error, match="index out of range"):
        fast(x, TARGETS + 2, INPUT_LENGTHS, TARGET_LENGTHS)
    with pytest.raises(ferrule.Error, match="do not match the batch"):
        ferrule.optimize(loss, (x, TARGETS, INPUT_LENGTHS[:2], TARGET_LENGTHS))
