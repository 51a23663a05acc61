"""USD and USDZ, read by OpenUSD in a subprocess."""
