"""The report as one page that needs no network. Its script puts users' text in text nodes only."""

import base64
import hashlib
from pathlib import Path

from MaxText.sharding.report_schema import Report
from MaxText.system import storage


def _inline(name: str) -> tuple[str, str]:
  """A file's text, and how the page's security policy names it."""
  text = Path(__file__).with_name(name).read_text(encoding="utf-8")
  return text, f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def page(report: Report) -> str:
  style, style_hash = _inline("page.css")
  script, script_hash = _inline("page.js")
  policy = f"default-src 'none'; style-src {style_hash}; script-src {script_hash}"
  data = report.to_json(indent=None).replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")
  return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>Sharding report</title>
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript. sharding_report=PATH.json holds the same facts.</noscript>
<main></main>
<script id="report" type="application/json">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def write_report(report: Report, path: str, remedy: str = "Name another file.") -> None:
  """As a page or as JSON, by the path's suffix. An error in that ends with `remedy`."""
  text = page(report) if path.lower().endswith(".html") else report.to_json()
  storage.write_output(path, text.encode(), f"the report {path}", remedy)
