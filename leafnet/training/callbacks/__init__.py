"""The callbacks that a LeafClassifier brings to a fit, and those that write a run folder."""
