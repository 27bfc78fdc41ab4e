import sys

from cleave.cli import main

sys.exit(main())
