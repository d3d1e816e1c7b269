"""Ids and masks against transformers. Our side never sees the generation marks that give its mask."""

import datetime
import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from MaxText.config import load_config
from MaxText.data.chat.encoding import Chat
from MaxText.data.tokenizers.tokenizer import open_tokenizer
from MaxText.system.errors import UsageError
from tests.checkpoint.hf import published
from tests.data.chats import OPEN, PLAIN, SFT, bot, encoder, seen, user, write_records, write_tokenizer
from tests.helpers import DENSE, words

TEMPLATES = {path.stem: path.read_text() for path in sorted(Path(__file__).with_name("templates").glob("*.jinja"))}
SMOLLM2_TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
SMOLLM2_MARKED = (
  "{{ '<|im_start|>' + message.role + '\n' }}{% if message.role == 'assistant' %}{% generation %}"
  "{{ message.content + '<|im_end|>' }}{% endgeneration %}"
  "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\n' }}"
)
WORDS = [
  "yes",
  "no",
  "the sky",
  "assistant",
  "42",
  " 7",
  "\n",
  "\n\n",
  "  ",
  "caf\u00e9",
  "\u96e8",
  '"',
  "<",
  "None",
  ".",
]


def some_text(draw):
  return "".join(draw.choice(WORDS) + draw.choice(["", " "]) for _ in range(draw.choice([0, 1, 1, 2, 5])))


def some_conversation(draw, uses_tools, calls_need_content):
  turns = [{"role": "system", "content": some_text(draw)}] * (draw.random() < 0.4)
  for _ in range(draw.randint(1, 4)):
    turns.append(user(draw.choice(["again", some_text(draw)])))
    for _ in range(draw.choice([0, 1, 2]) * uses_tools):
      count = draw.randint(1, 2)
      function = {"name": "look", "arguments": {"at": some_text(draw), "times": count}}
      asking = bot(some_text(draw), tool_calls=[{"id": "call00001", "type": "function", "function": function}] * count)
      turns.append(asking if calls_need_content or draw.random() < 0.5 else asking | {"content": None})
      turns += [{"role": "tool", "content": some_text(draw), "tool_call_id": "call00001"}] * count
    thought = draw.choice([{}, {}, {"reasoning_content": some_text(draw)}, {"content": "<think>hm</think>well"}])
    turns.append(bot(some_text(draw)) | thought)
  turns += [user("thanks")] * (draw.random() < 0.2)
  tools = [{"type": "function", "function": {"name": "look", "parameters": {"properties": {"at": {"default": None}}}}}]
  return {"messages": turns, "tools": tools if uses_tools else None}


def without_marks(template):
  return re.sub(r"\b(end)?generation(?= -?%\})", lambda tag: "endif" if tag[1] else "if true", template)


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_mask_are_those_of_transformers(name, monkeypatch):
  _, transformers = published.libraries()
  marked = TEMPLATES[name].replace(SMOLLM2_TURN, SMOLLM2_MARKED)
  plain = without_marks(TEMPLATES[name])
  special = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]+\]|</?think>|</?tool_call>", plain)))
  write_tokenizer(plain, special, texts=[" ".join(WORDS) * 3, "".join(WORDS)])
  theirs = transformers.AutoTokenizer.from_pretrained("tok")
  Path("marked.jinja").write_text(marked)
  today = SimpleNamespace(now=lambda: datetime.datetime(2031, 3, 9))
  monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)
  encoders = [encoder("chat_template_date=2031-03-09", keys) for keys in ("", "chat_template_path=marked.jinja")]

  draw = random.Random(name)
  for number in range(120):
    record = some_conversation(draw, uses_tools=number % 2 and name != "gemma", calls_need_content=name == "smollm2")
    given = {"conversation": record["messages"], "tools": record["tools"]}
    ids = theirs.apply_chat_template(**given, return_dict=False)
    mask = theirs.apply_chat_template(**given, chat_template=marked, return_assistant_tokens_mask=True)
    for encode in encoders:
      assert encode(record) == (ids, mask["assistant_masks"]), json.dumps(record)


TURNS = [user("a"), bot("b"), user("c"), bot("d")]
LOOP = "{% for m in messages %}BODY{% endfor %}"


@pytest.mark.parametrize(
  ("template", "turns", "text"),
  [
    pytest.param(
      LOOP.replace("BODY", "<turn>{{ m.role[0] }}:{{ m.content }}<end>\n") + "<turn>a:",
      TURNS,
      "<turn>u:a<end>\n<turn>a:{b<end>}\n<turn>u:c<end>\n<turn>a:{d<end>}\n<turn>a:",
      id="the prompt is always written",
    ),
    pytest.param(
      LOOP.replace("BODY", "{{ '<turn>' + m.content + ':' if m.role == 'user' else m.content }}")
      + "{{ eos_token if messages[1:] and not add_generation_prompt }}",
      TURNS,
      "<turn>a:{b}<turn>c:{d</s>}",
      id="only the last turn is closed",
    ),
    pytest.param(
      "{{ (messages | selectattr('role', 'eq', 'user') | first).role[:0] }}" + PLAIN,
      TURNS[1:],
      "<turn>assistant:{b<end>}<turn>user:c<end><turn>assistant:{d<end>}",
      id="the assistant speaks first",
    ),
    pytest.param(
      PLAIN.replace("assistant:", "assistant:<think>").replace(
        "m.content", "('</think>' if m.role != 'user') ~ m.content"
      ),
      TURNS[:2],
      "<turn>user:a<end><turn>assistant:{</think>b<end>}",
      id="the prompt opens the reasoning that answers only close",
    ),
    pytest.param(
      PLAIN.replace("{{ m.content }}", "{{ '~' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
      [user("a"), bot("x<end>y"), bot("z")],
      "<turn>user:a<end><turn>assistant:{x<end>y<end>}<turn>assistant:{~z<end>}",
      id="an answer holds the closing token and another follows it",
    ),
    pytest.param(
      LOOP.replace(
        "BODY",
        "{% if m.role == 'user' %}<{{ m.content }}>{% else %}{% generation %}{{ m.content }}"
        "{% endgeneration %}-{% generation %}<end>{% endgeneration %}{% endif %}",
      ),
      [user("a"), bot("b", weight=0), user("c"), bot("d")],
      "<a>b-<end><c>{d}-{<end>}",
      id="marks with a turn of weight 0",
    ),
  ],
)
def test_the_mask_with_unusual_templates(template, turns, text):
  write_tokenizer(template)
  write_records({"messages": turns})
  assert seen() == [text]


@pytest.mark.parametrize(
  "template",
  [
    pytest.param(PLAIN.replace(OPEN, OPEN.replace("assistant", "robot")), id="the prompt opens no turn"),
    pytest.param(PLAIN.replace("in messages", "in messages[-2:]"), id="earlier turns are dropped"),
    pytest.param(
      PLAIN.replace("<end>", "").replace("m.content", "loop.revindex ~ m.content"), id="rewritten and not closed"
    ),
  ],
)
def test_a_mask_that_cannot_be_found_is_not_guessed(template):
  write_tokenizer(template)
  write_records({"messages": [user("a"), bot("b", tool_calls=[]), user("c"), bot("d")]})
  with pytest.raises(UsageError, match=r"chats.jsonl:1: cannot tell which tokens are the assistant's.* generation"):
    seen()
  assert seen("sft_train_on_completion_only=false")


def test_the_date_is_that_of_the_key():
  write_tokenizer("{{ strftime_now('%d %b %Y %H') }}" + PLAIN)
  write_records({"messages": TURNS})
  assert seen()[0].startswith("26 Jul 2024 00<turn>")
  assert seen("chat_template_date=2030-01-02")[0].startswith("02 Jan 2030 00<turn>")


@pytest.mark.parametrize(
  ("name", "closing"),
  [("llama3", ["<|eot_id|>", "<|eom_id|>"]), ("deepseek", ["</s>"]), ("calls that end no turn", ["</s>"])],
)
def test_the_tokens_that_stop_generation(name, closing):
  template = TEMPLATES.get(name) or TEMPLATES["deepseek"].replace("- eos_token -", " eos_token if not turn.tool_calls ")
  write_tokenizer(template, special=["<|eot_id|>", "<|eom_id|>", "<|call_end|>"])
  config = load_config(words(DENSE, SFT, "dataset_path=chats.jsonl"))
  tokenizer = open_tokenizer(config.for_data)
  assert Chat(config.for_data, tokenizer).closing_tokens() == [tokenizer.added[text] for text in closing]
