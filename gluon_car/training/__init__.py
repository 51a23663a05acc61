"""Training: options and recipes, the training loop, checkpoints and distributed training."""
