"""What reading a shard's records left out or found doubtful. It is kept in the cache, so that every run says it."""

from collections import Counter
from dataclasses import dataclass, field

MOST_PLACES = 3
_MOST = 40  # of each kind: records whose fields all differ must not fill the memory

# Fields by which other trainers change what is learned.
_WEIGHTY = {
  *("weight", "weights", "sample_weight", "loss_weight", "loss_weights", "loss_scale", "loss", "train", "training"),
  *("train_detail", "mask", "masked", "loss_mask", "completion_mask", "assistant_masks", "attention_mask", "labels"),
  *("label", "position_ids", "seq_lengths", "input_ids", "chosen", "rejected", "rejected_response", "messages"),
  *("conversations", "conversation", "system", "system_prompt", "history", "instruction", "input", "context", "output"),
  *("response", "prompt", "completion", "question", "answer", "tools", "functions", "documents", "tool_calls"),
  *("content", "reasoning", "reasoning_content", "thinking", "refusal", "enable_thinking"),
  *("image", "images", "audio", "video", "videos"),
}


def is_weighty(name: str) -> bool:
  return name in _WEIGHTY


@dataclass
class Notes:
  warnings: Counter[str] = field(default_factory=Counter)  # records, by the end of a sentence that starts "N records"
  unread: set[str] = field(default_factory=set)  # fields that only describe a record, it seems
  settled: set[object] = field(default_factory=set)  # what need not be looked into again
  places: dict[str, list[str]] = field(default_factory=dict)  # of the first records that a warning is about

  def warn(self, text: str, where: str = "") -> None:
    if text not in self.warnings and len(self.warnings) >= _MOST:
      return
    self.warnings[text] += 1
    if where and self.warnings[text] <= MOST_PLACES:
      self.places.setdefault(text, []).append(where)

  def pass_over(self, name: str) -> None:
    if len(self.unread) < _MOST:
      self.unread.add(name[:60])
