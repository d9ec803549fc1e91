"""Importing this makes rank 1 block in its first convolution."""

import os
import time

from torch import nn


def read_a_dead_mount(*_):
    time.sleep(10**6)


if os.environ.get('RANK') == '1':
    nn.Conv2d.forward = read_a_dead_mount
