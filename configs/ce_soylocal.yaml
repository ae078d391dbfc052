# Cross-entropy, matched to pel_soylocal.yaml
data:
  class_path: leafnet.SoyLocal
