"""Every operator that torch tags as Core ATen compiles without fallback and agrees with eager.

A call is made up from the operator's schema, so a new one is tested as soon as torch tags it.
"""

import fnmatch

import pytest
import torch
from support import assert_matches
from torch.utils._pytree import tree_map_only

import ferrule


def core_operators():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten":
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if torch.Tag.core in operator.tags:
                yield operator


def floats(*sizes):
    return torch.rand(sizes, generator=torch.Generator().manual_seed(sum(sizes))) + 0.25


SQUARE, VECTOR, IMAGE = floats(4, 4), floats(4), floats(4, 4, 4, 4)
INDICES, PLACES = (SQUARE * 3).long(), torch.tensor([0, 2, 2, 3])

# An argument without a default is looked up by operator, then by name, then by type.
BY_TYPE = {
    "Tensor": SQUARE,
    "number": 2,
    "int": 1,
    "float": 0.5,
    "bool": False,
    "List[int]": [1, 1],
    "List[bool]": [True] * 3,
    "List[Tensor]": [SQUARE, SQUARE],
    "List[Optional[Tensor]]": [PLACES],
}
BY_NAME = {
    **dict.fromkeys(["running_mean", "running_var"], VECTOR),
    **dict.fromkeys(["mask", "condition"], SQUARE > 0.7),
    "size": [2, 3],
    "output_size": [2, 3],
    "dims": [1, 0],
    "end": 7,
    "n": 9,
    "training": True,
}
BY_OPERATOR = {
    "*2d*": dict.fromkeys(["self", "input", "grad_output"], IMAGE),
    "*3d*": {"self": IMAGE, "output_size": [2, 3, 2], "kernel_size": [2] * 3},
    "*pool1d*": {"output_size": [3], "kernel_size": [2]},
    "*pool2d_*backward*": {
        "padding": [0, 0],
        "indices": torch.arange(16).view(4, 4).expand_as(IMAGE),
    },
    "*pad2d*": {"padding": [1, 2, 0, 1]},
    "*pad3d*": {"padding": [1, 2, 0, 1, 1, 0]},
    "*embedding*": {"indices": PLACES, "offsets": PLACES[:2], "num_weights": 4},
    "_fft_*": {"dim": [1], "last_dim_size": 6},
    "_fft_c2r.*": {"self": torch.complex(SQUARE, SQUARE.T)},
    "_local_scalar_dense.*": {"self": VECTOR[0]},
    "*.Tensor*": {"other": SQUARE.T},
    "bitwise_*": {"self": INDICES},
    "bitwise_*.Tensor": {"other": PLACES},
    "bmm.*": {"self": IMAGE[0], "mat2": IMAGE[1]},
    "clamp.default": {"min": 0.5},
    "clamp.Tensor": {"max": VECTOR},
    "col2im.*": {"output_size": [3, 3], "kernel_size": [2, 2], "padding": [0, 0]},
    "convolution*": {
        **dict.fromkeys(["input", "weight"], IMAGE),
        **{"grad_output": floats(4, 4, 3, 3), "bias_sizes": [4], "output_padding": [0, 0]},
    },
    "expand.*": {"size": [2, 4, 4]},
    "gather.*": {"index": INDICES},
    "grid_sampler_2d.*": {"grid": floats(4, 3, 3, 2)},
    "index_select.*": {"index": PLACES},
    "native_dropout.*": {"train": True},
    "native_group_norm*": {"N": 4, "C": 4, "group": 2, "mean": floats(4, 2), "rstd": floats(4, 2)},
    "native_layer_norm*": {"normalized_shape": [4], "mean": floats(4, 1), "rstd": floats(4, 1)},
    "native_*_norm_backward.*": {"weight": VECTOR, "output_mask": [True, True, False]},
    "scatter*": {"index": INDICES, "reduce": "sum"},
    "select_scatter.*": {"src": VECTOR},
    "split_with_sizes.*": {"split_sizes": [1, 3]},
    "squeeze.dims": {"dim": [0]},
    "view.*": {"size": [2, 8]},
}


def name_of(operator):
    return str(operator).removeprefix("aten.")


def arguments_for(operator):
    special = {}
    for pattern, values in BY_OPERATOR.items():
        if fnmatch.fnmatch(name_of(operator), pattern):
            special |= values
    for argument in operator._schema.arguments:
        name, kind = argument.name, str(argument.type)
        if name in special:
            yield name, special[name]
        elif not argument.has_default_value():
            yield name, BY_NAME.get(name, BY_TYPE.get(kind))


@pytest.mark.parametrize("operator", list(core_operators()), ids=name_of)
def test_compiles_and_matches_eager(operator):
    def call(arguments):
        return operator(**tree_map_only(torch.Tensor, torch.clone, arguments))

    arguments = dict(arguments_for(operator))
    actual, expected = ferrule.optimize(call, (arguments,))(arguments), call(arguments)
    if torch.Tag.nondeterministic_seeded in operator.tags or "empty" in name_of(operator):
        actual, expected = tree_map_only(torch.Tensor, torch.zeros_like, (actual, expected))
    assert_matches(actual, expected)
