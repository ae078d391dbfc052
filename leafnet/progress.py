"""One look for every progress bar outside the training loop."""

import os
import sys
from collections.abc import Iterable

from tqdm import tqdm


def progress[Item](
    items: Iterable[Item], description: str, total: int | None = None, unit: str = "image"
) -> Iterable[Item]:
    """Show a bar with the time left once work has lasted two seconds; a log file gets a line every 30."""
    return tqdm(
        items,
        desc=description,
        total=total,
        unit=unit,
        delay=2,
        leave=False,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        disable=os.environ.get("LOCAL_RANK", "0") != "0",
    )
