"""The catalogue's datasets: mirrors, publishers' own files and made-up rows."""
