"""A map from byte ranges of a device to offsets in layers."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Self

from agentenv.storage.formats.lsmt import ZERO_FILL

# No extent crosses a bucket boundary, so the cost of an update is independent of the device size.
_BUCKET_BYTES = 1 << 22


def _advance_layer_offset(layer_offset: int, byte_count: int) -> int:
    return layer_offset if layer_offset == ZERO_FILL else layer_offset + byte_count


class ExtentMap[L]:
    """Sorted, non-overlapping extents, each a tuple `(start, end, layer_offset, layer)`.

    An update replaces a bucket instead of mutating it, so copies of the map can share buckets.
    """

    def __init__(self) -> None:
        self.extent_count = 0
        self._buckets_by_index: dict[int, list[tuple[int, int, int, L]]] = {}

    def copy(self) -> Self:
        """Return a copy that can be updated independently."""
        other = type(self)()
        other._buckets_by_index = self._buckets_by_index.copy()
        other.extent_count = self.extent_count
        return other

    def __iter__(self) -> Iterator[tuple[int, int, int, L]]:
        for bucket_index in sorted(self._buckets_by_index):
            yield from self._buckets_by_index[bucket_index]

    def put(self, start: int, end: int, layer_offset: int, layer: L) -> None:
        """Map the range from `start` to `end` to `layer`, replacing any overlapping extents."""
        while start < end:
            segment_end = min(end, (start // _BUCKET_BYTES + 1) * _BUCKET_BYTES)
            self._put_in_bucket(start, segment_end, layer_offset, layer)
            layer_offset = _advance_layer_offset(layer_offset, segment_end - start)
            start = segment_end

    def _put_in_bucket(self, start: int, end: int, layer_offset: int, layer: L) -> None:
        bucket_index = start // _BUCKET_BYTES
        bucket = self._buckets_by_index.get(bucket_index, [])
        end_index = bisect_left(bucket, (end,))
        preceding = bucket[: bisect_left(bucket, (start,))]
        following = bucket[end_index:]
        if end_index and bucket[end_index - 1][1] > end:  # Keep the part that extends past `end`.
            old_start, old_end, old_offset, old_layer = bucket[end_index - 1]
            remainder_offset = _advance_layer_offset(old_offset, end - old_start)
            following.insert(0, (end, old_end, remainder_offset, old_layer))
        if preceding and preceding[-1][1] >= start:  # Merge with the previous extent, or trim it.
            old_start, _, old_offset, old_layer = preceding.pop()
            if (
                old_layer is layer
                and _advance_layer_offset(old_offset, start - old_start) == layer_offset
            ):
                start = old_start
                layer_offset = old_offset
            else:
                preceding.append((old_start, start, old_offset, old_layer))
        new_bucket = [*preceding, (start, end, layer_offset, layer), *following]
        self.extent_count += len(new_bucket) - len(bucket)
        self._buckets_by_index[bucket_index] = new_bucket

    def find_extents(self, start: int, end: int) -> Iterator[tuple[int, int, int, L | None]]:
        """Yield extents that cover the range exactly. A gap has `ZERO_FILL` and the layer None."""
        for bucket_index in range(start // _BUCKET_BYTES, (end - 1) // _BUCKET_BYTES + 1):
            bucket = self._buckets_by_index.get(bucket_index, ())
            for index in range(max(bisect_left(bucket, (start + 1,)) - 1, 0), len(bucket)):
                extent_start, extent_end, layer_offset, layer = bucket[index]
                if extent_start >= end:
                    break
                if extent_start > start:
                    yield start, extent_start, ZERO_FILL, None
                    start = extent_start
                if extent_end > start:
                    overlap_end = min(extent_end, end)
                    overlap_offset = _advance_layer_offset(layer_offset, start - extent_start)
                    yield start, overlap_end, overlap_offset, layer
                    start = overlap_end
                    if start == end:
                        return
        if start < end:
            yield start, end, ZERO_FILL, None
