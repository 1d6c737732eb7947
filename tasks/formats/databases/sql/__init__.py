"""The reader of SQL databases, and a module for each dialect."""
