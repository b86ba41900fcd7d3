"""A small language model with a frozen base, a tied head of many classes, and a low-rank adapter."""

import torch
import torch.nn.functional as F
from torch import nn

CLASSES, WIDTH = 2100, 40  # neither is a whole number of blocks or groups
FREE = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}


class Adapted(nn.Module):
    def __init__(self, classes=CLASSES, width=WIDTH, tied=True, trains_head=False):
        super().__init__()
        self.table, self.norm = nn.Embedding(classes, width), nn.LayerNorm(width)
        self.mix, self.up, self.down = (nn.Linear(*sides) for sides in ((width, width), (width, 96), (96, width)))
        self.head = nn.Linear(width, classes, bias=not tied)
        self.table.weight.data *= 0.2
        if tied:
            self.head.weight = self.table.weight
        self.requires_grad_(False)
        self.head.requires_grad_(trains_head)
        self.narrow, self.widen = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)

    def logits(self, ids):
        x = self.table(ids)
        x = x + self.mix(x) + self.widen(self.narrow(x))
        heads = x.unflatten(2, (2, -1)).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(self.norm(x + self.down(F.silu(self.up(x)))))

    def forward(self, ids, labels):
        return F.cross_entropy(self.logits(ids).flatten(0, 1), labels.flatten())


def text(rows, length, ignored=0.4, classes=CLASSES):
    ids, labels = torch.randint(classes, (2, rows, length))
    labels[torch.rand(rows, length) < ignored] = -100
    labels[0, 0] = classes - 1
    return ids, labels
