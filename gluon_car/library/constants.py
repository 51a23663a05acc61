"""Names that are stored in an index. The CLI imports this module, so it must not import NumPy."""

POSES = ("standard", "keep")

# Encoder names. They are also prefixes of table names and settings keys.
IMAGENET = "imagenet"
PAIRS = "pairs"
SIGLIP = "siglip"
MODEL = "model"  # a model that the user trained
