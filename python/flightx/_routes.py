"""Where to read an endpoint: at its worker if that can be reached, and else at the coordinator.

The coordinator relays any ticket, so its answer is the one that counts. A worker that has failed is
left alone for a while, or each of its partitions would wait for the same timeout.
"""

import time
from dataclasses import replace

from ._flight import Address, Endpoint

_AVOID_SECONDS = 60
_failed_at: dict[str, float] = {}


def home_of(endpoint: Endpoint, coordinator: Address) -> Address | None:
    """The worker to try first, if there is one."""
    home = endpoint.home
    if home is None or time.monotonic() < _failed_at.get(home, float("-inf")) + _AVOID_SECONDS:
        return None
    return replace(coordinator, url=home)


def avoid(home: Address) -> None:
    _failed_at[home.url] = time.monotonic()
