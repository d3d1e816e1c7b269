"""An independent model in NumPy: one document at a time, one token at a time through the experts, in float64."""

import numpy as np


def softmax(x):
  e = np.exp(x - x.max(-1, keepdims=True))
  return e / e.sum(-1, keepdims=True)


def capped(x, cap):
  return cap * np.tanh(x / cap) if cap else x


def norm(c, x, w):
  return x / np.sqrt((x**2).mean(-1, keepdims=True) + c["normalization_layer_epsilon"]) * w["scale"]


def frequency(c, pair, dim):
  base = c["rope_max_timescale"]
  plain = base ** (-2 * pair / dim)
  if c["rope_type"] == "llama3.1":
    wavelength = 2 * np.pi / plain
    smooth = (8192 / wavelength - 1) / 3
    return plain if wavelength < 2048 else plain / 8 if wavelength > 8192 else (1 - smooth) * plain / 8 + smooth * plain
  if c["rope_type"] == "yarn":
    ends = [c["original_max_position_embeddings"] / (2 * np.pi * c[key]) for key in ("beta_fast", "beta_slow")]
    low, high = dim * np.log(ends) / (2 * np.log(base))
    low, high = (np.floor(low), np.ceil(high)) if c["rope_truncate"] else (low, high)
    return np.interp(pair, [max(low, 0), min(high, dim - 1)], [plain, plain / c["rope_factor"]])
  return plain


def rotate(c, x):
  dim = x.shape[-1]
  neighbours = c["rope_interleave"] and c["rope_type"] != "default"
  pairs = x[..., ::2] + 1j * x[..., 1::2] if neighbours else x[..., : dim // 2] + 1j * x[..., dim // 2 :]
  angles = np.outer(
    np.arange(len(x)) / c["rope_linear_scaling_factor"], [frequency(c, i, dim) for i in range(dim // 2)]
  )
  turned = pairs * np.exp(1j * angles)[:, None] * (1 + 0.1 * np.log(c["rope_factor"]) * c["rope_attention_scaling"])
  return np.concatenate([turned.real, turned.imag], -1)


def attention(c, x, w):
  def project(x, name):
    return np.tensordot(x, w[name]["kernel"], 1)

  if c["attention_type"] == "mla":
    plain, rank = c["qk_nope_head_dim"], c["kv_lora_rank"]
    q = project(norm(c, project(x, "wq_a"), w["q_norm"]), "wq_b") if c["q_lora_rank"] else project(x, "query")
    latent = project(x, "wkv_a")
    k, v = np.split(project(norm(c, latent[:, :rank], w["kv_norm"]), "wkv_b"), [plain], -1)
    q = np.concatenate([q[..., :plain], rotate(c, q[..., plain:])], -1)
    k = np.concatenate([k, rotate(c, latent[:, None, rank:]).repeat(k.shape[1], 1)], -1)
    extended = c["max_position_embeddings"] > c["original_max_position_embeddings"]
    q = q / np.sqrt(q.shape[-1]) * (1 + extended * 0.1 * c["mscale"] * np.log(c["rope_factor"])) ** 2
  else:
    q, k, v = rotate(c, project(x, "query")), rotate(c, project(x, "key")), project(x, "value")
  out = np.zeros((*q.shape[:2], v.shape[2]))
  for token, head in np.ndindex(q.shape[:2]):
    first = max(token + 1 - c["sliding_window_size"], 0) if c["sliding_window_size"] else 0
    if c["attention_type"] == "chunk":
      first = token - token % c["chunk_attn_window_size"]
    seen = slice(first, token + 1), head * k.shape[1] // q.shape[1]
    out[token, head] = softmax(capped(k[seen] @ q[token, head], c["attn_logits_soft_cap"])) @ v[seen]
  return np.tensordot(out, w["out"]["kernel"], 2)


def swiglu(x, gate, up, down):
  return (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down


def mlp(x, w):
  if "wi" in w:
    return np.maximum(x @ w["wi"]["kernel"], 0) @ w["wo"]["kernel"]
  return swiglu(x, *(w[name]["kernel"] for name in ("wi_0", "wi_1", "wo")))


def experts(c, x, w):
  """One token's result, its picks and its router probabilities."""
  logits, kind = x @ w["gate"]["kernel"], c["routed_score_func"]
  scores = 1 / (1 + np.exp(-logits)) if kind == "sigmoid" else softmax(logits)
  biased, allowed = scores + w["gate"].get("bias", 0), np.arange(len(scores))
  if c["n_routing_groups"] > 0:
    groups = np.split(allowed, c["n_routing_groups"])
    groups.sort(key=lambda group: -np.sort(biased[group])[-2 if kind == "sigmoid" else -1 :].sum())
    allowed = np.concatenate(groups[: c["topk_routing_group"]])
  chosen = sorted(allowed, key=lambda expert: -biased[expert])[: c["num_experts_per_tok"]]
  gates = {"": softmax(logits[chosen]), "softmax": scores[chosen], "sigmoid": scores[chosen] / scores[chosen].sum()}
  y = sum(gate * swiglu(x, w["wi_0"][e], w["wi_1"][e], w["wo"][e]) for gate, e in zip(gates[kind], chosen))
  return y * c["routed_scaling_factor"], np.isin(np.arange(len(scores)), chosen), scores / scores.sum()


def forward(c, params, tokens):
  """Logits, and for each MoE layer the picks and the probabilities [tokens, experts]. Takes unscanned weights."""
  decoder, table = params["decoder"], np.float64(params["token_embedder"]["embedding"])
  x, routes = table[tokens], []
  for w in (decoder[name] for name in sorted(decoder) if "layers_" in name):
    x = x + attention(c, norm(c, x, w["pre_self_attention_layer_norm"]), w["self_attention"])
    normed, block = norm(c, x, w["post_self_attention_layer_norm"]), w.get("DeepSeekMoeBlock_0", w)
    if "MoeBlock_0" in block:
      y, *route = map(np.array, zip(*(experts(c, token, block["MoeBlock_0"]) for token in normed)))
      x = x + y
      routes.append(route)
    x = x + sum(mlp(normed, block[name]) for name in ("mlp", "shared_experts") if name in block)
  tied = table.T / np.sqrt(table.shape[1]) ** c["normalize_embedding_logits"]
  output = tied if c["logits_via_embedding"] else decoder["logits_dense"]["kernel"]
  return capped(norm(c, x, decoder["decoder_norm"]) @ output, c["final_logits_soft_cap"]), np.array(routes)
