"""Listening for browsers."""

import ipaddress
import logging
import os
import secrets
import socket
from pathlib import Path
from typing import Any

import psutil
import waitress
from waitress import wasyncore

from leafnet.errors import LeafnetError
from leafnet.serve.app import create_app

LOOPBACK, EVERY_INTERFACE = "127.0.0.1", "0.0.0.0"
ELSEWHERE = "192.0.2.1"  # It is reserved for examples, so only the default route leads there.
THREADS = 16  # An upload that waits for its lane holds one.


class Server:
    """A model's page, on this machine alone or, with `network`, for every device that is given its secret.

    Example:
        server = Server("runs/vines", port=0)  # Any free port.
        print(server.addresses[0])
        server.run()
    """

    def __init__(
        self,
        model: str | Path,
        port: int = 8000,
        network: bool = False,
        device: str | None = None,
        save: str | Path | None = None,
    ) -> None:
        listener = _listen(EVERY_INTERFACE if network else LOOPBACK, port)  # First, as it fails sooner than a model.
        secret = secrets.token_urlsafe(16) if network else None
        try:
            self.app = create_app(model, secret, device, save=save)
        except BaseException:
            listener.close()
            raise
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # Uploads that wait their turn are no fault.
        self._sockets: dict[int, Any] = {}
        self._server = waitress.create_server(
            self.app,
            map=self._sockets,
            sockets=[listener],
            threads=THREADS,
            max_request_body_size=self.app.config["MAX_CONTENT_LENGTH"],
            ident="leafnet",
        )
        hosts = [*_network_addresses(), LOOPBACK] if network else [LOOPBACK]
        key = f"?key={secret}" if secret else ""
        self.addresses = [f"http://{host}:{listener.getsockname()[1]}/{key}" for host in hosts]

    def run(self) -> None:
        """Answer until Ctrl+C."""
        self._server.run()

    def close(self) -> None:
        """Stop listening, and drop every connection. Call it from another thread than the one that runs."""
        self._server.task_dispatcher.shutdown()
        # The sockets belong to the thread that polls them, so it is asked to close them.
        self._server.trigger.pull_trigger(lambda: wasyncore.close_all(self._sockets))


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise LeafnetError(f"--port is {port}; it must be from 0 to 65535.")
    try:
        return socket.create_server((host, port))
    except OSError as error:
        raise LeafnetError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Another program may have it. "
            "Give another, as in --port 8001, or --port 0 for any free one."
        ) from error


def _network_addresses() -> list[str]:
    """This machine's IPv4 addresses that another device could reach. That of the default route is first."""
    found = [
        ipaddress.ip_address(each.address)
        for interface in psutil.net_if_addrs().values()
        for each in interface
        if each.family == socket.AF_INET
    ]
    usable = [address for address in found if not (address.is_loopback or address.is_link_local)]
    default = _address_toward(ELSEWHERE)
    return sorted(map(str, usable), key=lambda address: address != default)


def _address_toward(host: str) -> str | None:
    """The address that this machine would send from, or None with no route. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))
        except OSError:
            return None
        return str(probe.getsockname()[0])
