# Cross-entropy, matched to pel_soygene.yaml
data:
  class_path: leafnet.SoyGene
trainer:
  max_epochs: 200
