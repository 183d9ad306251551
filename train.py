"""The headless trainer: python train.py CONFIG.yaml [--comfyui PATH] [--dry-run] [--key value ...]"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    runpy.run_path(str(Path(__file__).with_name("__main__.py")), run_name="__main__")
