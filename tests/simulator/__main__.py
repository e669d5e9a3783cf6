import sys

from tests.simulator.long_run import main

sys.exit(main())
