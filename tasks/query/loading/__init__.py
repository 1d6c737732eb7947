"""`sm.load`: read, for each row of a table, an array out of the file that the row names."""
