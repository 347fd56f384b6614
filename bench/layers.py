"""Another name for `bench.linear`."""

import sys

from bench.linear import main

if __name__ == "__main__":
    sys.exit(main())
