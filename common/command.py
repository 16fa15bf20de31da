"""Running a script: a mistake becomes one line and an exit status."""

import io
import os
import sys
from collections.abc import Callable

from .errors import Stopped, UserError, as_user_error
from .messages import as_typed, discard


def run_command(main: Callable[[list[str]], None]) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    # Or a child process would import a `socket.py` that lies in the working folder, as data.
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        with as_user_error():
            main(sys.argv[1:])
            sys.stdout.flush()
    except BrokenPipeError:  # as in `sample.py | head`
        discard(sys.stdout)
    except UserError as error:
        sys.exit(as_typed(f"error: {error}"))
    except Stopped as stop:
        sys.exit(stop.status)
    except KeyboardInterrupt:
        sys.exit(130)
