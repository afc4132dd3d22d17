"""The two placement modes, as settings."""

import pytest

PAGES = "expandable_segments:True"
MODES = pytest.mark.parametrize("settings", ["", PAGES], ids=["segments", "pages"])
