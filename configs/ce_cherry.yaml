# Cross-entropy, matched to pel_cherry.yaml
data:
  class_path: leafnet.SweetCherry
