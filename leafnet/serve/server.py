"""Listening for browsers."""

import ipaddress
import logging
import os
import secrets
import socket
from pathlib import Path

import psutil
import waitress

from leafnet.errors import LeafnetError
from leafnet.serve.app import create_app

LOOPBACK, EVERY_INTERFACE = "127.0.0.1", "0.0.0.0"


class Server:
    """A model's page, on this machine alone or, with `network`, for every device that is given its secret.

    Example:
        server = Server("runs/vines", port=0)  # Any free port.
        print(server.addresses[0])
        server.run()
    """

    def __init__(self, model: str | Path, port: int = 8000, network: bool = False, device: str | None = None) -> None:
        listener = _listen(EVERY_INTERFACE if network else LOOPBACK, port)  # First, as it fails sooner than a model.
        secret = secrets.token_urlsafe(16) if network else None
        try:
            app = create_app(model, secret, device)
        except BaseException:
            listener.close()
            raise
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # Uploads that wait their turn are no fault.
        self._server = waitress.create_server(
            app, sockets=[listener], max_request_body_size=app.config["MAX_CONTENT_LENGTH"], ident="leafnet"
        )
        hosts = [*_network_addresses(), LOOPBACK] if network else [LOOPBACK]
        key = f"?key={secret}" if secret else ""
        self.addresses = [f"http://{host}:{listener.getsockname()[1]}/{key}" for host in hosts]

    def run(self) -> None:
        """Answer until Ctrl+C."""
        self._server.run()

    def close(self) -> None:
        """Stop listening. Call it from another thread than the one that runs."""
        # The sockets belong to the thread that polls them, so it is asked to close them.
        self._server.trigger.pull_trigger(self._server.close)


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
    """This machine's IPv4 addresses that another device could reach."""
    found = [
        ipaddress.ip_address(each.address)
        for interface in psutil.net_if_addrs().values()
        for each in interface
        if each.family == socket.AF_INET
    ]
    usable = [address for address in found if not (address.is_loopback or address.is_link_local)]
    # Home and office routers mostly give out 192.168 addresses; the others are often a VPN's or a container's.
    return sorted(map(str, usable), key=lambda address: not address.startswith("192.168."))
