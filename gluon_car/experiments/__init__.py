"""The papers' tables as data, and the training runs that reproduce them."""
