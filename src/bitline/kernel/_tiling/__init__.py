"""The tiling debugger: operator files, tiling functions, and the files that they lead to."""
