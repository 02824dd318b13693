"""Real flightx processes for the tests, and a TCP proxy that can count, cut, stall and throttle."""

import http.client
import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import closing, suppress

import pyarrow as pa
import pyarrow.flight as flight

BINARY = os.path.abspath(os.environ["FLIGHTX_BIN"])
# Only a hang should reach this, however slow the machine.
DEADLINE_SECONDS = 180


def eventually(probe, what, seconds=DEADLINE_SECONDS):
    """Returns the first true result of `probe`."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def execute(client, sql, options=None):
    """Runs one statement as plain Flight, and returns all of its rows."""
    options = options or flight.FlightCallOptions(timeout=DEADLINE_SECONDS)
    info = client.get_flight_info(flight.FlightDescriptor.for_command(sql), options)
    if sql.lstrip().upper().startswith("CREATE EXCHANGE") or not info.endpoints:
        return pa.table({})
    return client.do_get(info.endpoints[0].ticket, options).read_all()


class Node:
    """One `flightx serve` or `flightx worker`, from when it is ready."""

    def __init__(self, *args, env=None):
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("FLIGHTX_", "AWS_"))}
        self.process = subprocess.Popen(
            [BINARY, *map(str, args)],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=clean | (env or {}),
        )
        self.log = ""
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        self.url = self.logged(r"listening on (\S+)")
        self.port = int(self.url.rsplit(":", 1)[1])

    def _read_log(self):
        for line in self.process.stderr:
            self.log += line

    def logged(self, pattern):
        """Waits for a line of standard error, and returns the pattern's last group."""
        eventually(lambda: re.search(pattern, self.log) or not self._reader.is_alive(), pattern)
        found = re.search(pattern, self.log)
        assert found, f"the node ended without '{pattern}':\n{self.log}"
        return found[found.lastindex or 0]

    @property
    def ui(self):
        return self.logged(r"web UI on (\S+)").rstrip("/")

    def http(self, path, method="GET", headers=None):
        """The status, headers and text of an answer from the web UI's port."""
        connection = http.client.HTTPConnection(self.ui.split("//")[1], timeout=DEADLINE_SECONDS)
        with closing(connection):
            connection.request(method, path, headers=headers or {})
            answer = connection.getresponse()
            return answer.status, answer.headers, answer.read().decode()

    def api(self, path):
        status, _, text = self.http(path)
        assert status == 200, text
        return json.loads(text)

    def connect(self, **options):
        """A client with a connection, and so a SQL session, of its own."""
        own = [("grpc.use_local_subchannel_pool", 1), *options.pop("generic_options", [])]
        return flight.connect(self.url, generic_options=own, **options)

    def sql(self, *statements):
        """The rows of the last statement, as dictionaries."""
        with self.connect() as client:
            return [execute(client, sql) for sql in statements][-1].to_pylist()

    def status(self):
        with self.connect() as client:
            options = flight.FlightCallOptions(timeout=DEADLINE_SECONDS)
            return json.loads(next(client.do_action("status", options)).body.to_pybytes())

    def is_idle(self):
        status = self.status()
        return not any(status[key] for key in ["tasks", "buffered_bytes", "spilled_bytes"])

    def stop(self):
        self.process.kill()
        self.process.wait()
        self._reader.join()
        self.process.stderr.close()


class Cluster:
    """Starts nodes and proxies on loopback, and stops them all at the end of a `with`."""

    def __init__(self):
        self.started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for thing in reversed(self.started):
            thing.stop()

    def serve(self, *args, env=None):
        listen = [] if "--listen" in args else ["--listen", "127.0.0.1:0"]
        self.started.append(Node("serve", *listen, *args, env=env))
        return self.started[-1]

    def worker(self, coordinator, *args, env=None):
        """`coordinator` is a node, or a proxy in front of one."""
        self.started.append(Node("worker", "--join", coordinator.url, *args, env=env))
        return self.started[-1]

    def proxy(self, port):
        self.started.append(Proxy(port))
        return self.started[-1]

    def worker_behind_proxy(self, coordinator, *args):
        """A worker whose pages leave through a proxy. Its control stream does not."""
        port = free_port()
        proxy = self.proxy(port)
        listen = ["--listen", f"127.0.0.1:{port}", "--advertise", proxy.url]
        return self.worker(coordinator, *listen, *args), proxy


class Proxy:
    """Forwards a loopback port to another."""

    def __init__(self, port):
        self.bytes_to_server = self.bytes_from_server = self.connections = 0
        self.bytes_per_second = None
        # Cleared, it stalls every connection.
        self.flowing = threading.Event()
        self.flowing.set()
        self._target, self._sockets, self._lock = port, set(), threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"grpc://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target)) as to:
            for end in (client, to):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._sockets |= {client, to}
            back = threading.Thread(target=self._pump, args=(to, client, True), daemon=True)
            back.start()
            self._pump(client, to, False)
            back.join()
            with self._lock:
                self._sockets -= {client, to}

    def _pump(self, source, sink, from_server):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.flowing.wait()
                with self._lock:
                    self.bytes_from_server += len(data) * from_server
                    self.bytes_to_server += len(data) * (not from_server)
                if self.bytes_per_second:
                    time.sleep(len(data) / self.bytes_per_second)
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def cut(self):
        """Breaks every open connection, and returns how many there were. New ones are accepted."""
        with self._lock:
            for end in self._sockets:
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            return len(self._sockets) // 2

    def stop(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self.flowing.set()
