"""Writes the results of the zoo and its proof into docs/zoo.md, below its introduction."""

import argparse
import collections
import textwrap
from pathlib import Path

from benchmarks import zoo
from mmddp_guard.check.examination import NO_CPU_BUILD
from tests.support import stack

PAGE, START = stack.ROOT / 'docs/zoo.md', '## Totals\n'
TITLES = {
    'mmdet3': 'mmdet 3.3',
    'mmdet2': 'mmdet 2.28',
    'mmseg1': 'mmseg 1.2',
    'mmseg0': 'mmseg 0.30',
    'mmrotate1': 'mmrotate 1.0.0rc1',
    'mmrotate0': 'mmrotate 0.3.4',
}
NO, YES, NEEDS_A_GPU, UNKNOWN = 'no', 'yes', 'needs a GPU', 'could not tell'


def answer(found):
    if found['status'] < 2:
        return (NO, YES)[found['status']]
    return NEEDS_A_GPU if found['reason'].startswith(NO_CPU_BUILD) else UNKNOWN


def table(head, rows):
    cells = [head, ['---'] * len(head), *rows]
    return '\n'.join(f'| {" | ".join(str(c).replace("|", "/") for c in row)} |' for row in cells)


def guarded(proof):
    if not proof['finished']:
        return f'**stops**: {proof["cause"]}'
    counts = [f'{verb} {proof[verb]}' for verb in ('repaired', 'dropped') if proof[verb]]
    return ', '.join(['finishes', *counts])


def totals(name, results):
    answers = collections.Counter(map(answer, results))
    proofs = [found['proof'] for found in results if 'proof' in found]
    counts = [answers[own] for own in (NO, YES, NEEDS_A_GPU, UNKNOWN)]
    stock = sum(proof['stock'] == 'finishes' for proof in proofs)
    return [name, len(results), *counts, stock, sum(proof['finished'] for proof in proofs)]


def row(family, found):
    name, proof = f'`{Path(found["config"]).stem}`', found.get('proof')
    if answer(found) != YES:
        reason = textwrap.shorten(found['reason'].partition(' at mm')[0], 120).replace('`', "'")
        return [family, name, answer(found) + f': `{reason}`' * (answer(found) == UNKNOWN), '', '']
    kinds = ', '.join(dict.fromkeys(finding['kind'] for finding in found['findings']))
    told = f'**yes**: {kinds} ({", ".join(zoo.odd_batches(found))})'
    return [family, name, told, *([proof['stock'], guarded(proof)] if proof else ['not run'] * 2)]


def sections(stored):
    by_toolbox = {
        title: {path.stem: found for path, found in stored.items() if path.parent.name == toolbox}
        for toolbox, title in TITLES.items()
    }
    head = ['Toolbox', 'Families', 'No', 'Yes', 'Needs a GPU', 'Could not tell']
    rows = [totals(title, list(own.values())) for title, own in by_toolbox.items()]
    rows.append(totals('all', list(stored.values())))
    yield table([*head, 'Yes: stock finishes', 'Yes: guarded finishes'], rows)
    for title, own in by_toolbox.items():
        yield f'## {title}'
        head = ['Family', 'Config', 'Diverges', 'Stock', 'Guarded']
        yield table(head, [row(family, found) for family, found in own.items()])


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--results', type=Path, default=zoo.RESULTS)
    stored = zoo.stored(parser.parse_args().results)
    if not stored:
        parser.error('there are no results. Run the zoo first.')
    introduction = PAGE.read_text().partition(START)[0]
    PAGE.write_text('\n\n'.join([introduction + START.strip(), *sections(stored)]) + '\n')
