"""Turn the locations that a user names into inputs, and choose their reader."""
