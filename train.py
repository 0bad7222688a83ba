"""Equivalent to `cfimg train`. Run it with --help for the options."""

import sys

from cfimg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
