"""Child processes that never outlive their parent, even one killed with SIGKILL."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping


def start_child(
    module: str, descriptor: int, *arguments: str, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Run `module` with an inherited socket, whose descriptor is its first argument."""
    return subprocess.Popen(
        # -P keeps the working folder's modules from shadowing installed ones.
        [sys.executable, "-P", "-m", module, str(descriptor), *arguments],
        stdin=subprocess.PIPE,  # closes when the parent goes
        stdout=2,  # standard output is for results
        pass_fds=[descriptor],
        env={**os.environ, **environment},
        process_group=0,  # Ctrl-C is for the parent, which then stops its children
    )


def when_parent_leaves(action: Callable[[], object]) -> None:
    """In a child: run `action` once the parent has closed our standard input, or died."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        action()

    threading.Thread(target=watch, daemon=True).start()
