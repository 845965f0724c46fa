"""Other file formats, made from the Arrow parts."""
