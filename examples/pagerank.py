"""PageRank by power iteration. The whole loop, with its test of convergence, is one program."""

import torch
from torch import Tensor

import ferrule

DAMPING = 0.85
TOLERANCE = 1e-6
MOST_STEPS = 200


def pagerank(links: Tensor) -> Tensor:
    """`links` is a sparse matrix with an entry at [i, j] if page j links to page i."""
    pages = links.shape[0]
    outgoing = torch.ones(1, pages) @ links
    outgoing = outgoing.flatten()
    share = torch.where(outgoing > 0, 1 / outgoing, 0)

    def unfinished(ranks: Tensor, change: Tensor, steps: Tensor) -> Tensor:
        return (change > TOLERANCE) & (steps < MOST_STEPS)

    def step(ranks: Tensor, change: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
        followed = DAMPING * (links @ (ranks * share))
        # The rest of the rank, that of pages without links included, is spread evenly.
        updated = followed + (1 - followed.sum()) / pages
        return updated, (updated - ranks).abs().sum(), steps + 1

    state = (torch.ones(pages) / pages, torch.ones(()), torch.zeros((), dtype=torch.int64))
    if torch.compiler.is_compiling():
        return torch.while_loop(unfinished, step, state)[0]
    while unfinished(*state):  # eager's while_loop needs Dynamo, which takes no sparse tensor
        state = step(*state)
    return state[0]


def random_web(pages: int, links: int) -> Tensor:
    """Pages with low numbers attract most links."""
    targets = (torch.rand(links) ** 3 * pages).long().clamp(max=pages - 1)
    ends = torch.stack([targets, torch.randint(pages, (links,))])
    return torch.sparse_coo_tensor(ends, torch.ones(links), (pages, pages)).to_sparse_csr()


def main() -> None:
    fast = ferrule.optimize(pagerank, (random_web(100_000, 500_000),))
    links = random_web(100_000, 1_000_000)
    ranks = fast(links)
    for rank, page in zip(*ranks.topk(5), strict=True):
        print(f"page {page}: {rank:.5f}")
    print(f"within {(ranks - pagerank(links)).abs().max():.1e} of eager")


if __name__ == "__main__":
    main()
