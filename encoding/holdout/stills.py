"""Whether single pictures are scaled or recompressed copies of known ones."""

import numpy as np
from numpy.typing import NDArray

from encoding.holdout.marks import contrast, mixing
from encoding.holdout.near import COMPRESSION, Sketches, copies, still_reach
from streams.stream import Stream
from streams.thumbnails import SIDE, thumbnails


def sketches_of(pictures: Stream) -> Sketches:
    """(pictures, sums), as in their marks. Pictures that are too small to tell get zeros."""
    weights = mixing("pictures", SIDE**2)
    if min(pictures.shape[1:3]) < SIDE:
        return np.zeros((len(pictures), weights.shape[1]), np.float32)
    return np.concatenate([thumbnails(each) @ weights for each in pictures.blocks()], dtype="f4")


def copies_among(known: Sketches, sketches: Sketches) -> NDArray[np.bool_]:
    """For each of `sketches`, of pictures from 0 to 1, whether it is of a `known` one."""
    found, own = np.zeros(len(sketches), bool), contrast("pictures", sketches)
    if len(known) and len(sketches):
        reach = still_reach(known, own, COMPRESSION)
        found[copies(known, sketches, reach)[0]] = True
    return np.asarray(found & (own > COMPRESSION / 10))  # blank screens give nothing away
