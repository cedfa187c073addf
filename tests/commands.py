"""Run the installed `pplflow` command as a user would."""

import os
import subprocess
import sys
from pathlib import Path

PPLFLOW = str(Path(sys.executable).with_name("pplflow"))


def pplflow(*arguments, cwd=None, **environment):
    return subprocess.run(
        [PPLFLOW, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
