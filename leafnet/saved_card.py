"""A checkpoint's model card, read without its weights and without importing torch."""

import zipfile
from pathlib import Path

from leafnet.card import ModelCard

CARD_START = b'{"format": '


def saved_card(file: Path) -> ModelCard | None:
    """None if `file` is not a readable leafnet checkpoint.

    A checkpoint is a zip archive with a member for each tensor, and one of the tensors holds the card's JSON.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    if member.read(len(CARD_START)) == CARD_START:
                        return ModelCard.from_json(CARD_START + member.read(), file)
    except OSError, zipfile.BadZipFile, ValueError:
        pass
    return None
