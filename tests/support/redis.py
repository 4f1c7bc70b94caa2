"""A real redis-server on loopback, which a test can stop, start, freeze, fill or fail over."""

import select
import shutil
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


class RedisServer:
    def __init__(self, folder):
        self._folder = folder
        self._process = None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def client(self):
        import redis

        return redis.Redis.from_url(self.url, protocol=2)

    def start(self):
        """It comes back with what was last saved, if anything."""
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", self._folder]
        self._process = subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while not self._answers():
            assert self._process.poll() is None and time.monotonic() < deadline, "redis-server didn't start"
            time.sleep(0.01)
        Path(self._folder, "dump.rdb").unlink(missing_ok=True)

    def save(self):
        with self.client() as client:
            client.save()

    def stop(self, *, save=False):
        if self._process is None:
            return
        if save:
            self.save()
        self._process.kill()
        self._process.wait()
        self._process = None

    @contextmanager
    def frozen(self):
        """It takes connections and answers nothing, as behind a broken network."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def full(self, policy="noeviction"):
        """It is at `maxmemory`, and evicting what has an expiry doesn't help."""
        with self.client() as client:
            client.config_set("maxmemory-policy", policy, "maxmemory", 1)
            try:
                yield
            finally:
                client.config_set("maxmemory", 0)

    def _answers(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=1) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(64).startswith(b"+PONG")
        except OSError:
            return False


@contextmanager
def redis_server():
    pytest.importorskip("redis", reason="needs the redis extra")
    if shutil.which("redis-server") is None:
        pytest.skip("needs redis-server")
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(folder)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@contextmanager
def primary_address(first):
    """One address for the current primary, as a managed Redis has. Set `.primary` to fail over.

    As with DNS, only new connections follow the change.
    """

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", address.primary.port)) as redis, suppress(OSError):
                other = {self.request: redis, redis: self.request}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as address:
        address.daemon_threads, address.primary = True, first
        address.url = f"redis://127.0.0.1:{address.server_address[1]}/0"
        threading.Thread(target=address.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield address
        finally:
            address.shutdown()


def replica_app(tokenizer, upstream, redis=None, *, api_keys=None, admin_key=None, **settings):
    """The server as an app on a scripted upstream, with a Redis or without."""
    from thinkroute.router.engines import Model, UpstreamEngine
    from thinkroute.router.server import Settings, create_app
    from thinkroute.router.stores.redis import RedisStore

    return create_app(
        Model(tokenizer, UpstreamEngine(upstream.url), dialect="qwen3"),
        store=redis and RedisStore(redis.url),
        api_keys=api_keys or {},
        admin_key=admin_key,
        settings=Settings(**settings),
    )
