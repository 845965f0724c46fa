"""Where files are: on disk, in buckets, on web servers and on the Hub."""
