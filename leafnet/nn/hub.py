"""Reading from the Hugging Face Hub without waiting for a network that is not there."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, get_session

LONGEST_WAIT = 24 * 60 * 60  # The client raises OverflowError for a timeout of over 24 days, given to mean "never".


@contextmanager
def reading_hub(tries_several_files: bool) -> Iterator[None]:
    """With `tries_several_files`, use only the hub's cache if the hub does not answer.

    The client retries for 23 s for each file that it has not cached, even one that the repository never had.
    """
    was_offline, timeout = constants.HF_HUB_OFFLINE, constants.HF_HUB_ETAG_TIMEOUT
    constants.HF_HUB_ETAG_TIMEOUT = min(timeout, LONGEST_WAIT)
    constants.HF_HUB_OFFLINE = was_offline or (tries_several_files and not _hub_answers())
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE, constants.HF_HUB_ETAG_TIMEOUT = was_offline, timeout


def _hub_answers() -> bool:
    try:
        get_session().head(constants.ENDPOINT, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:  # The client's HTTP library, and so its errors, depend on its version.
        return False
    return True
