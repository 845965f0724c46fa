import sys

from prepkit.cli import main

sys.exit(main())
