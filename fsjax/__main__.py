import sys

from fsjax.cli import main

sys.exit(main())
