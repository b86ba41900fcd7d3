"""Models for the GPU's tests. Each function gives a model that returns its loss, and a maker of batches."""

import torch
import torch.nn.functional as F
from torch import nn

from cases.workloads import Classifier, labelled


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
    layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Classifier(layers, nn.Flatten(), nn.Linear(320, 10)), labelled(4, 10, 32)


class Outputs(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x):
        return self.recurrent(x)[0]


def recurrent(kind=nn.LSTM, **options):
    layer = kind(16, 32, batch_first=True, **options)
    width = layer(torch.ones(1, 8, 16))[0].numel()
    return Classifier(Outputs(layer), nn.Flatten(), nn.Linear(width, 10)), labelled(4, 8, 16)


class Attending(nn.Module):
    """``kind`` is "causal", "masked" or "grouped"."""

    def __init__(self, kind, dropout):
        super().__init__()
        self.kind, self.dropout = kind, dropout
        self.parts, self.norm = nn.Linear(16, 48), nn.LayerNorm(16)

    def forward(self, x):
        query, key, value = (each.unflatten(2, (2, 8)).transpose(1, 2) for each in self.parts(x).split(16, 2))
        options = {"attn_mask": x[:, None, None, :, 0] > -1} if self.kind == "masked" else {"is_causal": True}
        if self.kind == "grouped":
            key, value, options = key[:, :1], value[:, :1], {"enable_gqa": True}
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout * self.training, **options)
        return self.norm(attended.transpose(1, 2).flatten(2))


def attending(kind, dropout=0.2):
    return Classifier(Attending(kind, dropout), nn.Flatten(), nn.Linear(160, 10)), labelled(4, 10, 16)


STOCK = "SGD Adam AdamW Adagrad Adadelta Adamax NAdam RAdam RMSprop Adafactor Muon".split()


def optimizers(name, model, **options):
    """Muon takes only matrices, so AdamW gets the rest. ``options`` go to those that have kernels for lists."""
    parameters = list(model.parameters())
    if name != "Muon":
        return [getattr(torch.optim, name)(parameters, 0.01, **options, **({"momentum": 0.9} if name == "SGD" else {}))]
    others = torch.optim.AdamW([each for each in parameters if each.dim() != 2], 0.01, **options)
    return [torch.optim.Muon([each for each in parameters if each.dim() == 2], 0.01), others]
