"""Pure functions on arrays and texts. They know no file and no option."""
