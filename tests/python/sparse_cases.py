"""Expressions on sparse 6x6 matrices `S` and `T`, a dense matrix `D`, a batch `B` and a vector `v`.

After `|` comes the dense computation, if it is spelled differently; `M` marks what `S` stores.
With `~`, the order of the result's entries or their duplicates are an accident of eager's.
"""

FAMILIES = {
    "conversions": """
        S.to_dense()
        S.clone()
        S.detach()
        S.double()
        S.to(torch.int16)
        S.to("cpu", torch.float64, copy=True)
        S.cpu().type_as(D.half())
        S.to_sparse()
        S.to_sparse_coo().coalesce()
        S.to_sparse_csr()
        S.to_sparse_csc()
        S.to_sparse_bsr((2, 3))
        S.to_sparse_bsc((3, 2))
        S.to_sparse(layout=torch.sparse_bsc, blocksize=(2, 3))
        torch.zeros_like(S)
        S.to_dense().to_sparse(1)
        S.to_dense().to_sparse_csc()
        S.to_dense().to_sparse_bsr((3, 2))
        S.clone().zero_()
    """,
    "shapes": """
        S.t()
        S.T
        S.mT.mH
        S.transpose(0, 0)
        S.permute(1, 0)
        S[1]
        S[:, -2]
        S[4, 2]
        S[v.argmax() - 3]
        S[1:5:2]
        S[:, -4:]
        S[v.argmax() - 3 :]
        S.narrow_copy(1, 2, 3)
        ~S.index_select(0, torch.tensor([4, 0, 4]))
        S[:, torch.tensor([-1, 2])]
        S.unsqueeze(0)
        S.unsqueeze(1)
        S.unsqueeze(2)
        S.expand(2, 6, 6)
        torch.cat([S, T], 1)
        torch.stack([S, T])
        S.unsqueeze(0).movedim((0, 1), (2, 0))
        S.unbind(1)[4]
        torch.vstack([S, T[0]])
        torch.hstack([S, T])
        torch.dstack([S, T])
        S[1].expand_as(D)
    """,
    "functions": """
        -S
        S.abs().sqrt()
        S.relu()
        S.sin().asinh().tanh()
        S.sign()
        S.isnan()
        S.square()
        S ** 3
        S * 2.5
        S / 4
        S // 2
        S * v[0]
        S.div(2, rounding_mode="trunc")
        F.leaky_relu(S, 0.5)
        F.gelu(S)
        S.clamp(-1, 2)
        S > 1
        S.clone().neg_()
        (S * 1).relu_()
        F.dropout(S, 0.5, training=False)
        torch.where(S > 0, S, 0)
        S.masked_fill(D > 0, 0)
        S.clone().floor_divide_(torch.tensor(2))
    """,
    "pairs": """
        ~S + T
        ~torch.sub(S, T, alpha=2)
        ~S + T.double()
        ~S * T
        ~S * S
        ~S + S.t()
        torch.maximum(S, T)
        S != T
        torch.where(S > 0, T, S)
        torch.logical_and(S, T)
        ~S.clone().add_(T)
        S * D
        v * S
        ~S * B
        S / (D.abs() + 1)
        D + S
        S - D
        D.clone().add_(S, alpha=3)
        D.clone().mul_(S)
        D.sparse_mask(S) | D * M
        ~T.sparse_mask(S.to_sparse().coalesce()) | T * M
        S * (D @ D.T)
        S * T[2].unsqueeze(1)
        S.to_sparse_csr().sum(1, keepdim=True) * D
    """,
    "reductions": """
        S.sum()
        S.sum(0)
        S.sum(-1, keepdim=True)
        S.sum((0, 1), keepdim=True)
        S.int().sum(0, keepdim=True)
        S.sum(dtype=torch.float64)
        torch.sparse.sum(S, 1) | S.sum(1)
        torch.sparse.sum(S.int()) | S.int().sum()
        S.mean()
        S.mean(0)
        S.amax(1)
        S.amin(0, keepdim=True)
        S.max()
        S.prod(1)
        S.norm()
        torch.linalg.vector_norm(S, 1, dim=0)
        torch.linalg.norm(S, float("inf"), dim=1)
        S.count_nonzero(1)
        S.any(0)
        S.all(1)
        torch.sparse.softmax(S, 1) | stored_softmax(S, M, 1)
        torch.sparse.log_softmax(S, 0) | stored_softmax(S, M, 0, torch.log_softmax)
        S.sqrt().nansum(0)
        S.dist(T)
    """,
    "products": """
        S @ D
        D @ S
        S @ v
        v @ S
        S @ B
        B @ S
        ~S @ T
        ~torch.sparse.mm(S, T) | S @ T
        torch.sparse.mm(D, S) | D @ S
        torch.addmm(v, S, D, beta=2, alpha=-1)
        torch.addmm(D, S, T)
        ~torch.addmm(S, S, T, beta=0.5)
        torch.addmv(v, S, v, alpha=3)
        torch.sparse.addmm(D, S, D) | D + S @ D
        F.linear(B, S, v)
        F.linear(S, D)
        torch.sparse.mm(S, D, "mean") | reducing_mm(S, M, D, "mean")
        torch.sparse.mm(S, D, "max") | reducing_mm(S, M, D, "amax")
        torch.hspmm(S, D) | S @ D
        torch.smm(S, D) | S @ D
        ~torch.sspaddmm(T, S, D) | T + S @ D
        torch.sparse.sampled_addmm(S, D, D, beta=2, alpha=3) | 2 * S + 3 * (D @ D) * M
        torch.sparse.sampled_addmm(S, B, B) | S + (B @ B) * M
        torch.bmm(torch.stack([S, T]), B)
    """,
    "einsum": """
        torch.einsum("ij->j", S)
        torch.einsum("ba", S)
        torch.einsum("ii", S)
        torch.einsum("ii->i", S)
        torch.einsum("ij,jk", S, D)
        torch.einsum("ij,...kj->...ik", S, B)
        torch.einsum("ij,ij->ij", S, D)
        torch.einsum("ij,ik,jk->ji", S, D, D)
        torch.einsum("i,ij,j", v, S, v)
        torch.einsum("ij,j,kj->ik", S, v, T)
        torch.einsum("ij,ji", S, T)
        torch.einsum("ij,k->ikj", S.to_sparse_csc(), v)
        torch.einsum("ij,jk,ki->", S, T, S)
        torch.tensordot(S, B, ([0], [-1]))
    """,
}


def parse(line):
    """The expression, its dense form, and whether the entries are well defined."""
    expression, _, dense = line.strip().removeprefix("~").partition(" | ")
    return expression, dense or expression, not line.strip().startswith("~")


CASES = {name: list(map(parse, text.strip().splitlines())) for name, text in FAMILIES.items()}
