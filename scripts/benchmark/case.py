"""What a row of the benchmark is, and what it must reach."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from services.servers import Setup

from . import cases
from .run import Run

Work = Callable[[Run], None]
AnyWork = TypeVar("AnyWork", bound=Work)


@dataclass(frozen=True)
class Target:
    """The first three are in terms of arv-mount's figures."""

    speedup: float | None = None
    cpu_share: float | None = None
    memory_share: float | None = None
    memory_mib: int | None = None
    seconds: float | None = None
    requests: int | None = None
    fetched: float | None = None
    # At least so many times as fast as another case.
    outruns: tuple[str, float] | None = None
    # At most so many times the time of another case.
    scaled: tuple[str, float] | None = None


@dataclass(frozen=True)
class Case:
    """Decorates a function that prepares, times its work with `run.timed`, and checks the result."""

    name: str
    title: str
    # "main" runs by default. A group is selected by its name.
    group: str = "wide"
    # The servers on which it runs, and its target on each.
    on: dict[Setup, Target] = field(default_factory=lambda: {Setup(): Target()})
    # Its target on a cluster given by --cluster. Without one it does not run there.
    cluster: Target | None = None
    # Whether arv-mount does the same work, for comparison.
    peer: bool = True

    def __call__(self, work: AnyWork) -> AnyWork:
        _REGISTERED.append((self, work))
        return work


_REGISTERED: list[tuple[Case, Work]] = []
OURS, STOCK = Setup(), Setup(stock=True)


def on_both(target: Target) -> dict[Setup, Target]:
    return {OURS: target, STOCK: target}


def all_cases() -> list[tuple[Case, Work]]:
    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"{cases.__name__}.{module.name}")
    return _REGISTERED
