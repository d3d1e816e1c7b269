"""The logits that transformers gives for tiny models whose weights NumPy draws, so that no weights need storing.

`python -m tests.golden.reference_logits` records them anew, and needs torch and transformers. Comparing needs neither.
"""

import json
import struct
import tempfile
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("reference_logits.json")
TOKENS = np.random.RandomState(0).randint(200, size=(1, 40))  # unlike Generator's, this stream never changes


def sample(logits):
  """Two logits of each position, from [1, length, vocab]. Each depends on all that comes before it."""
  return np.asarray(logits)[0, :, ::100].ravel()


def write_model(folder, config, shapes):
  """A folder as transformers saves one, with weights large enough that a wrong norm or rotation shows."""
  generator = np.random.RandomState(0)
  header = {}
  data = b""
  for name, shape in sorted(shapes.items()):
    mean = 1.0 if "norm" in name else 0.0
    tensor = generator.normal(mean, 0.15, shape).astype("<f4").tobytes()
    header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(tensor)]}
    data += tensor

  text = json.dumps(header).encode()
  text += b" " * (-len(text) % 8)
  folder.mkdir()
  (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
  (folder / "config.json").write_text(json.dumps(config))


def _reference(name, folder):
  from safetensors.numpy import load_file

  from tests.checkpoint.hf import published

  published.save(name, folder / "saved")
  config = json.loads((folder / "saved/config.json").read_text())
  shapes = {}
  for path in sorted(folder.glob("saved/*.safetensors")):
    shapes |= {tensor: list(value.shape) for tensor, value in load_file(path).items()}

  write_model(folder / "drawn", config, shapes)
  logits = sample(published.logits(folder / "drawn", TOKENS))
  return {"config": config, "shapes": shapes, "logits": [round(float(logit), 6) for logit in logits]}


def record():
  from tests.checkpoint.hf import published

  lines = []
  for name in published.MODELS:
    with tempfile.TemporaryDirectory() as folder:
      lines.append(f'"{name}": {json.dumps(_reference(name, Path(folder)), sort_keys=True)}')
  RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
  record()
