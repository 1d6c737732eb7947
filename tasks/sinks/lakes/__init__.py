"""Export to versioned tables: workers write the data files, and one commit of the table publishes them."""
