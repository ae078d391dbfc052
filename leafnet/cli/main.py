"""The dispatcher. It imports a command only to run it, so that help is instant and `predict` can do without torch."""

import io
import sys
from importlib import import_module

from leafnet.cli.allocator import collect_garbage_seldom, keep_freed_memory
from leafnet.cli.imports import import_own, take_option
from leafnet.errors import LeafnetError

# name: (module, function, what it does)
COMMANDS = {
    "demo": ("fitting", "demo", "fit synthetic leaves, or a folder of your own, and write a report"),
    "fit": ("fitting", "fit", "make a model from a folder of photos, or train by any recipe"),
    "repeat": ("repeat", "repeat", "fit over seeds, splits or a grid of options, then compare them"),
    "validate": ("fitting", "validate", "score a run's validation images"),
    "test": ("fitting", "test", "score a model on its test images, or on other photos"),
    "predict": ("models", "predict", "name the plants in images, folders or tables"),
    "verify": ("models", "verify", "check that each plant is what its tag says"),
    "synonyms": ("reports", "synonyms", "list the classes that cannot be told apart, and the odd plants"),
    "serve": ("serve", "serve", "name plants and check tags on a web page"),
    "leaves": ("leaves", "leaves", "find, crop and measure the leaves in photos"),
    "enroll": ("models", "enroll", "add classes or photos to a model without retraining"),
    "export": ("models", "export", "write a model as one ONNX file"),
    "inspect": ("reports", "inspect", "look for faults in a data set"),
    "report": ("reports", "report", "write a page about a run, a test or an enrolled model"),
    "compare": ("compare", "compare", "make a table of methods by data sets, with paired intervals"),
    "recipes": ("reports", "recipes", "list the shipped recipes"),
    "cache": ("cache", "cache", "show where the cache is, or empty it"),
}


def usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, (_, _, summary) in COMMANDS.items())
    return (
        f"usage: leafnet COMMAND [options]\n\nName a plant from pictures of its leaves.\n\n{commands}\n\n"
        "Start with `leafnet fit DIR`, which follows the recipe quick.yaml.\n"
        "`leafnet COMMAND --help` gives a command's options. For a model with a\n"
        "backbone of your own, add `--import MODULE` to any command."
    )


def main(arguments: list[str] | None = None) -> int:
    """Run one command, and return its exit status. `sys.argv` is left whole, since DDP launches it again."""
    if arguments is None:  # The process is leafnet's own.
        arguments = sys.argv[1:]
        collect_garbage_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name must not crash a console that cannot show it.
    if not arguments or arguments[0] in ("-h", "--help"):
        print(usage())
        return 0
    if arguments[0] == "--version":
        from importlib.metadata import version

        print("leafnet", version("leafnet"))
        return 0
    if arguments[0] not in COMMANDS:
        print(f"leafnet: there is no command '{arguments[0]}'. Choose from: {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    module, function, _ = COMMANDS[arguments[0]]
    keep_freed_memory()
    try:
        own_modules, options = take_option(arguments[1:], "--import")
        if function == "repeat":  # Its fits are other processes, so it passes the flag on.
            own_modules, options = [], arguments[1:]
        for name in own_modules:
            import_own(name)
        return getattr(import_module(f"leafnet.cli.{module}"), function)(options) or 0
    except LeafnetError as error:
        print(f"leafnet: {error}", file=sys.stderr)
    except BrokenPipeError:
        sys.stdout = io.StringIO()  # The reader, such as `head`, has left; there is nothing more to flush.
    except OSError as error:
        print(f"leafnet: {error}. Check the path, its permissions and the free space.", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1
