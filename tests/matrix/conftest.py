import sys
from pathlib import Path

# For support.py.
sys.path.append(str(Path(__file__).parents[1] / "python"))
