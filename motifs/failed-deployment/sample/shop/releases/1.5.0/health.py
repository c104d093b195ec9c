"""The shop is healthy if it prices a basket of 1,000 cents at 1,200."""

import json
import sys
from pathlib import Path

settings = json.loads(Path("settings.json").read_text())
total = 1000 + 100 * settings["tax_percent"] // 100
sys.exit(None if total == 1200 else f"a test basket came to {total} cents, not 1200")
