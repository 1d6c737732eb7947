"""Make each column mean the same in every file.

When a job is planned, `agreement` turns what all the files declare into one `Standard`. When a file is cut,
`conforming` gives its variables the decoders that bring them to that standard, or refuses the file.
"""
