"""Documents of tokens, and sequences that are packed from them."""
