"""Puts `vlfix.pth` at the top of the wheel, which pyproject.toml has no way to say."""

import os

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        self.copy_file("vlfix.pth", os.path.join(folder, "vlfix.pth"))


setup(cmdclass={"build_py": BuildWithPth})
