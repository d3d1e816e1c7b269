"""Runtime checks for any JAX code, on one device or many. docs/checks.md is the manual.

A device that raises strands its peers in their next collective. So devices only record, and the host raises.
"""

from MaxText.checks.api import branched_error_if, checked, error_if, warn_if
from MaxText.checks.failures import CheckError, Failures

__all__ = ["CheckError", "Failures", "branched_error_if", "checked", "error_if", "warn_if"]
