"""Draws docs/cost.svg from the results of ``benchmarks.cost``."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

from tests.support import stack

COLOURS = {'guard': '#1f6fd0', 'noise': '#c8ccd2'}


def draw(results, path):
    steps = {name: own for name, own in results.items() if 'DETAIL' in own['ratios']}
    pyplot.rcParams.update({'svg.fonttype': 'none', 'svg.hashsalt': '', 'font.size': 9})
    heights = [len(own['ratios']) + 1 for own in steps.values()]
    figure, axes = pyplot.subplots(
        len(steps), figsize=(7, 0.29 * sum(heights)), layout='constrained', height_ratios=heights
    )
    for plot, (name, own) in zip(axes, steps.items()):
        variants = list(own['ratios'])[::-1]
        medians, lows, highs = zip(*map(own['ratios'].get, variants))
        colours = [COLOURS.get(variant, '#8a9099') for variant in variants]
        plot.barh(variants, [median - 1 for median in medians], left=1, color=colours)
        plot.hlines(variants, lows, highs, color='black', linewidth=0.8)
        plot.set_title(name, loc='left', fontweight='bold')
        plot.spines[['top', 'right']].set_visible(False)
        plot.use_sticky_edges = False
    axes[-1].set_xlabel('Time against stock, on the CPU. Lines: quartiles.')
    figure.savefig(path, metadata={'Date': None, 'Creator': None} if path.suffix == '.svg' else {})


if __name__ == '__main__':
    source = Path(sys.argv[1] if sys.argv[1:] else 'work_dirs/cost.json')
    draw(json.loads(source.read_text()), stack.ROOT / 'docs/cost.svg')
