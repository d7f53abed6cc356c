"""A small character-level GPT, and real text for it that needs no download."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn import functional

if TYPE_CHECKING:
    import datasets

VOCABULARY = 128  # ASCII


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        output: torch.Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        output: torch.Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        return output


class SmallGPT(nn.Module):
    """Called with token ids, it gives the loss of predicting each next one."""

    def __init__(self, width: int = 128, depth: int = 4, heads: int = 4, context: int = 128) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1], device=input_ids.device))
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), input_ids[:, 1:].flatten())


def ascii_ids(text: str) -> list[int]:
    return list(text.encode("ascii", "ignore"))


def python_docs(context: int = 128, encode: Callable[[str], Sequence[int]] = ascii_ids) -> datasets.Dataset:
    """The topics of Python's built-in help, cut into rows of `context` tokens."""
    import datasets

    rows: dict[str, list[object]] = {"input_ids": [], "topic": []}
    for topic, text in sorted(topics.items()):
        ids = encode(" ".join(text.split()))
        for start in range(0, len(ids) - context + 1, context):
            rows["input_ids"].append(ids[start : start + context])
            rows["topic"].append(topic)
    return datasets.Dataset.from_dict(rows)
