"""The stages of a compile in their order, from the user's request to a program."""
