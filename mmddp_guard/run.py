"""``python -m mmddp_guard.run SCRIPT ARGS``: guards a DDP script without editing it."""

import sys

from mmddp_guard.cli.run import main

if __name__ == '__main__':
    sys.exit(main(sys.argv[1:]))
