"""`leafnet serve`."""

import argparse
import sys
from importlib.util import find_spec

from leafnet.cli.allocator import return_freed_memory, share_one_heap
from leafnet.errors import LeafnetError

EXTRA = ("flask", "waitress", "psutil", "segno")


def serve(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "leafnet serve", description="Name plants and check tags on a web page. It needs no internet."
    )
    parser.add_argument("model", help="a run folder, a checkpoint or an exported .onnx file")
    parser.add_argument("--port", type=int, default=8000, help="8000 by default; 0 takes any free one")
    parser.add_argument(
        "--network", action="store_true", help="let phones on the same network in, by an address with a secret key"
    )
    parser.add_argument(
        "--save", metavar="DIR", help="keep the plants whose names a person confirms, as a collection for leafnet fit"
    )
    parser.add_argument("--device", help="a torch device; by default, a GPU if there is one")
    options = parser.parse_args(arguments)
    if not all(map(find_spec, EXTRA)):
        raise LeafnetError('The web page is not installed. In leafnet\'s own folder, run: pip install ".[serve]"')

    import segno

    from leafnet.serve.server import Server

    share_one_heap()
    server = Server(options.model, options.port, options.network, options.device, options.save)
    server.app.teardown_request(lambda error: return_freed_memory())
    print("Open this address in a browser:", *server.addresses, sep="\n  ")
    if options.network:
        if sys.stdout.isatty():
            print("Or point a phone's camera at this code:")
            segno.make_qr(server.addresses[0]).terminal(compact=True)
        print("Anyone on this network who has that address can use the page. The connection is not encrypted.")
    if options.save:
        print(f"The plants that you name are saved in {options.save}. Give it to leafnet fit with your other photos.")
    print("Press Ctrl+C to stop.", flush=True)
    server.run()
