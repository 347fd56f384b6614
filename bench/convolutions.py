"""Another name for `bench.conv`."""

import sys

from bench.conv import main

if __name__ == "__main__":
    sys.exit(main())
