"""`python -m ferrule`."""

import sys

from ferrule._commands.main import main

if __name__ == "__main__":
    sys.exit(main())
