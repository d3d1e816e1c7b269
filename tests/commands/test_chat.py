"""`decode chat=true` against transformers' greedy answers."""

import io
import signal

import pytest

from MaxText.commands import chat
from MaxText.model.generate.text import printable
from tests.checkpoint.hf import published
from tests.commands.talking import counting_programs, publish
from tests.data.chats import bot, user
from tests.helpers import DENSE, read_metrics

CHAT = "chat=true completions_file=out.jsonl"
BYTES = f"{DENSE} max_target_length=96 max_new_tokens=8 {CHAT} " + (
  "chat_template='{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:'"
)


@pytest.fixture
def typing(monkeypatch):
  return lambda text: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text)))


def answer_of_transformers(model, turns):
  _, transformers = published.libraries()
  tokenizer = transformers.AutoTokenizer.from_pretrained("tok")
  prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
  tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt.input_ids.shape[1] :]
  return tokenizer.decode(tokens, skip_special_tokens=True)


def test_the_answers_are_those_of_transformers_and_only_the_first_compiles(decode, typing, monkeypatch):
  publish(length=512)
  model = published.load("tok")
  system = {"role": "system", "content": "far away"}
  questions = ["red fox", "blue whale " * 30, "é runs " * 30]
  turns = [system]
  for question in questions:
    turns.append(user(question))
    turns.append(bot(answer_of_transformers(model, turns)))
  answers = [turn["content"] for turn in turns[2::2]]

  counts = []
  answer = chat._Conversation.answer
  monkeypatch.setattr(chat._Conversation, "answer", lambda *given: (answer(*given), counts.append(len(programs))))
  keys = "model_name=hf:tok cpu_devices=2 ici_tensor_parallelism=2 max_new_tokens=12 system_prompt='far away'"
  typing("\r\n\n".join([*questions, "/new", questions[0]]).encode())
  with counting_programs() as programs:
    result = decode(keys, CHAT)
  assert result.out == "".join(printable(text) + "\n" for text in [*answers, answers[0]])
  assert len(set(answers) - {""}) == 3 and "no effect" not in result.err
  assert counts[0] > 0 and counts == counts[:1] * 4

  assert decode(keys, "use_chat_template=true prompt='red fox'").out == answers[0] + "\n"


def test_a_long_history_loses_its_oldest_turns(decode, typing):
  typing(b"".join(letter * 30 + b"\n" for letter in (b"x", b"y", b"z")))
  result = decode(BYTES)
  asked = [[turn["content"][0] for turn in record["prompt"][::2]] for record in read_metrics("out.jsonl")]
  assert asked[0] == ["x"] and asked[2][0] != "x" and asked[2][-1] == "z"
  assert "outgrown max_target_length=96" in result.err


def test_ctrl_c_stops_one_answer_and_no_control_character_gets_out(decode, typing, monkeypatch):
  def scripted(*_):
    yield from ([token] for token in "\x1b[2J\r\x9b\té".encode())
    signal.raise_signal(signal.SIGINT)
    yield from [[33]] * 5

  monkeypatch.setattr(chat, "generate", scripted)
  typing(b"one\ntwo\n")
  before = signal.getsignal(signal.SIGINT)
  assert decode(BYTES).out == "\\x1b[2J\\r\\x9b\té\n" * 2
  assert signal.getsignal(signal.SIGINT) is before


def test_refusals(decode, typing):
  decode.refuses(DENSE, "chat=true", saying=["chat=true", "no chat template", "chat_template_path"])
  decode.refuses(BYTES, "prompts_file=a.txt", saying=["reads standard input"])
  typing(b"\n" + b"long " * 20)
  decode.refuses(BYTES, saying=["Line 2 of standard input has 105 tokens"])
  typing(b"\xff\n")
  decode.refuses(BYTES, saying=["Line 1 of standard input"])


def test_an_adapter_of_peft_answers_as_it_does_there(decode, typing):
  peft = pytest.importorskip("peft", reason="peft is not installed")
  publish()
  base_answer = answer_of_transformers(published.load("tok"), [user("red fox")])
  settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
  model = peft.get_peft_model(published.load("tok"), settings)
  model.save_pretrained("adapter")
  expected = answer_of_transformers(model, [user("red fox")])

  typing(b"red fox\n")
  result = decode("model_name=hf:tok lora.lora_restore_path=adapter cpu_devices=1 max_new_tokens=12", CHAT)
  assert result.out == printable(expected) + "\n" and expected not in ("", base_answer)
