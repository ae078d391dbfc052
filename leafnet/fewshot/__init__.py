"""The frozen method: whitened prototypes on pretrained features. It needs no Lightning."""
