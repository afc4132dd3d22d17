"""The HTML page, in headless Chromium. tests/page covers damaged and huge reports."""
