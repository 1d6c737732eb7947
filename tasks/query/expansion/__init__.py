"""Make new rows out of others: slices, patches and windows. Frames and datasets share these definitions."""
