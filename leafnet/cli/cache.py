"""`leafnet cache`."""

import argparse

from leafnet.cli.printing import printable, text_table


def cache(arguments: list[str]) -> None:
    description = "Show where the cache is and what it holds. All of it can be made again. LEAFNET_CACHE moves it."
    parser = argparse.ArgumentParser("leafnet cache", description=description)
    parser.add_argument("--clear", action="store_true", help="delete all that no running command is using")
    options = parser.parse_args(arguments)

    from leafnet.cache import PARTS, entries
    from leafnet.files import cache_folder

    sizes = dict.fromkeys(PARTS, 0)
    for entry in entries():
        if not (options.clear and entry.delete()):
            sizes[entry.part] += entry.size()
    print(printable(f"Cache: {cache_folder()}"))
    print(text_table([{"part": part, "MB": f"{size / 1e6:,.1f}"} for part, size in sizes.items()], indent="  "))
    if any(sizes.values()):
        print("What is left is in use." if options.clear else "To empty it: leafnet cache --clear")
