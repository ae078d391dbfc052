# Cross-entropy, matched to pel_soyageing.yaml
data:
  class_path: leafnet.SoyAgeing
