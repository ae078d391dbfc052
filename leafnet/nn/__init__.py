"""Plain PyTorch: backbones, networks, prototypes, losses and augmentation."""
