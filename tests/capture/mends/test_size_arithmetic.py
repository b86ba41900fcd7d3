"""What a model's Python code does with a dynamic size is right at every size that the artifact accepts."""

import copy
import math
import random

import pytest
import torch
from torch import nn

import trainexport
from cases.oracle import assert_trains_as_eager
from trainexport._torch import fakes
from trainexport.capture.expressions import print_size
from trainexport.capture.mends.size_arithmetic import as_in_python
from trainexport.ir import sizes

EXAMPLE, LARGEST = 8, 70
STAY_DYNAMIC = """
    round(n,-1) round(7*n,-2) round(5-n,-1) round(n,1) round(n/2) round(n/3,1) round(n*2.5,-1) divmod(n,3)[1]
    divmod(50,n)[0] n**2 (5-n)**3 n**0.5 n**-1 0.9**n n<<2 (5-n)>>1 1000>>n%8 (1<<n%8)//3 -n//3 n//-3 n//2//-3 -n%3 n%-3
    (5-n)//(n+1) (5-n)%(n+1) -(-n//4) n//2.0 n//1.5 (5-n)//2.0 abs(5-n) math.floor((5-n)/3) math.ceil(n/3)
    math.trunc((5-n)/3) math.ceil(n*0.1*3) math.trunc((n*0.1+1)*10) math.floor(n*0.7+n*0.3) math.floor(n*(1/3))
    math.ceil(n*(1/7)*7) math.prod([n,n])
""".split()
MAY_PIN = """
    int(n) int(-n/3) float(n) n//0.1 math.floor(n%2.5) (n/4)%1==0.5 -2//n//(-3//n) n**12%7 3**n%7 pow(n,2,5)
    math.sqrt(n) math.log2(n) math.gcd(n,4) n.bit_length() max(n,5) (n>5)*2.5 len(str(n)) len(repr(n)) len(f'{n}')
    int(str(n)) str(n)=='16' {'8':1}.get(str(n),2) len(bin(n))
""".split()


def function_of(text):
    return eval(compile(f"lambda n: {text}", "model.py", "eval"), {"math": math})


def accepted_sizes(text):
    """Traces the expression, and compares what a graph would hold with Python at each size that is left."""
    function, mode = function_of(text), fakes.new_fake_mode()
    size = fakes.new_size(mode, "n", EXAMPLE, 2, None)
    symbol = fakes.expression_of(size)
    with as_in_python():
        traced = function(size)
    symbolic = isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool)
    stored = print_size(fakes.expression_of(traced), {symbol: "n"}) if symbolic else repr(traced)
    conditions = [print_size(each, {symbol: "n"}) for each in fakes.size_assumptions(mode)]
    low, high = fakes.size_range(mode, symbol)
    accepted = []
    for n in range(low, min(high or LARGEST, LARGEST) + 1):
        try:
            expected = function(n)
        except ZeroDivisionError:
            continue
        if all(sizes.evaluate(condition, {"n": n}) for condition in conditions):
            assert sizes.evaluate(stored, {"n": n}) == expected, f"{text} became {stored}, at {n}"
            accepted.append(n)
    return accepted


@pytest.mark.parametrize("text", STAY_DYNAMIC)
def test_right_at_every_size(text):
    assert accepted_sizes(text) == list(range(2, LARGEST + 1))


@pytest.mark.parametrize("text", MAY_PIN)
def test_right_at_the_sizes_that_are_left(text):
    assert EXAMPLE in accepted_sizes(text)


def test_a_size_in_a_message_stays_dynamic():
    assert len(accepted_sizes("(f'got {n} rows', n)[1]")) == LARGEST - 1


def random_expression(generator, depth):
    if not depth:
        return generator.choice(["n", "n", "n", "n", "2", "3", "7", "(-1)", "(-4)", "0.1", "2.5"])
    operation = generator.choice(["+", "-", "*", "/", "//", "//", "%", "abs", "round", "math.ceil", "math.trunc"])
    first, second = (random_expression(generator, each) for each in (depth - 1, generator.randrange(depth)))
    return f"{operation}({first})" if operation[0].isalpha() else f"({first} {operation} {second})"


def test_random_expressions():
    generator, compared = random.Random(0), 0
    for _ in range(150):
        text = random_expression(generator, 3)
        try:
            function_of(text)(EXAMPLE)
        except ZeroDivisionError:
            continue
        compared += len(accepted_sizes(text)) > 1
    assert compared > 50


class Scaled(nn.Module):
    """Each expression of the batch size scales one output."""

    def __init__(self):
        super().__init__()
        self.functions, self.layer = [*map(function_of, STAY_DYNAMIC)], nn.Linear(3, len(STAY_DYNAMIC))

    def forward(self, x):
        numbers = [torch.full((), function(x.shape[0]), dtype=torch.float64) for function in self.functions]
        return (self.layer(x) * torch.stack(numbers).cos().float()).square().mean()


@pytest.mark.parametrize(
    "backend", ["fx", *(pytest.param(name, marks=pytest.mark.slow) for name in ("onnx", "native"))]
)
def test_each_backend_computes_them_as_python_does(backend, out):
    model = Scaled()
    options = {"optimizer": {"name": "sgd", "lr": 0.1}, "onnx": backend == "onnx", "native": backend == "native"}
    trainexport.build(model, out, (torch.randn(EXAMPLE, 3),), **options)
    model, batches = copy.deepcopy(model), [(torch.randn(n, 3),) for n in range(2, 50)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert_trains_as_eager(trainexport.load(out, backend=backend), model, optimizer, batches)
