"""Realistic inputs that need no download: English prose, and images with a photo's statistics."""

from collections.abc import Callable

import torch

PROSE = """\
The harbour froze in the second week of January, and the ferry stayed tied to the pier until March.
Most of the islanders had seen it happen before, so they stacked wood and waited without complaint.
A schoolteacher named Ingrid Haugen kept a diary of the weather, the mail and the price of flour.
She wrote that the ice was thick enough by the 20th to carry a horse, a sledge and two passengers.
Was it wise to cross eleven kilometres of open sound with nothing but a compass and a lantern?
The doctor thought not, although he went twice himself when a child on the far shore fell ill.
Engineers later proposed a bridge, then a tunnel, and finally a stronger boat with a steel bow.
The council argued about the cost for nine years, during which the sound never froze again.
Today the diary lies in a glass case in the library, open at a page about a lost dog.
Visitors often ask whether the dog came home, and the librarian tells them to read the next volume.
Fishing still pays for about a third of the households, while tourism and salmon farms pay the rest.
In summer the sun barely sets, the cafe stays open past midnight, and nobody mentions the ice.
""".splitlines()


def tokens(
    encode: Callable[[str, int], list[int]], padding: int, batch: int, length: int
) -> dict[str, torch.Tensor]:
    """Passages that start at different sentences. The first fills the length; the rest are padded.

    `encode(text, count)` gives the text's first `count` tokens.
    """
    ids = torch.full((batch, length), padding)
    mask = torch.zeros((batch, length), dtype=torch.int64)
    for row in range(batch):
        start = row % len(PROSE)
        count = length - row * length // (2 * batch)
        encoded = encode(" ".join(PROSE[start:] + PROSE[:start]), count)
        ids[row, : len(encoded)] = torch.tensor(encoded)
        mask[row, : len(encoded)] = 1
    return {"input_ids": ids, "attention_mask": mask}


def photos(batch: int, side: int) -> torch.Tensor:
    """Normalised images: smooth shading at every scale, and a few objects with sharp edges."""
    generator = torch.Generator().manual_seed(0)
    return torch.stack([_photo(side, generator) for _ in range(batch)])


def _photo(side: int, generator: torch.Generator) -> torch.Tensor:
    image = torch.zeros(3, side, side)
    for cells in (2, 4, 8, 16, 32, 64):
        # The colour channels of a photo are strongly correlated.
        shade = torch.randn(1, 1, cells, cells, generator=generator)
        tint = torch.randn(1, 3, cells, cells, generator=generator)
        layer = torch.nn.functional.interpolate(shade + 0.4 * tint, size=side, mode="bilinear")
        image += layer[0] / cells**0.5
    axis = torch.linspace(0, 1, side)
    for x, y, radius in torch.rand(6, 3, generator=generator):
        inside = (axis - x) ** 2 + (axis[:, None] - y) ** 2 < (radius / 4) ** 2
        colour = torch.randn(3, 1, 1, generator=generator)
        image = torch.where(inside, colour + 0.3 * image, image)
    return image.clamp(-2.1, 2.6)
