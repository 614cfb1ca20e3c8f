"""Threads that stand for the processes of a grid."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np


class Meeting:
    def __init__(self, count):
        self.barrier, self.letters = threading.Barrier(count, timeout=120), [None] * count


class ThreadPeers:
    def __init__(self, meeting, rank):
        self._meeting, self.rank, self.count, self.calls = meeting, rank, len(meeting.letters), 0

    def _from_all(self, letter):
        self.calls += 1
        self._meeting.letters[self.rank] = letter
        self._meeting.barrier.wait()
        letters = list(self._meeting.letters)
        self._meeting.barrier.wait()
        return letters

    def add_up(self, tensor):
        tensor[...] = sum(self._from_all(np.array(tensor)))

    def broadcast(self, tensor, sender):
        tensor[...] = self._from_all(np.array(tensor))[sender]

    def exchange(self, sent, sent_sizes, received, received_sizes):
        parts = [x[self.rank] for x in self._from_all(np.split(sent.copy(), np.cumsum(sent_sizes)))]
        assert list(map(len, parts)) == received_sizes
        received[...] = np.concatenate(parts)


def on_every_rank(counts, work):
    """Return what `work` gives for each place of a grid."""
    places, meetings = list(itertools.product(*map(range, counts))), {}

    def peers(place, dim):
        others = dim, place[:dim], place[dim + 1 :]
        return ThreadPeers(meetings.setdefault(others, Meeting(counts[dim])), place[dim])

    def guarded(grid):
        try:
            return work(grid)
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            for meeting in meetings.values():
                meeting.barrier.abort()
            raise

    grids = [tuple(peers(place, dim) for dim in range(len(counts))) for place in places]
    with ThreadPoolExecutor(len(grids)) as pool:
        return list(pool.map(guarded, grids))
