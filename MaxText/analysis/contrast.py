"""Says in one line why the first plan comes before the second."""

from MaxText.analysis.search import Candidate
from MaxText.system.phrases import human_bytes, three_digits

_TIES_WITHIN = 0.001  # of the step's time
_LEAST_SHARE = 0.1  # of the largest difference: smaller ones explain nothing


def _preference(first: Candidate, second: Candidate) -> str:
  first_axes = sum(map(len, first.mesh))
  second_axes = sum(map(len, second.mesh))
  if first_axes < second_axes:
    return "Plan 1 comes first for its simpler mesh."
  if first.peak_bytes < second.peak_bytes:
    return f"Plan 1 comes first for its peak, which is {human_bytes(second.peak_bytes - first.peak_bytes)} lower."
  return "Either will do."


def differences(first: Candidate, second: Candidate) -> str:
  """The two parts of the step in which the first gains most, and the one in which it loses most."""
  names = first.time_parts | second.time_parts
  gains = {name: second.time_parts.get(name, 0) - first.time_parts.get(name, 0) for name in names}
  ranked = sorted(gains, key=lambda name: -gains[name])
  least = _LEAST_SHARE * gains[ranked[0]]

  text = " and ".join(f"{three_digits(gains[name])} s less for {name}" for name in ranked[:2] if gains[name] >= least)
  if (loss := -gains[ranked[-1]]) >= least:
    text += f", against {three_digits(loss)} s more for {ranked[-1]}"
  return text


def why_first(first: Candidate, second: Candidate) -> str:
  gap = second.step_seconds - first.step_seconds
  share = gap / second.step_seconds
  if share <= -_TIES_WITHIN:
    tie = f"Plans 1 and 2 tie: plan 2 is {-gap / first.step_seconds:.1%} faster, which is within the estimates' error."
    return f"{tie} {_preference(first, second)}"
  if share < _TIES_WITHIN:
    return f"Plans 1 and 2 tie in time. {_preference(first, second)}"

  line = f"Plan 1 beats plan 2 by {three_digits(gap)} s a step ({share:.1%}): {differences(first, second)}."
  ranges_overlap = second.step_seconds_range[0] <= first.step_seconds_range[1]
  return f"{line} That is within the estimates' error." if ranges_overlap else line
