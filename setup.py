from pathlib import Path

from setuptools import find_packages, setup

setup(
    name='mmddp_guard',
    version='0.1.0',
    description='Exact gradients and logs for DDP jobs whose ranks diverge',
    long_description=Path(__file__).with_name('README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    packages=find_packages(include=['mmddp_guard', 'mmddp_guard.*']),
    package_data={'mmddp_guard': ['py.typed', 'cli/report.css', 'hosts/script/site/*.py']},
    python_requires='>=3.7',
    # No torch, mmcv or NumPy here: installing the guard must never replace a working set.
    install_requires=['nvidia-ml-py>=11.515.48'],
    extras_require={
        # Plain mmengine brings an OpenCV that needs libGL, which servers often lack.
        'demo': ['torch', 'mmengine-lite', 'matplotlib', 'opencv-python-headless'],
        'transformers': ['transformers', 'accelerate'],
    },
    entry_points={'console_scripts': ['mmddp-guard = mmddp_guard.cli.main:main']},
)
