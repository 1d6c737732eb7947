"""The interfaces that the reader of a format implements, and the help that they come with."""
