import sys

from engine.inspect.cli import main

sys.exit(main())
