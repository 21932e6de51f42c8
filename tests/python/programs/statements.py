"""The lines that programs are made of, by family and by how they treat rounding errors.

In a template, `a` and `b` are tensors of the program, `mask` is a comparison of a third, `i` and
`j` are axes, `k` is 1, 2 or 3, and `at` holds three positions along axis `i` of `a`. A write
changes `a`. A line that eager rejects is dropped.
"""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    MOVES = "selects or converts elements, so an error never grows"
    KINKS = "the same, but its gradient is discontinuous"
    JUMPS = "is discontinuous, but has one right answer for exact operands"
    ARITHMETIC = "is one sum or product of two elements"
    SUMS = "is a sum of products, in any order, with whole coefficients"
    AVERAGES = "is a sum of products with other coefficients"
    SMOOTH = "rounds relative to its result, and has a slope of at most 1"
    ROUNDS = "rounds relative to its operands, which must be exact and moderate"


class Template(NamedTuple):
    text: str
    kind: Kind
    # For sums and products: the same with every sign positive, where `text` is not that already.
    bound: str | None = None
    writes: bool = False


def _templates(writes=False, **texts_by_kind):
    return [
        Template(text, Kind[kind.upper()], bound, writes)
        for kind, texts in texts_by_kind.items()
        for text, bound in (entry if isinstance(entry, tuple) else (entry, None) for entry in texts)
    ]


VIEWS = _templates(
    moves=[
        "{a}.transpose({i}, {j})",
        "{a}.movedim({i}, {j})",
        "{a}.unsqueeze({i})",
        "{a}.squeeze({i})",
        "{a}.select({i}, -1)",
        "{a}[1:]",
        "{a}[{k}:-1]",
        "{a}[..., ::{k}]",
        "{a}[..., : {a}.shape[-1] // 2 + 1]",
        "{a}.chunk(2, {i})[-1]",
        "{a}.diagonal({k} - 2, {i}, {j})",
        "{a}.unfold({i}, {k}, 2)",
        "{a}.expand({k}, *{a}.shape)",
        "{a}.flatten({i})",
        "{a}.view(-1)",
        "{a}.reshape(-1, {a}.shape[0])",
        "{a}.contiguous()",
        "{a}.contiguous(memory_format=torch.channels_last)",
        "{a}.detach()",
        "{a}.to({dtype})",
    ]
)
ELEMENTS = _templates(
    arithmetic=[
        "{a} + {b}",
        "{a} * {b}",
        ("{a} - {b}", "{a} + {b}"),
        ("{k} - {a}", "{k} + {a}"),
        "{a} * 0.5",
        "{a} * {a}.shape[{i}]",
        "{a} + torch.arange({a}.shape[-1])",
        "{a}.unsqueeze(-1) + {b}.flatten()[:{k}]",
    ],
    sums=[("torch.sub({a}, {b}, alpha={k})", "{a} + {k} * {b}")],
    averages=["{a} / {k}", "{a} / {a}.shape[{i}]"],
    moves=[
        "torch.where({mask}, {a}, {b})",
        "{a}.masked_fill({mask}, {k})",
        "{a}.to({dtype})",
        "{a}.clone()",
        "-{a}",
    ],
    kinks=["torch.maximum({a}, {b})", "{a}.relu()", "{a}.abs()", "{a}.clamp(-1, {k})"],
    jumps=[
        "{a} < {b}",
        "{a} == {b}",
        "{a} >= 0.5",
        "{a}.isnan() | {b}.isinf()",
        "{a}.floor()",
        "{a}.round()",
        "{a}.sign()",
        "{a}.logical_xor({b})",
        "{a}.nan_to_num(1, 2, -2)",
        "({a} ^ {b}) & ~{b}",
        "({a} + 0) >> {k}",
        # These divisors are never -1, with which eager's smallest integer kills the process.
        "({a} | {a}) // ({b} * 4 | 2)",
        "({a} | {a}) % ({b} * 4 | 2)",
    ],
    smooth=["{a}.sigmoid()", "{a}.tanh()"],
    rounds=["F.gelu({a})", "F.silu({a})", "{a}.double().sin()", "{a} / {b}.abs()"],
)
REDUCTIONS = _templates(
    sums=["{a}.sum({i})", "{a}.sum()", "{a}.sum(({i}, {j}), keepdim=True)", "{a}.cumsum({i})"],
    averages=["{a}.mean({i}, keepdim=True)"],
    kinks=["{a}.amax({i})", "{a}.min({i}, keepdim=True).values"],
    jumps=[
        "{a}.argmax({i})",
        "{a}.argmin()",
        "{a}.any({i})",
        "{a}.cummax({i}).indices",
        "{a}.sort(dim={i}, stable=True).values",
        "{a}.argsort(dim={i}, stable=True, descending=True)",
    ],
    smooth=["{a}.softmax({i})"],
    rounds=["{a}.var({i}, correction=0)", "F.layer_norm({a}, {a}.shape[-1:], eps=0.1)"],
)
ASSEMBLY = _templates(
    moves=[
        "torch.cat([{a}, {b}], {i})",
        "torch.stack([{a}, {b}], {i})",
        "{a}.flip({i})",
        "{a}.roll({k}, {i})",
        "{a}.tril({k} - 2)",
        "F.pad({a}, ({k}, -1), value=1)",
        "F.pad({a}, (1, {k}), 'replicate')",
        "{a}.gather({i}, picks({a}, {i}))",
        "{b}.flatten()[picks({a}, {i}) % {b}.numel()]",
    ],
    sums=["{a}.scatter_add({i}, picks({a}, {i}), {b})"],
)
# These read `fault`, so a call can make them fail.
CHECKED = _templates(
    moves=[
        "{a}.index_select({i}, {at})",
        "{a}.movedim({i}, 0)[{at}]",
        "{a}.movedim({i}, -1)[..., {at} - {a}.shape[{i}] * (fault == 0)]",
        "{a}.movedim({i}, -1).gather(-1, {at}.expand(*{a}.movedim({i}, -1).shape[:-1], -1))",
        "F.embedding({at}, {a}.movedim({i}, 0).flatten(1))",
        "{a}.index_fill({i}, {at}, {k})",
    ],
    jumps=[
        "({a} | {a})[..., None] // ((fault == 0) * {k}).to({a}.dtype)",
        "({a} | {a})[..., None] % ((fault == 0) * {k})",
    ],
) + _templates(
    writes=True,
    moves=["{a}.movedim({i}, 0)[{at}] = {k}", "{a}.index_fill_({i}, {at}, {k})"],
    sums=[
        "{a}.movedim({i}, 0).index_put_(({at},), {b}.flatten()[0], accumulate=True)",
        "{a}.index_add_({i}, {at}, {b}.index_select({i}, order % {b}.shape[{i}]))",
    ],
)
_WEIGHT = "weight[: {k} * 7, : {a}.shape[-1]].to({a}.dtype)"
PRODUCTS = _templates(
    sums=[
        "{a} @ {b}",
        "{a} @ {b}.mT",
        f"{{a}} @ {_WEIGHT}.t()",
        f"F.linear({{a}}, {_WEIGHT}, weight[0, : {{k}} * 7].to({{a}}.dtype))",
    ],
    rounds=[
        "F.scaled_dot_product_attention({a}[None].tanh(), {b}[None].tanh(), {b}[None], "
        "is_causal={k} == 1)[0]",
        "F.scaled_dot_product_attention({a}[None].tanh(), {a}[None, ..., :{k}, :].tanh(), "
        "{a}[None, ..., -{k}:, :])[0]",
    ],
)
_KERNEL = "kernel[: {k} * 6, : {a}.shape[-3]].to({a}.dtype)"
WINDOWS = _templates(
    sums=[
        f"F.conv2d({{a}}, {_KERNEL}, padding=1, stride=({{k}}, 1))",
        f"F.conv2d({{a}}, {_KERNEL}[..., :{{k}}, :1], weight[0, : {{k}} * 6].to({{a}}.dtype))",
        "F.conv2d({a}, kernel[: {a}.shape[-3], :1].to({a}.dtype), padding={k}, dilation={k}, "
        "groups=len({a}.movedim(-3, 0)))",
        "F.conv1d({a}, kernel[:5, : {a}.shape[-2], 0].to({a}.dtype), stride={k}, padding=2)",
        "F.conv1d({a}, {b})",
        "F.conv_transpose2d({a}, kernel[: {a}.shape[-3], :3].to({a}.dtype), stride={k}, padding=1)",
    ],
    kinks=[
        "F.max_pool2d({a}, 3, {k}, 1)",
        "F.max_pool2d({a}, 2, {k}, ceil_mode=True)",
        "F.adaptive_max_pool2d({a}, ({k}, 2))",
    ],
    averages=[
        "F.avg_pool2d({a}, 3, {k}, 1, count_include_pad=False)",
        "F.adaptive_avg_pool2d({a}, {k})",
    ],
    moves=["F.interpolate({a}, scale_factor={k})"],
)
WRITES = _templates(
    writes=True,
    moves=[
        "{a}.copy_({b})",
        "{a}[1:] = {b}[:-1]",
        "{a}[1:] = {a}[:-1].clone()",
        "{a}[0] = {a}[-1]",
        "{a}.copy_({a}.flip({i}))",
        "{a}.copy_({a}.transpose({i}, {j}).clone())",
        "{a}[..., ::2] = {k}",
        "{a}.transpose({i}, {j})[1:].select(-1, 0).zero_()",
        "{a}.diagonal(0, {i}, {j}).neg_()",
        "{a}[{mask}] = {k}",
        "{a}.masked_fill_({mask}, {k})",
        "{a}.masked_scatter_({mask}, {b})",
        "{a}.index_put_((torch.arange({a}.shape[0]).flip(0)[::{k}],), {b}[0])",
        "{a}.scatter_({i}, picks({a}, {i}).narrow({i}, 0, 1), {b})",
        "torch.where({mask}, {b}, {b}.flip({i}), out={a})",
    ],
    kinks=["{a}.clamp_(min=-1)", "{a}.relu_()"],
    jumps=["torch.gt({b}, 0, out={a})"],
    arithmetic=[
        "{a}.add_({b})",
        "{a}.add_({a})",
        "{a}.mul_({b})",
        "{a}[{k}:] *= 2",
        ("{a}.select({i}, 0).sub_({b}.flatten()[-1])", "{a}.add_({b}.flatten()[-1])"),
        "torch.add({a}, {b}, out={a})",
        "torch.mul({b}, {k}, out={a})",
    ],
    sums=[
        "{a}.index_put_((order % {a}.shape[0],), {b}[0], accumulate=True)",
        "{a}.scatter_add_({i}, picks({a}, {i}), {b})",
        "{a}.cumsum_({i})",
        "torch.sum({b}, {i}, out={a})",
        "{a}.addmm_({b}, weight[: {b}.shape[1], : {a}.shape[1]].to({b}.dtype))",
    ],
    smooth=["{a}.tanh_()"],
)
SIZES_FROM_DATA = _templates(
    moves=[
        "{a}[{mask}]",
        "{a}[{mask}.flatten(1).any(1)]",
        "{a}.masked_select({mask})",
        "{a}.new_ones({mask}.sum().item(), {k})",
        "{a}.flatten().repeat_interleave({mask}.flatten() * {k})",
    ],
    jumps=[
        "{a}.nonzero()",
        "torch.where({a} > 0)[-1]",
        "torch.arange({mask}.sum().item())",
        "{a}.nan_to_num(0).unique()",
    ],
    arithmetic=["{a} + {mask}.sum().item()", "{a} * {b}.flatten()[0].item()"],
    sums=["{a}[{mask}].sum(0)"],
) + _templates(writes=True, moves=["{a}[{mask}] = {b}[{mask}]"], arithmetic=["{a}[{mask}] += {k}"])
CONTROL_FLOW = _templates(
    moves=["branch({mask}.sum() % 2 == 0, lambda t: t.clone(), lambda t: -t, {a})"],
    sums=[
        (
            "branch({mask}.any(), lambda s, t: s + t, lambda s, t: s * t, {a}, {b})",
            "{a} + {b} + {a} * {b}",
        ),
        "branch({mask}.sum() % 2 == 0, lambda t: t.sum({i}), lambda t: (t * 2).sum({i}), {a})",
        "repeat({mask}.sum() % 4, lambda t: t + t.flip({i}), {a})",
        "repeat({mask}.sum() % 3, lambda t: t + {b}, {a})",
    ],
)
# Ferrule has its own random stream, so these are certainties about random tensors.
RANDOM = _templates(
    jumps=[
        "torch.rand_like({a}).floor() == 0",
        "torch.randn({a}.shape).abs() < 10",
        "torch.randint({k} * 4, {k} * 4 + 4, {a}.shape) // 4",
        "torch.randperm({a}.shape[{i}]).sort().values",
        "torch.bernoulli({mask}.float())",
        "dropout_is_consistent({a})",
        "noise_cancels(torch.rand({a}.shape), {i})",
    ]
)

# Each with how often it is drawn.
FAMILIES = {
    "views": (VIEWS, 6),
    "elements": (ELEMENTS, 8),
    "reductions": (REDUCTIONS, 3),
    "assembly": (ASSEMBLY, 2),
    "checked": (CHECKED, 2),
    "products": (PRODUCTS, 2),
    "windows": (WINDOWS, 3),
    "writes": (WRITES, 8),
    "sizes from data": (SIZES_FROM_DATA, 2),
    "control flow": (CONTROL_FLOW, 1),
    "random": (RANDOM, 1),
}


class Statement(NamedTuple):
    family: str
    template: Template
    name: str  # of the result, or of the tensor that is written
    fields: dict[str, object]

    def operands(self):
        """The tensors whose values reach the result, by field."""
        return {key: self.fields[key] for key in "ab" if f"{{{key}}}" in self.template.text}

    def reads_mask(self):
        return "{mask}" in self.template.text

    def line(self):
        text = self.format(self.template.text)
        return text if self.template.writes else f"{self.name} = {text}"

    def format(self, text, **replacements):
        fields = dict(self.fields)
        if fields["clone"]:
            fields["b"] = f"{fields['b']}.clone()"
        fields["mask"] = "({c} > 0)".format(**fields)
        fields["at"] = "places(order, fault, {a}.shape[{i}])".format(**fields)
        return text.format(**fields | replacements)
