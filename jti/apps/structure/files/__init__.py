"""Reading genotypes and settings as other programs write them."""
