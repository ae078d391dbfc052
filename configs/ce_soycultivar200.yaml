# Cross-entropy, matched to pel_soycultivar200.yaml
data:
  class_path: leafnet.SoyCultivar200
