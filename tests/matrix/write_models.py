"""Stores a few models for other versions of torch to run, with eager's results under this one.

python tests/matrix/write_models.py FOLDER

Each leaves NAME.ferrule, the checkpoint NAME.pt, and NAME.calls: a sequence of calls, each with its
arguments, its results, and the arguments as the call leaves them.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import ferrule


def images():
    """Sizes that vary, down to 1, and weights that are folded and packed."""
    norm = nn.BatchNorm2d(8)
    norm.running_mean.normal_()
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5), nn.LogSoftmax(1)),
    )
    calls = [(torch.randn(batch, 3, 8, 8),) for batch in (2, 5, 1)]
    return model, calls, ({0: Dim("batch", min=1)},)


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)
        self.register_buffer("hidden", torch.randn(4))

    def forward(self, x, history, position):
        self.hidden.copy_(torch.tanh(self.cell(self.hidden) + x))
        history.index_copy_(0, position, self.hidden[None])
        return history.sum(0)


def state():
    """A buffer that carries over from call to call, and a write to an argument."""
    calls = [(torch.randn(4), torch.randn(6, 4), torch.tensor([row])) for row in (0, 5, 2)]
    return Accumulator(), calls, None


class GraphConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 3)

    def forward(self, adjacency, features):
        return (adjacency @ self.project(features)).relu(), adjacency * 2


def sparse():
    """A sparse argument and result, whose number of entries varies."""
    calls = [
        ((torch.randn(7, 7) * (torch.rand(7, 7) < density)).to_sparse_csr(), torch.randn(7, 4))
        for density in (0.3, 0.8, 0.0)
    ]
    return GraphConvolution(), calls, None


class Encoder(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32}
        config = BertConfig(
            **sizes, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3
        )
        self.bert = BertModel(config)

    def forward(self, tokens, mask):
        result = self.bert(tokens, attention_mask=mask)
        return {"tokens": result.last_hidden_state, "pooled": result.pooler_output}


def transformer():
    """This version's BERT, on padded sequences of any length."""

    def call(length):
        lengths = torch.tensor([[length], [length // 2]])
        return torch.randint(50, (2, length)), (torch.arange(length) < lengths).long()

    sizes = {1: Dim("length", min=2, max=64)}
    return Encoder(), [call(length) for length in (8, 21, 3)], (sizes, sizes)


def language_model():
    """It returns transformers' own class, whose fields differ between versions."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    return GPT2LMHeadModel(config), [(torch.randint(50, (2, 5)),) for _ in range(2)], None


MODELS = (images, state, sparse, transformer, language_model)


def plain(result):
    return dict(result) if isinstance(result, dict) else result


def clones(arguments):
    return tuple(argument.clone() for argument in arguments)


@torch.no_grad()
def write(build, folder):
    torch.manual_seed(0)
    model, calls, dynamic_shapes = build()
    path = folder / build.__name__
    fast = ferrule.optimize(model.eval(), clones(calls[0]), dynamic_shapes=dynamic_shapes)
    fast.save(path.with_suffix(".ferrule"))
    torch.save(fast, path.with_suffix(".pt"))

    records = []
    for before in calls:
        after = clones(before)
        records.append((before, plain(model(*after)), after))
    torch.save(records, path.with_suffix(".calls"))


if __name__ == "__main__":
    for build in MODELS:
        write(build, Path(sys.argv[1]))
