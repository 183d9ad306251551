"""The commands, for a pack that pip did not install: python custom_nodes/FewStep train|sample|eval|..."""

import importlib.util
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(os.path.abspath(__file__)).parent
    # This folder's nodes/ would hide ComfyUI's nodes.py, so it is loaded as a package and kept off the path.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root.resolve()]
    spec = importlib.util.spec_from_file_location("fewstep", root / "__init__.py")
    assert spec
    sys.modules["fewstep"] = importlib.util.module_from_spec(spec)
    from fewstep.cli.main import main

    sys.exit(main())
