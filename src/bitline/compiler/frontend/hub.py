"""Files from the Hugging Face hub, which its client keeps in its own cache."""

from collections.abc import Sequence
from pathlib import Path

from bitline._base.extras import extra
from bitline._base.progress import report
from bitline.errors import BitlineError


def download(name: str, patterns: Sequence[str], advice: str) -> Path:
    """Fetch a model's files that match the patterns, and return their folder."""
    hub = extra("huggingface_hub", "llm")
    report(f"Fetching {name}")
    try:
        with extra("huggingface_hub.utils", "llm").disable_progress_bars():
            return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except (TypeError, AttributeError):  # a call that does not suit this version is Bitline's fault
        raise
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise BitlineError(f"cannot download hf:{name}: {cause}. {advice}") from None
