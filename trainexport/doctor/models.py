"""The doctor's models. Each takes inputs and labels, and returns its loss.

They have no ReLU and no max pooling, at whose near ties rounding could move a gradient by more than an error does.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES = 10


class Classifier(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(inputs), labels)


def mlp(width: int) -> Classifier:
    return Classifier(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, CLASSES))


def cnn(width: int, side: int) -> Classifier:
    """For square images with three channels."""
    layers: list[nn.Module] = []
    for before, after in ((3, width), (width, 2 * width)):
        layers += [
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.SiLU(),
            nn.AvgPool2d(2),
        ]
    return Classifier(*layers, nn.Flatten(), nn.Linear(2 * width * (side // 4) ** 2, CLASSES))


class LastOfLstm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, sequences: Tensor) -> Tensor:
        return self.lstm(sequences)[0][:, -1]


def lstm(width: int) -> Classifier:
    return Classifier(LastOfLstm(width), nn.Linear(width, CLASSES))


class Block(nn.Module):
    def __init__(self, width: int, attention_dropout: float, dropout: float) -> None:
        super().__init__()
        self.heads, self.attention_dropout = max(2, width // 64), attention_dropout
        self.norm = nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        parts = self.qkv(self.norm(hidden)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        rate = self.attention_dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=rate, is_causal=True)
        hidden = hidden + self.dropout(self.projection(attended.transpose(1, 2).flatten(2)))
        return hidden + self.dropout(self.mlp(hidden))


class Gpt(nn.Module):
    def __init__(
        self, words: int, length: int, width: int, depth: int, attention_dropout: float = 0.0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(words, width), nn.Parameter(0.1 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, attention_dropout, dropout) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.norm(self.blocks(self.embedding(tokens) + self.positions)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
