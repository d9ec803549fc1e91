from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    """Installs mmddp_guard.pth beside the package, where Python reads it as it starts."""

    def run(self):
        super().run()
        is_editable = getattr(self, 'editable_mode', False)  # which leaves build_lib out
        folder = (
            self.get_finalized_command('install').install_lib if is_editable else self.build_lib
        )
        self.mkpath(folder)
        self.copy_file('mmddp_guard.pth', folder)


setup(
    cmdclass={'build_py': BuildWithPth},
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
        'notify': ['apprise'],
        'transformers': ['transformers', 'accelerate'],
    },
    entry_points={'console_scripts': ['mmddp-guard = mmddp_guard.cli.main:main']},
)
