"""Services that find a table by its name, and grant access to its files for a while."""
