"""One reader for each file format, the registry of formats, and the parsers that they share."""
