"""Dataset loading, labels, splits, the view cache and batch sampling."""
