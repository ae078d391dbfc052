"""Reading from the Hugging Face Hub without waiting for a network that is not there."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, get_session


@contextmanager
def cached_if_unreachable() -> Iterator[None]:
    """Use only the hub's cache if the hub does not answer.

    The client retries for 23 s for each file that it has not cached, even one that the repository never had.
    """
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = was_offline or not _hub_answers()
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def _hub_answers() -> bool:
    try:
        get_session().head(constants.ENDPOINT, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:  # The client's HTTP library, and so its errors, depend on its version.
        return False
    return True
