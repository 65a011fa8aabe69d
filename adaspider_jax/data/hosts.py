"""Agreement between the processes that share a mesh.

Every host runs the same programs in the same order, or all of them hang. Whatever
one host alone can know, such as its clock, its errors or a Ctrl-C, goes through here.
"""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adaspider_jax._compat import no_mesh
from adaspider_jax._interrupts import on_ctrl_c

_MESSAGE_BYTES = 4096
_ERROR_CHARACTERS = 300  # JSON may spend twelve bytes on one.


class Hosts:
    """The processes that own the devices of `mesh`. Alone, nothing is sent."""

    def __init__(self, mesh: jax.sharding.Mesh | None = None) -> None:
        devices: Any = [] if mesh is None else mesh.devices.flat
        owners = {device.process_index for device in devices}
        self.several = bool(owners) and owners != {jax.process_index()}
        if self.several and len(owners) != jax.process_count():
            raise ValueError(
                f"The mesh holds devices of {len(owners)} of {jax.process_count()} "
                "processes. Build it from jax.devices(), or from jax.local_devices()."
            )
        self.index = jax.process_index() if self.several else 0
        self._interrupted = False

    def gather(self, arrays: Any) -> Any:
        """Each host's `arrays`, stacked along a new first axis."""
        if not self.several:
            return jax.tree.map(lambda x: np.asarray(x)[None], arrays)
        from jax.experimental import multihost_utils

        with no_mesh():
            return multihost_utils.process_allgather(arrays)

    def share(self, task: Callable[[], Any]) -> list[Any]:
        """Each host's short, JSON-like result of `task`. If one raises, all do."""
        if not self.several:
            return [task()]
        report: dict[str, Any] = {}
        failure = None
        try:
            report["result"] = task()
        except KeyboardInterrupt:
            self._interrupted = True
        except Exception as error:
            failure = error
            report["error"] = f"{type(error).__name__}: {error}"[:_ERROR_CHARACTERS]
        report["interrupted"] = self._interrupted
        message = json.dumps(report).encode().ljust(_MESSAGE_BYTES)
        messages = self.gather(np.frombuffer(message, np.uint8))
        reports = [json.loads(row.tobytes()) for row in messages]
        if failure:
            raise failure
        for index, report in enumerate(reports):
            if "error" in report:
                raise RuntimeError(f"Process {index} failed with {report['error']}")
        if any(report["interrupted"] for report in reports):
            self._interrupted = False
            raise KeyboardInterrupt
        return [report["result"] for report in reports]

    def attempt(self, task: Callable[[], Any]) -> Any:
        """This host's result of `task`, of any kind. If one host raises, all do."""
        results = []
        self.share(lambda: results.append(task()))
        return results[0]

    def seconds_since(self, began: float) -> float:
        """The time since `began` on the slowest host, so that all cut their work alike."""
        return max(self.share(lambda: time.perf_counter() - began))

    def require_same(self, describe: Callable[[], dict[str, Any]]) -> None:
        """Refuses a call in which the hosts differ on any entry of `describe()`."""
        if not self.several:
            return
        first, *others = self.share(describe)
        for name, value in first.items():
            if any(other[name] != value for other in others):
                raise ValueError(
                    f"The processes differ in {name}. Each passes its own rows, and all "
                    "else must be the same on all of them."
                )

    def sharing_interrupts(self) -> contextlib.AbstractContextManager[None]:
        """Holds a Ctrl-C until the next `share`, which raises it on every host."""

        def hold() -> None:
            self._interrupted = True

        return on_ctrl_c(hold) if self.several else contextlib.nullcontext()
