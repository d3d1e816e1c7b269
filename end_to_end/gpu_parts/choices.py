"""What a run's log says of the kernels and the remat policy that it took."""

import re
from typing import Any

_PATTERNS = {
  "attention": r"^Backends:.*?(\w+) attention",
  "cudnn_form": r"^cuDNN attention runs in its (\w+) form",
  "grouped_matmul": r"^Backends:.*?(\w+) grouped matmul",
  "remat_policy": r"^remat_policy=auto takes (\w+)",
}
_FALLBACK = r"^(?:warning: )?(Not using .*)"
_UNSUITED = r"^[^:]*: it (needs|takes) "  # the kernel is not meant for this GPU, JAX or model, and was not tried


def read(log: str) -> dict[str, Any]:
  choices: dict[str, Any] = {}
  for name, pattern in _PATTERNS.items():
    found = re.findall(pattern, log, re.MULTILINE)
    if found:
      choices[name] = found[-1]

  fallbacks = re.findall(_FALLBACK, log, re.MULTILINE)
  if fallbacks:
    choices["fallbacks"] = list(dict.fromkeys(fallbacks))
  return choices


def fault(choices: dict[str, Any]) -> str | None:
  """A run goes on with a slower kernel if a fast one fails its trial. That keeps it right, but fails this check."""
  return next((line for line in choices.get("fallbacks", []) if not re.search(_UNSUITED, line)), None)
