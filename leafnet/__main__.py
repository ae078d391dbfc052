"""`python -m leafnet`, the form that `torchrun -m` needs."""

import sys

from leafnet.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
