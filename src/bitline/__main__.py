"""`python -m bitline` is the `bitline` command."""

from bitline.cli.main import main

main()
