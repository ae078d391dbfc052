"""Everything about a model except its weights. It travels as JSON inside checkpoints and exported files."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from leafnet.decision.calibration import MIN_IMAGES, Calibration
from leafnet.errors import LeafnetError
from leafnet.migrations import FORMAT, migrate_card
from leafnet.preprocessing import Preprocessing
from leafnet.setups import SetUp
from leafnet.taxonomy import Taxonomy

MOST_SIGNED = 20_000  # A signature is most of a kilobyte, in every checkpoint.


@dataclass
class ModelCard:
    """What is needed to rebuild a model and to read its outputs.

    Attributes:
        network: The arguments that rebuild the architecture, and its `kind`.
        trained_hashes: The `copies.Fingerprints` of the images that it was trained on, in any run.
        data_fingerprint: The images, names and split of its run.
        trained_labels: For frozen prototypes, the classes whose means hold each image, by hash; none if unrecorded.
        held_out_hashes: For frozen prototypes, the fingerprints of the val and test images.
        training_views: For frozen prototypes, how many views of a leaf go into its class's mean.
        setup: For frozen prototypes on leaves that were found, the set-up of the training photos.
        finder_version: The version of the leaf finder that cut out its training leaves. None if it uses photos whole.
    """

    taxonomy: Taxonomy
    preprocessing: Preprocessing
    network: dict[str, Any]
    calibration: Calibration = field(default_factory=Calibration)
    trained_hashes: dict[str, str] = field(default_factory=dict)
    data_fingerprint: str = ""
    trained_labels: dict[str, list[str]] = field(default_factory=dict)
    held_out_hashes: dict[str, str] = field(default_factory=dict)
    training_views: int = 0
    setup: SetUp | None = None
    finder_version: int | None = None

    def note_training(self, photos: Mapping[str, str]) -> None:
        """Add to `trained_hashes`. Very many photos are remembered by their bytes alone."""
        self.trained_hashes = self.trained_hashes | dict(
            photos if len(photos) <= MOST_SIGNED else dict.fromkeys(photos, "")
        )

    def note_labels(self, labelled: Iterable[tuple[str, str]], held_out: Mapping[str, str]) -> None:
        """Record what enrolment needs to know: each new training image's hash and class, and the held-out images."""
        labels = defaultdict(set)
        for digest, name in labelled:
            labels[digest].add(name)
        self.trained_labels = self.trained_labels | {digest: sorted(names) for digest, names in labels.items()}
        held_out = self.held_out_hashes | dict(held_out)
        self.held_out_hashes = {digest: text for digest, text in held_out.items() if digest not in self.trained_labels}

    def without_images(self) -> ModelCard:
        """The card with no record of single images, for a model that is handed to others."""
        return replace(self, trained_hashes={}, trained_labels={}, held_out_hashes={})

    def to_json(self) -> str:
        return json.dumps(
            {
                "format": FORMAT,
                **vars(self),
                "taxonomy": self.taxonomy.to_dict(),
                "preprocessing": asdict(self.preprocessing),
                "calibration": asdict(self.calibration),
                "setup": self.setup and vars(self.setup),
            }
        )

    @classmethod
    def from_json(cls, text: str | bytes, source: object = "The model") -> ModelCard:
        fields = json.loads(text)
        migrate_card(fields, source)
        del fields["format"]
        return cls(
            taxonomy=Taxonomy(**fields.pop("taxonomy")),
            preprocessing=Preprocessing(**fields.pop("preprocessing")),
            calibration=Calibration(**fields.pop("calibration")),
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
        if self.calibration.is_fitted:
            return self.calibration.caveats
        remedy = "Add images" if self.network["kind"] == "prototypes" else "Use quick.yaml, or --data.val_share 0.2"
        return [
            f"This model is not calibrated: it had fewer than {MIN_IMAGES} held-out images. Its confidences are raw, "
            f"and it identifies nothing. {remedy}."
        ]
