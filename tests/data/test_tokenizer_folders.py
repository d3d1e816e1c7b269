"""All that a tokenizer's folder may hold, against transformers on the same folder and on its export."""

import base64
import io
import json
from pathlib import Path

import pytest
import tokenizers

from MaxText.config import load_config
from MaxText.data.tokenizers.export import write_tokenizer as export
from MaxText.system.errors import UsageError
from tests.checkpoint.hf import published
from tests.data.chats import PLAIN, bot, encoder, user, write_tokenizer
from tests.data.reading import tokens_of, write_lines
from tests.helpers import DENSE, words

TEXTS = ["say hi to the cat", "the cat said  1234 yo\n\n1. it's so", "cafe\u0301 [USER] a"]
TURNS = [user(TEXTS[0]), bot(TEXTS[1]), user(" " + TEXTS[2]), bot("yo ")]
TEMPLATE = (
  "{{ bos_token }}{% for m in messages %}<go> {{ m.content }}{{ stop_token or '<stop>' }}{{ pad_token }}\n{% endfor %}"
  "{{ '<go>' if add_generation_prompt }}"
)
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def put(name, value):
  Path("tok", name).parent.mkdir(parents=True, exist_ok=True)
  Path("tok", name).write_text(value if isinstance(value, str) else json.dumps(value))


def numbered(first, **fields):
  tokens = [{"content": text, "special": True, "normalized": False} | fields for text in ("<go>", "<stop>")]
  return {str(number): token for number, token in enumerate(tokens, first)}


def write_json(**settings):
  write_tokenizer(TEMPLATE, special=["<|endoftext|>"], texts=TEXTS * 3, **settings)
  return tokenizers.Tokenizer.from_file("tok/tokenizer.json").get_vocab_size()


def write_pieces(model_type="bpe", **settings):
  sentencepiece, model = pytest.importorskip("sentencepiece"), io.BytesIO()
  sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(TEXTS * 20),
    model_writer=model,
    model_type=model_type,
    vocab_size=300 if model_type == "bpe" else 286,
    hard_vocab_limit=False,
    byte_fallback=True,
    user_defined_symbols=["[USER]"],
    remove_extra_whitespaces=False,
    normalization_rule_name="identity",
    minloglevel=2,
  )
  size = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).vocab_size()
  put("tokenizer_config.json", {"chat_template": TEMPLATE, "added_tokens_decoder": numbered(size)} | settings)
  Path("tok/tokenizer.model").write_bytes(model.getvalue())


def added_in_the_settings():
  write_json(added_tokens_decoder=numbered(write_json(), rstrip=True), stop_token="<stop>")


def added_in_the_older_files():
  size = write_json()
  put("added_tokens.json", {"<go>": size})
  put("special_tokens_map.json", {"pad_token": {"content": "<stop>", "lstrip": True}, "bos_token": "<|endoftext|>"})


def only_listed():
  write_json(additional_special_tokens=["<stop>", "<go>"], pad_token="<new>")


def named_in_a_mapping():
  write_json(extra_special_tokens={"stop_token": "<halt>", "go_token": "<go>"})


def templates_in_a_list():
  write_json(chat_template=[{"name": "tool_use", "template": PLAIN}, {"name": "default", "template": TEMPLATE}])


def templates_in_files():
  write_json(chat_template="unused")
  put("chat_template.jinja", TEMPLATE)
  put("additional_chat_templates/tool_use.jinja", PLAIN)
  put("additional_chat_templates/rag.jinja", "{{ documents }}")


def class_with_other_rules(name):
  write_json(tokenizer_class=name, additional_special_tokens=["<go>", "<stop>"])
  tokenizer = tokenizers.Tokenizer.from_file("tok/tokenizer.json")
  steps = [tokenizers.pre_tokenizers.Digits(individual_digits=True), tokenizer.pre_tokenizer]
  tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
  tokenizer.save("tok/tokenizer.json")


def vocabulary_and_merges():
  class_with_other_rules("GPT2Tokenizer")
  tokenizers.Tokenizer.from_file("tok/tokenizer.json").model.save("tok")
  Path("tok/tokenizer.json").unlink()


def tiktoken_file():
  pytest.importorskip("tiktoken")
  ranks = [*(bytes([byte]) for byte in range(256)), b"he", b" t", b" the"]
  put("tokenizer.model", "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(ranks)))
  settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE, "eos_token": "<stop>"}
  put("tokenizer_config.json", settings | {"added_tokens_decoder": numbered(len(ranks))})


FOLDERS = {
  **{
    make.__name__: make for make in (added_in_the_settings, added_in_the_older_files, only_listed, named_in_a_mapping)
  },
  **{make.__name__: make for make in (templates_in_a_list, templates_in_files, vocabulary_and_merges, tiktoken_file)},
  "gpt2": lambda: class_with_other_rules("GPT2Tokenizer"),
  "qwen2": lambda: class_with_other_rules("Qwen2TokenizerFast"),
  "llama_on_bytes": lambda: class_with_other_rules("LlamaTokenizerFast"),
  "pieces_llama": lambda: write_pieces(tokenizer_class="LlamaTokenizer", eos_token="<stop>"),
  "pieces_llama_legacy": lambda: write_pieces(tokenizer_class="LlamaTokenizer", legacy=True),
  "pieces_gemma": lambda: write_pieces(
    tokenizer_class="GemmaTokenizer", bos_token="<s>", eos_token="</s>", pad_token="<unk>", mask_token="<unk>"
  ),
  "pieces_plain": lambda: write_pieces(tokenizer_class="PreTrainedTokenizerFast"),
  "pieces_unigram": lambda: write_pieces("unigram", tokenizer_class="PreTrainedTokenizerFast", legacy=False),
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_and_its_export_give_the_ids_of_transformers(kind, monkeypatch):
  monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
  _, transformers = published.libraries()
  FOLDERS[kind]()
  Path("out").mkdir()
  export(
    load_config(words(DENSE, "tokenizer_path=tok convert_output=out run_name=r"), command="convert").for_data,
    Path("out"),
  )
  source, exported = (transformers.AutoTokenizer.from_pretrained(folder) for folder in ("tok", "out"))
  assert (len(exported), exported.eos_token) == (len(source), source.eos_token)
  assert exported.chat_template == source.chat_template

  encode = encoder()
  for tools in (None, TOOLS):
    ids = source.apply_chat_template(TURNS, tools=tools, return_dict=False)
    assert encode({"messages": TURNS, "tools": tools})[0] == ids
    assert exported.apply_chat_template(TURNS, tools=tools, return_dict=False) == ids


@pytest.mark.parametrize("stated", ["Qwen2Tokenizer", None])
@pytest.mark.parametrize(
  "model_type",
  ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_next", "gpt_oss", "smollm3", "llama4", "olmo3", "phi3"],
)
def test_the_model_type_has_its_say_in_the_class(model_type, stated):
  _, transformers = published.libraries()
  turns = [user("नमस्ते दुनिया 1234"), bot("yo")]
  write_tokenizer(TEMPLATE, special=["<|endoftext|>"], texts=[turns[0]["content"]] * 9, tokenizer_class=stated)
  put("config.json", {"model_type": model_type})
  ids = transformers.AutoTokenizer.from_pretrained("tok").apply_chat_template(turns, return_dict=False)
  assert encoder()({"messages": turns})[0] == ids

  if model_type == "qwen3_5":  # whose export has another type, which leaves the class to the folder
    Path("out").mkdir()
    config = load_config(words(DENSE, "tokenizer_path=tok convert_output=out run_name=r"), command="convert")
    export(config.for_data, Path("out"))
    assert transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(turns, return_dict=False) == ids


@pytest.mark.parametrize(
  "make", [write_json, write_pieces, lambda: (write_pieces(), Path("tok/tokenizer_config.json").unlink())]
)
def test_text_that_has_its_bos_and_eos_gets_no_second(make):
  make()
  write_lines("a.jsonl", ["the cat", "<s>the cat</s>", "<s>the cat", "the cat</s>", "the cat</s>\n"])
  bare, *marked, with_line_end = tokens_of("dataset_path=a.jsonl tokenizer_path=tok vocab_size=600")
  assert marked == [bare] * 3
  assert with_line_end[: len(bare)] == bare and with_line_end.count(bare[-1]) == 1


def test_ids_that_the_vocabulary_contradicts_are_warned_of(capsys):
  size = write_json(added_tokens_decoder=numbered(550))
  encoder()
  assert f"'<go>' is {size}, not 550" in capsys.readouterr().err


@pytest.mark.parametrize(
  ("name", "saying"), [("tokenizer_config.json", "is not valid JSON"), ("chat_template.jinja", "has no chat template")]
)
def test_a_file_that_a_failed_copy_left_empty_is_not_taken_as_absent(name, saying, prepare_data):
  write_json()
  put(name, "")
  Path("chats.jsonl").write_text(json.dumps({"messages": TURNS}))
  prepare_data.refuses("use_sft=true dataset_path=chats.jsonl tokenizer_path=tok vocab_size=600", saying=[saying])


@pytest.mark.parametrize("content", ["", '{"chat_template": null}', '{"chat_template": ""}'])
def test_an_own_file_without_a_template_does_not_give_way_to_the_tokenizers(content):
  write_json()
  name = "own.json" if content else "own.jinja"
  put(name, content)
  with pytest.raises(UsageError, match="no chat template"):
    encoder(f"chat_template_path=tok/{name}")


def test_a_prompt_and_completion_without_a_template_are_tokenized_as_text():
  write_pieces(tokenizer_class="LlamaTokenizer", chat_template=None)
  write_lines("a.jsonl", ["say hi to the cat"])
  (ids,) = tokens_of("dataset_path=a.jsonl tokenizer_path=tok vocab_size=600")
  assert encoder()({"prompt": "say hi to the", "completion": " cat"}) == (ids, [0] * (len(ids) - 2) + [1, 1])
