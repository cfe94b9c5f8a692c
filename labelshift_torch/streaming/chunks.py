"""Cut a batch so that what is learnt from its first rows is used on the later ones."""

from torch import Tensor


def doubling_chunks(rows: Tensor, first: int) -> tuple[Tensor, ...]:
    """`rows` in order: `first` of them, then chunks as long as all that came before."""
    cuts = []
    while first < len(rows):
        cuts.append(first)
        first *= 2
    return rows.tensor_split(cuts) if cuts else (rows,)
