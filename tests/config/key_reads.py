"""Finds the keys that a source file reads, from its syntax tree. A mention in a list or a message is no read."""

import ast

from MaxText.config.schema import SECTION_OF, SECTIONS

KEY_OF_ATTRIBUTE = {key.rpartition(".")[2]: key for key in SECTION_OF}
SECTION_OF_CLASS = {section.__name__: name for name, section in SECTIONS.items()}


def bindings(tree):
  """Each name or attribute that the file assigns or annotates, with the expression for its value or its type."""
  for node in ast.walk(tree):
    if isinstance(node, ast.arg) and node.annotation:
      yield node.arg, node.annotation
    elif isinstance(node, ast.AnnAssign):
      yield ast.unparse(node.target), node.annotation
    elif isinstance(node, ast.ClassDef):
      yield "self", ast.Name(node.name)
    elif isinstance(node, ast.Assign):
      target = node.targets[0]
      is_parallel = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
      pairs = zip(target.elts, node.value.elts) if is_parallel else [(target, node.value)]
      yield from ((ast.unparse(name), value) for name, value in pairs)


def last_name(node):
  return getattr(node, "attr", None) or getattr(node, "id", None)


def section_of(expression):
  """The section that `config.data`, or the type `DataKeys`, stands for."""
  name = last_name(expression)
  return name if isinstance(expression, ast.Attribute) and name in SECTIONS else SECTION_OF_CLASS.get(name)


def keys_read(source):
  """Those read as `config.section.key`, through a name for the section, as `config["key"]` or `config.part("key")`."""
  tree = ast.parse(source)
  aliases = {(name.rpartition(".")[2], section_of(value)) for name, value in bindings(tree)}

  read = set()
  for node in ast.walk(tree):
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and node.attr in KEY_OF_ATTRIBUTE:
      section = SECTION_OF[KEY_OF_ATTRIBUTE[node.attr]]
      if section_of(node.value) == section or (last_name(node.value), section) in aliases:
        read.add(KEY_OF_ATTRIBUTE[node.attr])
    elif isinstance(node, ast.Subscript) and last_name(node.value) in ("config", "_config", "settings", "given"):
      read.add(getattr(node.slice, "value", None))
    elif isinstance(node, ast.Call) and last_name(node.func) == "part" and node.args:
      read.add(getattr(node.args[0], "value", None))
  return read & SECTION_OF.keys()
