"""Only trainexport/_torch/ uses torch's private names, or changes anything for the whole process.

To list what breaks the rule, with file and line: python tests/_torch/test_boundary.py

A name is private if it has one leading underscore and no class of ours defines it. An ATen operator such as
``aten._softmax`` is not private if it has a row in the operator table, as its name is then part of the stored format.
Nor are the CTC kernels, which the code in an artifact calls.
"""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from trainexport.ops import rows

PACKAGE = Path(__file__).parents[2] / "trainexport"
HOME = PACKAGE / "_torch"

STORED_OPERATORS = {row.name for row in rows("aten")} | {"_assert_async", "_ctc_loss", "_ctc_loss_backward"}
DOCUMENTED_BY_PYTHON = {"_asdict", "_field_defaults", "_fields", "_getframe", "_make", "_replace", "_thread"}
UNSTABLE_MODULES = ("torch.fx.experimental", "torchgen", "functorch")
PROCESS_WIDE = """
    unittest.mock mock logging.disable logging.basicConfig
    os.putenv os.environ.update os.environ.setdefault os.environ.pop sys.set* gc.disable gc.freeze
    torch.library torch.set_* torch.*.set_* torch.backends.*.flags torch.backends.*.enable_*
    torch.use_deterministic_algorithms torch.seed torch.manual_seed torch.*.manual_seed* torch.*.register_module_*
""".split()
HARMLESS = {"torch.set_grad_enabled", "torch.library.infer_schema"}
PROCESS_WIDE_METHODS = {"addHandler", "malloc", "mallopt", "MKL_Set_Num_Threads_Local", "py_impl"}
TEXT_METHODS = {"endswith", "startswith", "removesuffix", "removeprefix", "partition", "rpartition", "replace", "split"}


def is_private(name: str) -> bool:
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def class_members(trees: Iterable[ast.AST]) -> set[str]:
    """The names of classes, their methods and fields, and the attributes that are set on ``self``."""
    found = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Attribute(value=ast.Name("self" | "cls"), ctx=ast.Store()):
                found.add(node.attr)
            case ast.ClassDef():
                found.add(node.name)
                for statement in node.body:
                    match statement:
                        case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                            found.add(name)
    return found


def imported_names(node: ast.AST) -> Iterator[tuple[str, str, str]]:
    """For each name in an import statement: the name that it binds, what that stands for, and all that it loads."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            bound = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or bound, bound, alias.name
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            path = f"{node.module}.{alias.name}"
            yield alias.asname or alias.name, path, path


class SourceFile:
    """One file's syntax tree, and what its imported names and their aliases stand for."""

    def __init__(self, tree: ast.AST, members: set[str]) -> None:
        self.tree = tree
        self.members = members
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.meanings = {name: path for node in ast.walk(tree) for name, path, _ in imported_names(node)}
        for node in ast.walk(tree):
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    if self.path(value).startswith("torch") and isinstance(self.parents[node], ast.Module):
                        self.meanings[name] = self.path(value)

    def path(self, node: ast.AST | None) -> str:
        """The full dotted name of an expression that starts at an imported name. For any other, it is empty."""
        if isinstance(node, ast.Name):
            return self.meanings.get(node.id, "")
        if isinstance(node, ast.Attribute) and self.path(node.value):
            return f"{self.path(node.value)}.{node.attr}"
        return ""

    def findings(self) -> list[tuple[int, str]]:
        checks = (self.private_imports, self.private_attributes, self.private_strings, self.switches, self.assignments)
        return sorted({(node.lineno, text) for node in ast.walk(self.tree) for check in checks for text in check(node)})

    def private_imports(self, node: ast.AST) -> Iterator[str]:
        for _, _, path in imported_names(node):
            parts = set(path.split(".")) - DOCUMENTED_BY_PYTHON
            if "trainexport" not in parts and (any(map(is_private, parts)) or path.startswith(UNSTABLE_MODULES)):
                yield f"private import {path}"

    def private_attributes(self, node: ast.AST) -> Iterator[str]:
        if not isinstance(node, ast.Attribute):
            return
        owner = self.path(node.value)
        if owner.endswith(".aten"):
            allowed = STORED_OPERATORS
        elif owner and not owner.startswith("trainexport"):
            allowed = DOCUMENTED_BY_PYTHON
        else:
            allowed = DOCUMENTED_BY_PYTHON | self.members
        if (is_private(node.attr) and node.attr not in allowed) or self.path(node) in UNSTABLE_MODULES:
            yield f"private attribute {ast.unparse(node)}"

    def private_strings(self, node: ast.AST) -> Iterator[str]:
        """A string that spells a private name can reach ``getattr``, ``vars`` or ``import_module`` from anywhere."""
        match node:
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.JoinedStr([ast.Constant("_"), *_]), *_]):
                yield f"private name in {ast.unparse(node)}"
        if not isinstance(node, ast.Constant) or not isinstance(node.value, str) or self.is_piece_of_text(node):
            return
        if any(name.startswith(node.value) for name in STORED_OPERATORS):
            return  # it names a family of them, such as "_upsample_nearest_exact"
        if re.fullmatch(r"(aten\.|torch\.[\w.]*)?_[\w.]*", node.value):
            names = set(node.value.split(".")) - STORED_OPERATORS - DOCUMENTED_BY_PYTHON - self.members
            if any(map(is_private, names)):
                yield f"private name in the string {node.value!r}"

    def is_piece_of_text(self, node: ast.AST) -> bool:
        """Whether a string is only part of a name, as in ``name.endswith("_backward")``."""
        match self.parents[node]:
            case ast.JoinedStr() | ast.BinOp(op=ast.Add()) | ast.AugAssign():
                return True
            case ast.Call(func=ast.Attribute(attr=method)):
                return method in TEXT_METHODS
            case ast.Tuple() as options:
                return self.is_piece_of_text(options)
        return False

    def switches(self, node: ast.AST) -> Iterator[str]:
        if not isinstance(node, ast.Name | ast.Attribute):
            return
        if isinstance(node, ast.Attribute) and node.attr in PROCESS_WIDE_METHODS:
            yield f"process-wide {node.attr}"
        path = self.path(node)
        is_whole = not isinstance(self.parents[node], ast.Attribute)
        is_listed = any(fnmatchcase(path, each) or fnmatchcase(path, f"{each}.*") for each in PROCESS_WIDE)
        if is_whole and is_listed and path not in HARMLESS:
            yield f"process-wide {path}"

    def assignments(self, node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Attribute(owner, ctx=ast.Store() | ast.Del()) | ast.Subscript(owner, ctx=ast.Store() | ast.Del()):
                pass
            case ast.Call(func=ast.Name("setattr" | "delattr"), args=[owner, *_]):
                pass
            case _:
                return
        if self.path(owner):
            yield f"assignment into {self.path(owner)}"


def package_findings() -> list[str]:
    files = [file for file in sorted(PACKAGE.rglob("*.py")) if not file.is_relative_to(HOME)]
    trees = {file: ast.parse(file.read_text()) for file in files}
    members = class_members(trees.values())
    found = []
    for file, tree in trees.items():
        for line, text in SourceFile(tree, members).findings():
            found.append(f"{file.relative_to(PACKAGE.parent)}:{line}: {text}")
    return found


def snippet_findings(code: str) -> list[tuple[int, str]]:
    tree = ast.parse(code)
    return SourceFile(tree, class_members([tree])).findings()


def test_the_rest_of_the_package_uses_no_private_name_and_patches_nothing():
    found = package_findings()
    assert not found, "Move these into trainexport/_torch/:\n" + "\n".join(found)


def test_the_folder_imports_nothing_of_ours_but_errors():
    nodes = (node for file in HOME.rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    ours = {path for node in nodes for _, _, path in imported_names(node) if path.startswith("trainexport")}
    assert {path.split(".")[1] for path in ours} <= {"_torch", "errors"}


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "from torch.utils import _pytree as pytree",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "from torch.fx import experimental",
        "import torchgen.model",
        "import torch; torch.fx.experimental.proxy_tensor.make_fx",
        "import torch; torch._check(True)",
        "import torch\nclass Ours:\n  def _check(self): torch._check(True)",
        "operator._schema",
        "class Layer(Module):\n  def forward(self): return self._modules",
        "import torch; torch.ops.aten._unsafe_view.default",
        "import torch; aten = torch.ops.aten; aten._unsafe_view",
        "op == 'aten._unsafe_view.default'",
        "getattr(module, '_orig_mod', module)",
        "hasattr(module, '_orig_mod')",
        "setattr(tensor, '_is_param', True)",
        "getattr(scheduler, f'_{name}')",
        "vars(module)['_buffers']",
        "module.__dict__.get('_buffers')",
        "[getattr(optimizer, name) for name in ('step', '_init_group')]",
        "import_module('torch._dynamo')",
        "from unittest import mock; mock.patch.object(a, 'b', c)",
        "from unittest.mock import patch as p; p('a.b')",
        "import torch; torch.Tensor.add = mine",
        "from torch import Tensor; setattr(Tensor, name, mine)",
        "from torch import nn; del nn.Module.train",
        "import torch; torch.backends.cudnn.benchmark = True",
        "import os; os.environ['A'] = '1'",
        "import warnings; warnings.showwarning = mine",
        "import torch; torch.set_num_threads(1)",
        "import torch as t; t.backends.mha.set_fastpath_enabled(False)",
        "import torch\nwith torch.backends.mkldnn.flags(enabled=False): pass",
        "import torch; torch.default_generator.manual_seed(0)",
        "from torch import manual_seed; manual_seed(0)",
        "import torch; torch.library.Library('ours', 'DEF')",
        "from torch.library import custom_op\n@custom_op('a::b')\ndef b(): pass",
        "import logging; logging.disable(logging.ERROR)",
        "log.addHandler(mine)",
        "libc.mallopt(1, 2)",
    ],
)
def test_the_check_finds(code):
    assert snippet_findings(code)


@pytest.mark.parametrize(
    "code",
    [
        "import torch; torch.add(a, b); torch.__version__",
        "from trainexport._torch import tracing; tracing.quiet()",
        "from trainexport._torch.fakes import new_size",
        "class Ours:\n  def __init__(self): self._size = 1\nours._size; getattr(ours, '_size')",
        "class Ours:\n  _size: int\n  def _grow(self): pass\nours._grow(ours._size)",
        "import torch; aten = torch.ops.aten; aten._softmax.default; aten.__lshift__",
        "op in ('aten._softmax.default', '_log_softmax')",
        "name.endswith(('_backward', '_like')); name + '_backward'; f'{name}_backward'; name.strip('_')",
        "row._replace(a=1); hasattr(row, '_fields')",
        "import torch; torch.Generator().manual_seed(0); torch.get_num_threads()",
        "import torch\nwith torch.no_grad(), torch.set_grad_enabled(True): pass",
        "import torch; torch.backends.mkldnn.enabled; torch.library.infer_schema(f)",
        "import os; os.environ.get('CXX')",
        "layer.weight = weight; setattr(layer, name, weight); table[key] = 1",
        "import logging; logging.getLogger(__name__).debug('a')",
    ],
)
def test_the_check_lets_through(code):
    assert snippet_findings(code) == []


def test_a_finding_has_its_line():
    assert snippet_findings("import torch\n\ntorch._check(True)") == [(3, "private attribute torch._check")]


if __name__ == "__main__":
    findings = package_findings()
    print(*findings, f"{len(findings)} found", sep="\n")
    sys.exit(1 if findings else 0)
