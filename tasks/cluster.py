"""Score on a Dask cluster: each Dask worker lends one device, and needs no Prefect API.

It keeps the model in a worker process of its own, as a single host does. So a crash in torch
costs no Dask worker, and Dask never takes the weights for memory to be freed.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from pplflow.config.errors import PplflowError
from pplflow.tasks import host
from pplflow.tasks.host import SetupError
from pplflow.tasks.ingest import library_versions
from pplflow.tasks.workers import POLL_SECONDS, Progress, Result, Workers, WorkersError

if TYPE_CHECKING:
    from distributed import Client

_ON_DEVICE = (host.device_of, host.score_shard)
_CONNECT_SECONDS = 15
_one_at_a_time = threading.Lock()
log = logging.getLogger(__name__)


class Cluster(Workers):
    """Sends what needs a device to the cluster. Tokenizing stays here, beside the tokenizer."""

    def __init__(self, address: str, device: str) -> None:
        super().__init__(["cpu"])
        self._address = address
        self._device = device
        self._client: Client | None = None
        self._connecting = threading.Lock()
        self._was_empty = False

    def scoring_width(self) -> int:
        """Asked anew for each shard, so workers may join and leave."""
        return max(self._worker_count(), 1)

    def warm_up(self) -> None:
        is_empty = not self._worker_count()
        if is_empty and not self._was_empty:
            log.warning("the cluster at %s has no worker yet: waiting for one", self._address)
        self._was_empty = is_empty

    def call(
        self,
        function: Callable[..., Result],
        *arguments: Any,
        on_progress: Progress | None = None,
        stop: threading.Event | None = None,
    ) -> Result:
        if function not in _ON_DEVICE:
            return super().call(function, *arguments, on_progress=on_progress, stop=stop)
        self.warm_up()
        request = (self._device, _releases(), function, arguments)
        try:
            # As one opaque value: Dask would look inside containers for tasks of its own.
            future = self._connected().submit(partial(_serve, *request), pure=False)
            finished = threading.Event()
            future.add_done_callback(lambda _: finished.set())
            try:
                # Not `result(timeout)`, which may time out halfway through fetching the value.
                while not future.done():
                    self._raise_if_stopped(stop)
                    finished.wait(POLL_SECONDS)
                value, tokens = future.result()
            finally:
                future.release()
        except PplflowError:
            raise
        except Exception as error:  # the function's own errors all arrive as PplflowError
            raise self._lost(error) from error
        if on_progress:
            on_progress(tokens)
        return value  # type: ignore[no-any-return]

    def close(self) -> None:
        super().close()
        if self._client is not None:
            with suppress(TimeoutError):
                self._client.close(timeout=2)

    def _connected(self) -> "Client":
        with self._connecting:
            if self._client is None:
                try:
                    from distributed import Client
                except ImportError:
                    raise SetupError("a cluster needs Dask: install 'pplflow[cluster]'") from None
                # Its own lines would bury the one that says what went wrong.
                for name in ("distributed", "distributed.client"):
                    logging.getLogger(name).setLevel(logging.CRITICAL)
                try:
                    self._client = Client(
                        self._address, timeout=_CONNECT_SECONDS, set_as_default=False
                    )
                except (OSError, ValueError, TypeError) as error:
                    raise WorkersError(
                        f"cannot reach a Dask scheduler at {self._address}: {error}"
                    ) from error
            return self._client

    def _worker_count(self) -> int:
        client = self._connected()
        try:
            return len(client.nthreads())
        except Exception as error:
            raise self._lost(error) from error

    def _lost(self, error: BaseException) -> WorkersError:
        return WorkersError(
            f"the cluster at {self._address} failed: {type(error).__name__}: {error}"
        )


def _releases() -> dict[str, str]:
    """Without the build's label: a host with no GPU may have torch's `+cpu` build."""
    return {name: version.partition("+")[0] for name, version in library_versions().items()}


def _serve(
    device: str, releases: dict[str, str], function: Callable[..., Any], arguments: tuple[Any, ...]
) -> tuple[Any, int]:
    """On a Dask worker: the function's result, and how many tokens it scored."""
    for name, release in _releases().items():
        if release != releases[name]:
            raise WorkersError(
                f"a cluster worker has {name} {release}, and this host {releases[name]}: "
                "install the same on both"
            )
    progress: list[int] = []
    with _one_at_a_time:  # even if the Dask worker has several threads
        value = _own_worker(device).call(function, *arguments, on_progress=progress.append)
    return value, sum(progress)


@cache
def _own_worker(device: str) -> Workers:
    return Workers([device])
