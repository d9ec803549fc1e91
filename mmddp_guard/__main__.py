import sys

from mmddp_guard.cli.main import main

sys.exit(main())
