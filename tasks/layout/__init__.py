"""Decide what a row is, and read the rows, for any file that is a tree of named arrays.

`reader.TreeReader` runs the four steps of a job:

1. Probe a file. `walk` lists its datasets and attributes as `variables`, `conventions` decode them,
   `siblings` guesses its items, and `survey` packs the result into `blocks`.
2. Arrange all the files. `arrange` picks the items (`proposals`), counts them by structure (`forms`), applies
   the `rules` or asks the user (`ambiguity`), and gives one `decision`, which `describe` puts into words.
3. Cut a file. `axes` puts each column's row axis first, `alignment` makes its values agree with other files,
   `assignment` applies the decision to each form, and `cutting` makes the splits, minding `episodes`.
4. Read a split. `reading` builds batches from the values that `fetching` gets out of the tree.

These terms are used throughout:

- An *item* is the file, group or dataset that is one row, or is cut into rows.
- A *variable* is a dataset or an attribute, as its writer meant it.
- A *form* is the structure of an item: its variables, here called *members*, without the lengths of their
  axes. In place of a length, an axis has a *slot*, which is an index into the item's `sizes`. Two axes have
  the same slot if they have the same length.
- A *survey* is what one probe found, packed into *blocks* of consecutive items.
- The *main* dataset of an item is its largest, and usually gives its number of rows.
"""
