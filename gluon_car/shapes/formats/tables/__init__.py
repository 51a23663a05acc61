"""Point clouds in delimited text."""
