import contextlib
import io
import shutil

import pytest

from bitline.cli.main import main


@pytest.fixture(scope="module")
def browser(unavailable):
    """One for a whole file. It lasts no longer, since Playwright keeps an event loop running."""
    if not shutil.which("chromium"):
        unavailable("needs chromium")
    from browsers import chromium

    with chromium() as opened:
        yield opened


@pytest.fixture
def visit(browser):
    """Opens pages, none of which may log an error, run a name as a script or ask for a file."""
    from browsers import opened

    visits = []

    def open_page(*where, **device):
        visits.append(opened(browser, *where, **device))
        visits[-1][0].set_default_timeout(20_000)
        return visits[-1][0]

    yield open_page
    for page, troubles in visits:
        page.close()
        assert troubles == []


@pytest.fixture(scope="session")
def command():
    """Runs a command in a folder, and returns what it prints."""

    def run(folder, *words):
        out = io.StringIO()
        with (
            contextlib.chdir(folder),
            contextlib.redirect_stdout(out),
            pytest.raises(SystemExit) as exit,
        ):
            main([*words[0].split(), *words[1:]])
        assert exit.value.code == 0
        return out.getvalue()

    return run
