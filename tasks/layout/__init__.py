"""What a row is, for any file that is a tree of named arrays."""
