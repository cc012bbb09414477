"""The cluster that a sweep starts on its machine. Only these tests' own clusters are contacted."""

import os
import signal
import socket
import ssl
import stat
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from clusters import PATIENCE_S, until

from bitline.sweep.cluster import connected


@pytest.fixture(scope="module")
def client():
    with connected(None, 1, 1) as client:
        yield client


def addresses(client):
    """Those of the scheduler, the worker and its nanny."""
    ((worker, details),) = client.scheduler_info()["workers"].items()
    return [urlsplit(address) for address in (client.scheduler.address, worker, details["nanny"])]


def answer(address, context):
    """What the server sends first: its greeting, if it accepts the connection."""
    with (
        socket.create_connection((address.hostname, address.port), PATIENCE_S) as plain,
        context.wrap_socket(plain) as secure,
    ):
        return secure.recv(8)


def test_every_port_asks_for_the_cluster_s_certificate(client):
    from distributed import Security

    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    another_sweep = Security.temporary().get_connection_args("client")["ssl_context"]
    for address in addresses(client):
        assert (address.scheme, address.hostname) == ("tls", "127.0.0.1")
        assert answer(address, client.security.get_connection_args("client")["ssl_context"])
        for context in anonymous, another_sweep:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            try:
                received = answer(address, context)
            except (ssl.SSLError, ConnectionError):
                received = b""
            assert received == b""


def test_no_other_port_is_open(client):
    import psutil

    (worker_id,) = client.run(os.getpid).values()
    ours = {address.port for address in addresses(client)}
    sockets = (s for pid in (None, worker_id) for s in psutil.Process(pid).net_connections())
    assert {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN} == ours


def test_the_key_and_the_worker_s_folder_are_private(client):
    import psutil

    (worker_id,) = client.run(os.getpid).values()
    (folder,) = map(Path, client.run(lambda dask_worker: dask_worker.local_directory).values())
    root = next(parent for parent in folder.parents if parent.name.startswith("bitline-"))
    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    worker = psutil.Process(worker_id)
    texts = [*worker.cmdline(), *worker.environ().values()]
    texts += [path.read_text() for path in root.rglob("*") if path.is_file()]
    line_of_the_key = client.security.tls_worker_key.splitlines()[2]
    assert not any(line_of_the_key in text for text in texts)


def test_a_worker_outlives_ctrl_c_and_so_does_its_successor(client):
    for _ in range(2):
        (worker_id,) = client.run(os.getpid).values()
        os.kill(worker_id, signal.SIGINT)
        assert client.submit(os.getpid, pure=False).result(PATIENCE_S) == worker_id
        client.restart()


@pytest.mark.long
def test_ctrl_c_while_the_workers_start_ends_the_sweep(sweep):
    import psutil

    def workers():
        children = psutil.Process(child.pid).children()
        return [process for process in children if "spawn_main" in " ".join(process.cmdline())]

    head = 'model = "m.onnx"\nchip = "chip.toml"\ncalib = "data.npz"\n'
    Path("in/study.toml").write_text(head + "[grid]\nmatrix.arrays = [8, 16]\n")
    words = sys.executable, "-m", "bitline", "sweep", "in/study.toml", "-o", "out"
    # A terminal signals the whole process group, and a runner of tests may ignore the signal.
    terminal = {
        "process_group": 0,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **terminal) as child:
        started = until(workers)
        os.killpg(child.pid, signal.SIGINT)
        errors = child.communicate(timeout=PATIENCE_S)[1]
    assert child.returncode == 130 and "Traceback" not in errors, errors
    assert not any(process.is_running() for process in started)
    assert not list(Path("out/points").iterdir())
