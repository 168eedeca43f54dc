"""A stand-in card that counts the work it is given, so that a test fails if it is passed over."""

from collections import Counter
from dataclasses import dataclass

import array_api_strict
import numpy as np
from strict_device import StrictDevice


def metered(monkeypatch, free=2**33):
    """A card with `free` bytes, and the counts of what it does from now on.

    They are the numbers `uploaded` and `summed`, the `products` of matrix multiplications, the
    matrices `decomposed`, and the bytes of the `largest` array among those.
    """
    counts = Counter()

    @dataclass(frozen=True)
    class Card(StrictDevice):
        def free_memory(self):
            return free

        def put(self, values, dtype=None):
            if isinstance(values, np.ndarray):
                counts["uploaded"] += values.size
                counts["largest"] = max(counts["largest"], values.nbytes)
            return super().put(values, dtype)

        def zeros(self, shape, dtype):
            return super().put(np.zeros(shape, dtype))

    def count(owner, name, key, amount):
        plain = getattr(owner, name)

        def counted(first, *rest, **options):
            result = plain(first, *rest, **options)
            counts[key] += amount(first, result)
            counts["largest"] = max(
                counts["largest"], first.size * (4 + 4 * ("64" in str(first.dtype)))
            )
            return result

        monkeypatch.setattr(owner, name, counted)

    array = type(array_api_strict.asarray(0))
    count(array, "__matmul__", "products", lambda left, result: left.shape[-1] * result.size)
    count(array_api_strict, "sum", "summed", lambda values, _: values.size)
    count(array_api_strict.linalg, "eigh", "decomposed", lambda *_: 1)
    return Card(), counts
