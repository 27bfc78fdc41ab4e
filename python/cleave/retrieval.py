"""Finds the best items for queries, and measures how often a user's next item is among them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cleave import _core
from cleave.data.histories import Histories, width_in

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    from cleave.trainer import Trainer

    Floats = NDArray[np.float32]
    Integers = NDArray[np.int64]
    # Places among the items, and where those of each query start and end.
    Had = tuple[Integers, Integers, Integers]

# Gives one value of the forward pass for a feed.
Fetcher = Callable[[Mapping[str, Any], str], Any]

_AT_A_TIME = 16_384
_ROWS_AT_A_TIME = 512


@dataclass(frozen=True)
class TopItems:
    """For each query, the best first. Where too few items are left, the place is -1."""

    places: Integers
    scores: Floats


class ItemIndex:
    """Finds the items of highest dot product with a query.

    It is exact, unless it has `probes`. Then faiss divides the items into about twice the root of
    their number of cells, and a query looks into so many of those.
    """

    def __init__(
        self, vectors: ArrayLike, *, probes: int | None = None, threads: int | None = None
    ) -> None:
        self._vectors = _matrix(vectors, "vectors")
        self._threads = threads
        self._cells = None if probes is None else _cells_of(self._vectors, probes)

    def search(self, queries: ArrayLike, k: int, had: Had | None = None) -> TopItems:
        """`had` is (places, starts, ends): query i does not get `places[starts[i]:ends[i]]`."""
        import numpy as np

        queries = _matrix(queries, "queries")
        nothing = np.zeros(len(queries), np.int64)
        places, starts, ends = (
            np.asarray(each, np.int64) for each in had or ((), nothing, nothing)
        )
        had = places, starts, ends
        if self._cells is None:
            return TopItems(**_core.top_k(queries, self._vectors, k, *had, self._threads))
        return _search_cells(self._cells, queries, k, had)


def _matrix(array: ArrayLike, name: str) -> Floats:
    import numpy as np

    matrix = np.ascontiguousarray(array, np.float32)
    if matrix.ndim != 2:
        raise _core.Error(f"{name} must be a matrix, got the shape {matrix.shape}")
    return matrix


def _cells_of(vectors: Floats, probes: int) -> Any:
    try:
        import faiss
    except ImportError:
        raise _core.Error("an index needs faiss: pip install 'cleave[index]'") from None
    if probes < 1:
        raise _core.Error(f"probes must be at least 1, got {probes}")
    cells = max(min(2 * math.isqrt(len(vectors)), len(vectors) // 40), 1)
    index: Any = faiss.index_factory(
        vectors.shape[1], f"IVF{cells},Flat", faiss.METRIC_INNER_PRODUCT
    )
    index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, 64
    index.train(vectors)
    index.add(vectors)
    index.nprobe = probes
    return index


def _search_cells(index: Any, queries: Floats, k: int, had: Had) -> TopItems:
    """Asks for more than k, since what a query has had may come first."""
    import numpy as np

    if k < 1 or queries.shape[1] != index.d:
        raise _core.Error(
            f"expected k from 1 and queries of {index.d} numbers, got {k} and {queries.shape[1]}"
        )
    places, starts, ends = had
    top = TopItems(np.full((len(queries), k), -1), np.full((len(queries), k), -np.inf, np.float32))
    # Queries with about as long a history are searched together.
    sizes = np.frexp(ends - starts)[1]
    for size in np.unique(sizes).tolist():
        rows = np.flatnonzero(sizes == size)
        scores, found = index.search(queries[rows], k + 2**size - 1)
        for row, own, theirs in zip(rows, found, scores, strict=True):
            fresh = np.flatnonzero((own >= 0) & ~np.isin(own, places[starts[row] : ends[row]]))[:k]
            top.places[row, : len(fresh)], top.scores[row, : len(fresh)] = own[fresh], theirs[fresh]
    return top


def item_vectors(fetch: Fetcher, ids: Integers, columns: int = 1) -> Floats:
    """The output "item" for each id. Every column of the input "ids" gets that id."""
    import numpy as np

    parts = np.array_split(ids, len(ids) // _AT_A_TIME + 1)
    return np.concatenate(
        [fetch({"ids": part[:, None].repeat(columns, 1)}, "item") for part in parts]
    )


def queries_of(
    fetch: Fetcher, width: int, histories: Histories
) -> Iterator[tuple[Histories, Floats]]:
    """Some users at a time, with the vector that asks for the next item of each."""
    import numpy as np

    ids = histories.item_ids[histories.events]
    for first in range(0, len(histories), _AT_A_TIME):
        some = histories.of_users(slice(first, first + _AT_A_TIME))
        windows = _core.latest_windows(ids, some.starts, some.ends, width)
        rows, places = np.divmod(windows["ends"], width)
        queries = None
        for row in range(0, len(windows["history"]), _ROWS_AT_A_TIME):
            states = fetch({"history": windows["history"][row : row + _ROWS_AT_A_TIME]}, "states")
            if queries is None:
                queries = np.empty((len(some), states.shape[2]), np.float32)
            here = (rows >= row) & (rows < row + _ROWS_AT_A_TIME)
            queries[here] = states[rows[here] - row, places[here]]
        assert queries is not None
        yield some, queries


def hits_by_rank(
    fetch: Fetcher, width: int, histories: Histories, k: int, index: ItemIndex
) -> Integers:
    """How many users' last items come at each of the first k ranks, and then how many later."""
    import numpy as np

    hits = np.zeros(k + 1, np.int64)
    tested = histories.of_users(np.flatnonzero(histories.ends - histories.starts > 1))
    for some, queries in queries_of(fetch, width, tested.without_last(1)):
        top = index.search(queries, k, (some.events, some.starts, some.ends))
        found = (top.places == some.events[some.ends, None]).sum(axis=0)
        hits += [*found, len(some) - found.sum()]
    return hits


def metrics_of(hits: Integers) -> dict[str, float]:
    k, users = len(hits) - 1, int(hits.sum()) or math.nan
    gain = sum(count / math.log2(rank + 2) for rank, count in enumerate(hits[:k].tolist()))
    return {f"recall_at_{k}": int(hits[:k].sum()) / users, f"ndcg_at_{k}": gain / users}


def evaluate_next_item(trainer: Trainer, histories: Histories, k: int = 10) -> dict[str, float]:
    """Recall and NDCG at k of each user's last item, among all items that the user had not had.

    Users with one event are left out. It is a joint call, in which each trainer ranks for a share
    of the users.
    """
    import numpy as np

    from cleave.kvstore import KVStore

    def fetch(feed: Mapping[str, Any], name: str) -> Any:
        return trainer.predict(feed, name)[name]

    width = width_in(trainer.program)
    index = ItemIndex(item_vectors(fetch, histories.item_ids), threads=trainer.threads)
    share = histories.of_users(np.arange(trainer.rank, len(histories), trainer.world_size))
    hits = hits_by_rank(fetch, width, share, k, index)
    if trainer.world_size > 1:
        with KVStore("dist_sync", cluster=trainer.cluster) as store:
            hits = store.allreduce(hits, "hits")
    return metrics_of(hits)
