"""Results that eager leaves partly open.

A rule maps a result to everything that is specified about it. It is applied to eager's result and
to Ferrule's, and what it gives is compared like any other result.
"""

import torch


def _uninitialized(sample, result):
    # An axis of size 1, and any axis of an empty tensor, may have any stride.
    pairs = zip(result.shape, result.stride(), strict=True)
    return torch.zeros_like(result), [step for size, step in pairs if size > 1 and result.numel()]


def _resized(sample, result):
    """The memory that the tensor gains is not initialized."""
    kept = min(sample.args[0].numel(), result.numel())
    return _uninitialized(sample, result), result.as_strided([kept], [1]).clone()


def _chosen(position, default_dim=-1):
    """For (values, indices) where any of several equal elements may be chosen."""

    def rule(sample, result):
        if isinstance(result, torch.Tensor):
            return result
        values, indices = result
        source, dim = sample.args[0], sample.argument(position, "dim", default_dim)
        if source.dim() == 0 or indices.numel() == 0:
            return result
        places = indices if indices.dim() == source.dim() else indices.unsqueeze(dim)
        distinct = bool((places.sort(dim).values.diff(dim=dim) != 0).all())
        picked = source.gather(dim, places).view(indices.shape)
        return type(result), values, picked, indices.dtype, distinct

    return rule


def _top(sample, result):
    if not sample.argument(4, "sorted", True) and result.values.dim() > 0:
        dim = sample.argument(2, "dim", -1)
        order = result.values.argsort(dim)
        result = type(result)([part.gather(dim, order) for part in result])
    return _chosen(2)(sample, result)


def _sorted(sample, result):
    return result if sample.kwargs.get("stable") else _chosen(1)(sample, result)


def _order(sample, indices):
    return indices if sample.kwargs.get("stable") else _chosen(1)(sample, (None, indices))


def _gram(vectors):
    return vectors.mH @ vectors


def _singular(left, values, right):
    """Vectors are unique only up to sign: they must be orthonormal and give the same product."""
    count = values.shape[-1]
    product = left[..., :count] * values.unsqueeze(-2) @ right[..., :count].mH
    return values, product, _gram(left), _gram(right), left.shape, right.shape


def _eigenvalues(values):
    """A general matrix has them in no particular order."""
    return values.real.sort().values, values.imag.sort().values


def _eigenvectors(sample, result):
    values, vectors = result
    product = torch.linalg.solve(vectors, vectors * values.unsqueeze(-2), left=False)
    return _eigenvalues(values), product, torch.linalg.vector_norm(vectors, dim=-2)


def _triangular(sample, result):
    """Each row of R, with its column of Q, is unique only up to sign."""
    q, r = result
    return (q @ r, _gram(q), r.abs(), q.shape) if q.dim() > 1 else (q, r.abs(), _gram(r))


_EMPTY = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"
_RULES = {
    **dict.fromkeys(_EMPTY.split(), _uninitialized),
    **dict.fromkeys(["resize_", "resize_as_"], _resized),
    **dict.fromkeys(["median", "nanmedian", "mode"], _chosen(1)),
    "kthvalue": _chosen(2),
    "argsort": _order,
    "sort": _sorted,
    "topk": _top,
    **dict.fromkeys(["svd", "svd_lowrank", "pca_lowrank"], lambda _, usv: _singular(*usv)),
    "linalg.svd": lambda _, result: _singular(result.U, result.S, result.Vh.mH),
    "linalg.eigh": lambda _, result: _singular(result[1], result[0], result[1]),
    "linalg.eig": _eigenvectors,
    "linalg.eigvals": lambda _, result: _eigenvalues(result),
    "linalg.qr": _triangular,
}


def specified(name, sample, result):
    """What must equal eager's, for a result of the named entry."""
    rule = _RULES.get(name)
    return result if rule is None else (type(result), rule(sample, result))
