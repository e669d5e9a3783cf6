import sys

from tests.soundness.simulator.long_run import main

sys.exit(main())
