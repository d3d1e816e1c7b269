"""What a file's name says: its format, its compression, its split, and whether it is data at all."""

import re

_FORMATS = {
  "txt": "txt",
  "jsonl|ndjson": "jsonl",
  "json": "json",
  "csv": "csv",
  "tsv": "tsv",
  "parquet": "parquet",
  "arrow|feather": "arrow",
  "array_?record": "arrayrecord",
  "tfrecords?": "tfrecord",
}
SUFFIXES = ".txt, .jsonl, .json, .csv, .tsv, .parquet, .arrow, .array_record, .tfrecord or .bin"
_COMPRESSIONS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd"}
# A shard's number may follow the format's suffix.
_SUFFIX = re.compile(rf"\.({'|'.join(_FORMATS)})(-\d+(?:-of-\d+)?)?(?:\.(?:{'|'.join(_COMPRESSIONS)}))?\Z", re.I)

_SIDE_FILES = re.compile(
  r"""(dataset_(info|infos|dict)|sharding_report|tokenizer|(tokenizer|generation|adapter)_config)\.json
  | (special_tokens_map|added_tokens|.*\.(safetensors|bin)\.index)\.json | .*\.labels\.txt | README\.md | meta\.pkl
  | [0-9a-f]{32}(-[0-9a-f]+)?\.(tokens|rows|content|listing)(\.\w+\.partial)?
  | cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow
  | _SUCCESS | _(common_)?metadata | .*\.(crc|lock) | Thumbs\.db | desktop\.ini | ~\$.* | __MACOSX | __pycache__""",
  re.X,
)
_NOTICES = "LICEN[CS]ES?|COPYING|COPYRIGHT|NOTICE|README|CHANGELOG|CITATION|AUTHORS|CONTRIBUTORS|MANIFEST"
_DOUBTFUL_FILES = re.compile(
  rf"""(?i:({_NOTICES}|requirements|robots|checksums?|(md5|sha\d*)sums?)(\.(txt|md|rst))?) | ({_NOTICES})[-_.].*\.txt
  | (features|state|metadata|config|vocab)\.json | metadata\.csv | (merges|vocab)\.txt""",
  re.X,
)
_MODEL_FILES = re.compile(r"(\w+_model|model|training_args|optimizer|scheduler)(-\d+-of-\d+)?\.bin")


def format_of(name: str) -> str:
  """Empty if the name does not say."""
  if name.lower().endswith(".bin"):
    return "flat"
  match = _SUFFIX.search(name)
  return next(kind for suffix, kind in _FORMATS.items() if re.fullmatch(suffix, match[1], re.I)) if match else ""


def compression_of(name: str) -> str:
  """Empty if there is none."""
  return _COMPRESSIONS.get(name.rpartition(".")[2].lower(), "") if "." in name else ""


def without_format(name: str) -> str:
  """What copies of a file in other formats or compressions are also called."""
  return _SUFFIX.sub(r"\2", name)


def is_side_file(name: str) -> bool:
  """Whether only a tool would give a file or folder this name."""
  return name.startswith(".") or bool(_SIDE_FILES.fullmatch(name))


def is_model_file(name: str) -> bool:
  return bool(_MODEL_FILES.fullmatch(name))


def is_doubtful(name: str) -> bool:
  """Whether the name is most often that of a notice or of a tool's file, though it could be that of data."""
  return bool(_DOUBTFUL_FILES.fullmatch(name)) or is_model_file(name)
