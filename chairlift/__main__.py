import sys

from chairlift.cli import main

sys.exit(main())
