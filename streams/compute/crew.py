"""One long step on a cluster, shared with the workers that would otherwise stand idle.

The step builds the same object here and on other workers, each for its own part of the data, and
then asks them all again and again. What an object has read or made stays with it. If its worker is
lost, Dask builds it again elsewhere.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from streams.compute.cluster import current_worker
from streams.compute.devices import Array, to_host
from streams.compute.work import passed_on

T = TypeVar("T")
Build = Callable[[slice], T]
"""Makes the object for a part of the data: a slice that takes every so many of its pieces."""

_ALONE: ContextVar[bool] = ContextVar("alone", default=False)


@dataclass(frozen=True, eq=False)
class Crew(Generic[T]):
    """This process's `own` object, and futures of the `others`, by their workers' addresses."""

    own: T
    client: Any = None
    others: dict[str, Any] = field(default_factory=dict)

    def ask(self, method: Callable[..., Array | None], *arguments: Any) -> list[Array]:
        """`method` of each object, in order, but for those that answer None.

        Arguments are arrays or strings. The others get them, and answer, as NumPy's.
        """
        sent = [a if isinstance(a, str) else to_host(a) for a in arguments if self.others]
        asked = [
            _submit(self.client, address, _Member.answer, member, method, sent)
            for address, member in self.others.items()
        ]
        answers = [method(self.own, *arguments), *(self.client.gather(asked) if asked else ())]
        return [each for each in answers if each is not None]


@contextmanager
def crew(build: Build[T], most: int) -> Iterator[Crew[T]]:
    """Of up to `most` workers, if this is a step on one. Otherwise one object takes it all."""
    worker = current_worker() if most > 1 and not _ALONE.get() else None
    if worker is None or (recipe := passed_on(build)) is None:
        yield Crew(build(slice(None)))
        return
    from distributed import Client, rejoin, secede

    # Not the worker's own client, which would take over every Dask computation in its process.
    client = Client(worker.scheduler.address, security=worker.security, set_as_default=False)
    secede()  # so that this worker can take on a member whose own has been lost
    try:
        addresses = [each for each in client.nthreads() if each != worker.address][: most - 1]
        count = 1 + len(addresses)
        others = {
            address: _submit(client, address, _Member, recipe, slice(index, None, count))
            for index, address in enumerate(addresses, 1)
        }
        yield Crew(build(slice(0, None, count)), client, others)
    finally:
        client.close()
        rejoin()


@contextmanager
def alone() -> Iterator[None]:
    """A scope that takes on no crew, as the other workers have long steps of their own."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def _submit(client: Any, address: str, *call: Any) -> Any:
    return client.submit(*call, workers=[address], allow_other_workers=True, pure=False)


class _Member:
    """An object on another worker. If Dask moves it, it is built again."""

    def __init__(self, recipe: Callable[[], Build[Any]], part: slice) -> None:
        self.recipe, self.part = recipe, part
        self.built: tuple[Context, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Member, (self.recipe, self.part)

    def answer(self, method: Callable[..., Array | None], arguments: list[Any]) -> Array | None:
        if self.built is None:
            context = copy_context()  # in which the recipe opens the job's spool
            self.built = context, context.run(lambda: self.recipe()(self.part))
        context, own = self.built
        found = context.copy().run(method, own, *arguments)
        return None if found is None else to_host(found)
