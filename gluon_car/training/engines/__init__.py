"""The training step on each engine, and the process groups that sum its gradients."""
