"""Everything about a model except its weights. It travels as JSON inside checkpoints and exported files."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from leafnet.calibration import MIN_IMAGES, Calibration
from leafnet.errors import LeafnetError
from leafnet.migrations import FORMAT, migrate_card
from leafnet.preprocessing import Preprocessing
from leafnet.setups import SetUp
from leafnet.taxonomy import Taxonomy


@dataclass
class ModelCard:
    """What is needed to rebuild a model and to read its outputs.

    Attributes:
        network: The arguments that rebuild the architecture, and its `kind`.
        trained_hashes: The content hashes of the images that it was trained on.
        data_fingerprint: The images, names and split of its run.
        trained_labels: For frozen prototypes, the classes whose means hold each image, by hash. Empty before format 3.
        held_out_hashes: For frozen prototypes, the hashes of the val and test images. Empty before format 3.
        trained_signatures: What recognises a training image that was saved again, from `copies.packed`.
        training_views: For frozen prototypes, how many views of a leaf go into its class's mean. 0 before format 3.
        setup: For frozen prototypes on leaves that were found, the set-up of the training photos.
        finder_version: The version of the leaf finder that cut out its training leaves. None if it uses photos whole.
    """

    taxonomy: Taxonomy
    preprocessing: Preprocessing
    network: dict[str, Any]
    calibration: Calibration | None = None
    trained_hashes: list[str] = field(default_factory=list)
    data_fingerprint: str = ""
    trained_labels: dict[str, list[str]] = field(default_factory=dict)
    held_out_hashes: list[str] = field(default_factory=list)
    trained_signatures: str = ""
    training_views: int = 0
    setup: SetUp | None = None
    finder_version: int | None = None

    def note_images(self, rows: Iterable[Mapping[str, str]]) -> None:
        """Record what enrolment needs to know, from rows with a `hash`, a `label` and a `split`, as in split.csv."""
        labels: dict[str, set[str]] = {}
        held_out = list(self.held_out_hashes)
        for row in rows:
            if row["split"] == "train":
                labels.setdefault(row["hash"], set()).add(row["label"])
            else:
                held_out.append(row["hash"])
        self.trained_labels = self.trained_labels | {digest: sorted(names) for digest, names in labels.items()}
        self.held_out_hashes = [digest for digest in dict.fromkeys(held_out) if digest not in self.trained_labels]

    def without_images(self) -> "ModelCard":
        """The card with no record of single images, for a model that is handed to others."""
        return replace(self, trained_hashes=[], trained_labels={}, held_out_hashes=[], trained_signatures="")

    def to_json(self) -> str:
        return json.dumps(
            {
                "format": FORMAT,
                **vars(self),
                "taxonomy": self.taxonomy.to_dict(),
                "preprocessing": asdict(self.preprocessing),
                "calibration": self.calibration and asdict(self.calibration),
                "setup": self.setup and vars(self.setup),
            }
        )

    @classmethod
    def from_json(cls, text: str | bytes, source: object = "The model") -> "ModelCard":
        fields = json.loads(text)
        migrate_card(fields, source)
        return cls(
            taxonomy=Taxonomy(**fields.pop("taxonomy")),
            preprocessing=Preprocessing(**fields.pop("preprocessing")),
            calibration=Calibration(**found) if (found := fields.pop("calibration")) else None,
            setup=SetUp(**found) if (found := fields.pop("setup")) else None,
            **fields,
        )

    def check_preprocessing(self, given: Preprocessing) -> None:
        if given != self.preprocessing:
            raise LeafnetError(
                f"The model takes {self.preprocessing}, but the data gives {given}. "
                "Give the DataModule the model's image_size, framing, crop_share and find_leaves."
            )

    def trust_notes(self) -> list[str]:
        """What someone who relies on this model's confidences should be told."""
        if self.calibration:
            return self.calibration.caveats
        remedy = "Add images" if self.network["kind"] == "prototypes" else "Use quick.yaml, or --data.val_share 0.2"
        return [
            f"This model is not calibrated: it had fewer than {MIN_IMAGES} held-out images. Its confidences are raw, "
            f"and every verdict is 'uncertain'. {remedy}."
        ]
