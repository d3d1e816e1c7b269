"""The constants of the time model. `python -m end_to_end.fit_planner time` fits them to published runs."""

from typing import NamedTuple


class Efficiency(NamedTuple):
  """The first four are shares of a chip's peak that its kernels reach."""

  matmul: float  # of its FLOP/s, on whole tiles, and apart from the time to read and write the operands
  experts: float  # the same for a grouped matmul
  attention: float  # the same for fused attention, whose softmax keeps the matrix unit waiting
  memory: float  # of its memory's bandwidth, in elementwise work and gathers
  exposed: float  # the share of a transfer's time that it costs even beside compute, which it slows and waits for


EFFICIENCY = {
  "tpu": Efficiency(matmul=0.71, experts=0.36, attention=0.71, memory=0.69, exposed=0.23),
  "gpu": Efficiency(matmul=0.61, experts=0.5, attention=0.48, memory=0.8, exposed=0.2),
  "cpu": Efficiency(matmul=0.8, experts=0.5, attention=0.4, memory=1, exposed=1),  # its cores do the copying too
}
