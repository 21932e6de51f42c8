"""The entries of OpInfo and their samples.

Importing torch's test library freezes `torch.backends`, so pytest never imports this module.
"""

import torch
from torch.testing._internal import common_methods_invocations as library

from tests.conformance.sample import Sample

ENTRIES = {info.full_name: info for info in library.op_db}
assert len(ENTRIES) == len(library.op_db), "two entries have one name"

# OpInfo seeds the generator inside each random operator. The harness does that from outside.
library.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)


def supports(name, dtype):
    return getattr(torch, dtype) in ENTRIES[name].supported_dtypes("cpu")


def samples(name, dtype):
    """OpInfo seeds each sample itself, so they are the same in every run."""
    info = ENTRIES[name]
    return [
        Sample(info.op, (sample.input, *sample.args), sample.kwargs)
        for sample in info.sample_inputs("cpu", getattr(torch, dtype))
    ]
