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
import yaml

from tests.support.commands import ROOT
from tests.support.server import eventually


class RedisServer:
    def __init__(self, folder, options):
        self._options = options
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
        options = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self._folder]
        command = map(str, ["redis-server", *self._options, *options])
        self._process = subprocess.Popen(list(command), stdout=subprocess.DEVNULL)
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
                return connection.recv(64).startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False


@contextmanager
def redis_server(*options):
    """Without `options`, it keeps nothing on disk."""
    pytest.importorskip("redis", reason="needs the redis extra")
    if shutil.which("redis-server") is None:
        pytest.skip("needs redis-server")
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(folder, options or ("--save", ""))
        try:
            server.start()
            yield server
        finally:
            server.stop()


def deployed_options():
    """Those that deploy/ gives Redis. A replica of it starts to copy at once."""
    compose = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
    return *compose["services"]["redis"]["command"][1:], "--repl-diskless-sync-delay", 0


def follow(replica, primary):
    """Make one server a replica of another, and wait until it has all."""
    with replica.client() as client:
        client.replicaof("127.0.0.1", primary.port)
        eventually(lambda: client.info("replication")["master_link_status"] == "up", 60)


@contextmanager
def sentinel_for(primary, *lines):
    """A Sentinel that knows the primary as `main`."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"sentinel monitor main 127.0.0.1 {primary.port} 1", *lines]
        (path := Path(folder, "sentinel.conf")).write_text("\n".join(settings))
        with redis_server(path, "--sentinel") as sentinel:
            yield sentinel


@contextmanager
def link_to(first):
    """A network link to the current primary, which a test can break.

    Set `.primary` to fail over: as with DNS, only new connections follow. `.delay` is the seconds that data
    takes each way, and `.cut` breaks every connection.
    """

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", link.primary.port)) as redis:
                other = {self.request: redis, redis: self.request}
                while not link.cut:
                    for ready in select.select(list(other), [], [], 0.05)[0]:
                        data = ready.recv(1 << 20)
                        time.sleep(link.delay)
                        if link.cut or not data:
                            return
                        other[ready].sendall(data)

    class Listener(socketserver.ThreadingTCPServer):
        daemon_threads, block_on_close, request_queue_size = True, False, 128

    with Listener(("127.0.0.1", 0), Relay) as link:
        link.primary, link.delay, link.cut = first, 0, False
        link.url = f"redis://127.0.0.1:{link.server_address[1]}/0"
        threading.Thread(target=link.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield link
        finally:
            link.shutdown()


def replica_app(tokenizer, upstream, redis=None, *, lease=6, api_keys=None, admin_key=None, **settings):
    """The server as an app on a scripted upstream, with a Redis or without."""
    from thinkroute.router.engines import Model, UpstreamEngine
    from thinkroute.router.server import Settings, create_app
    from thinkroute.router.stores.redis import RedisStore

    return create_app(
        Model(tokenizer, UpstreamEngine(upstream.url), dialect="qwen3"),
        store=redis and RedisStore(redis.url, lease=lease),
        api_keys=api_keys or {},
        admin_key=admin_key,
        settings=Settings(**settings),
    )
