"""What the log says of the hardware that estimates assume: figures from `chip_file`, and how NVLink groups the GPUs."""

from MaxText.config import Config
from MaxText.system.hardware.topologies import gpus_in_a_slice
from MaxText.system.log import log
from MaxText.training.setup.devices import DeviceSet


def _as_written(figure: float | tuple[str, ...]) -> str:
  return f"[{', '.join(figure)}]" if isinstance(figure, tuple) else f"{figure:.6g}".replace("e+", "e")


def log_described_figures(config: Config, target: DeviceSet) -> None:
  chip = target.chip
  if not chip or not config.compile.chip_file:
    return
  figures = ", ".join(f"{name}={_as_written(getattr(chip, name))}" for name in chip.described)
  lender = "a CPU core's" if chip.platform == "cpu" else f"the {chip.name}'s"
  log(f"From {config.compile.chip_file}: {figures or 'only the name'}. The other figures are {lender}.")


def _log_nvlink_domains(target: DeviceSet) -> None:
  """Says nothing of one host, where there is no slower network to stay off."""
  chip = target.chip
  joined = target.devices_per_slice
  if not chip or chip.platform != "gpu" or (target.num_slices == 1 and joined <= chip.gpus_in_a_host):
    return
  if target.num_slices == 1:
    log(f"All {joined} GPUs are in one NVLink domain.")
    return

  groups = "NVLink domains" if chip.nvlink_domain > 1 else "hosts"
  text = f"The GPUs are in {target.num_slices:,} {groups} of {joined}: ici_* sizes divide one, dcn_* sizes span them."
  if gpus_in_a_slice(chip, target.devices) == joined < chip.nvlink_domain:
    text += f" A domain can hold {chip.nvlink_domain}, but a mesh needs the same number in each."
  log(text)


def log_hardware(config: Config, target: DeviceSet) -> None:
  log_described_figures(config, target)
  _log_nvlink_domains(target)
