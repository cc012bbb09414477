"""The checks of `macro verify`. Each reads the files of a macro folder as they are."""
