# A W&B sweep over PEL's settings on the data in ./data: `wandb sweep configs/sweeps/pel.yaml`, then `wandb agent ID`.
# It is judged on a share of the training images, never on the test split.
program: leafnet
method: bayes
metric: {name: val/accuracy, goal: maximize}
parameters:
  model.criterion.beta: {values: [4, 6, 8, 10]}
  model.criterion.t2: {values: [0.05, 0.2, 1.0]}
  model.optimizer.lr: {values: [0.001, 0.003, 0.01]}
command: ["${program}", fit, --config=pel.yaml, --config=wandb.yaml, --data.val_share=0.3, "${args}"]
