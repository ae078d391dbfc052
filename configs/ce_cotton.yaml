# Cross-entropy, matched to pel_cotton.yaml
data:
  class_path: leafnet.Cotton80
