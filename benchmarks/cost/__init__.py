"""What the guard costs, beside its peers. ``python -m benchmarks.cost`` runs it."""

import os

# As torchrun does, and before torch is imported: set_num_threads misses the software GPU's threads.
os.environ['OMP_NUM_THREADS'] = '1'
