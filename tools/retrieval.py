#!/usr/bin/env python3
"""Run `gluon-car retrieval` from a checkout, without installing the package."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from gluon_car.cli import main

    main("retrieval")
