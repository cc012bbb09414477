"""Running a framework's own ONNX exporter, which is chatty and fails in many ways."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from bitline._base.extras import install_hint
from bitline.errors import BitlineError

_REASON_CHARACTERS = 600


@contextmanager
def exporting(what: str, extra: str) -> Iterator[None]:
    """Silence an exporter, and turn its failures into a BitlineError that names the cause.

    `extra` is the one of Bitline's extras that installs the framework.
    """
    muted = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    except BitlineError:
        raise
    except ModuleNotFoundError as error:
        raise BitlineError(
            f"reading {what} needs {error.name or error}: {install_hint(extra)}"
        ) from error
    except Exception as error:
        root: BaseException = error
        while root.__cause__:  # the outer ones only ask for a bug report
            root = root.__cause__
        reason = re.sub(r"\x1b\[[0-9;]*m", "", str(root)).strip()[:_REASON_CHARACTERS]
        raise BitlineError(f"cannot export {what}: {type(root).__name__}: {reason}") from error
    finally:
        logging.disable(muted)
