"""`python probe.py OUTPUT [SOURCE]` compiles probe.cpp or SOURCE against the installed PyTorch."""

import subprocess
import sys
from pathlib import Path

from vramscope._build import _adapter

source = sys.argv[2] if sys.argv[2:] else Path(__file__).with_suffix(".cpp")
command = [*_adapter.compile_command(cuda=True), "-Werror", source, "-o", sys.argv[1]]
subprocess.run([*command, *_adapter.libraries(cuda=True)], check=True)
