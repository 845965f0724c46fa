"""Raw records: finding files, cutting them into slices and reading them."""
