"""These tests hold the rules for the source that import-linter cannot check."""

import ast
import graphlib
import re
import tomllib
from pathlib import Path

import grimp
import pytest

import clickmill

PACKAGE = Path(clickmill.__file__).parent
PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
METADATA_KEY = "clickmill.transform"
"""This key in a Parquet file's metadata only looks like the name of a module."""
LIBRARY_METHODS = {
    "Command": {"get_params", "invoke"},
    "Module": {"forward"},
    "Function": {"forward", "backward"},
    "RawIOBase": {"close", "readable", "readinto", "seek", "seekable", "tell"},
}
"""The methods that libraries document and clickmill overrides, by the name of the base class."""


@pytest.fixture(scope="module")
def modules():
    """Returns the syntax tree of each of clickmill's modules, by the module's name."""
    trees = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        trees[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return trees


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count. Those that only a type checker follows do not."""
    graph = grimp.build_graph("clickmill", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    circles = []
    while circle := find_circle(imports):
        circles.append(" imports ".join(circle))
        imports[circle[0]].remove(circle[1])
    assert not circles, "\n".join(circles)


def find_circle(imports):
    """Returns modules that each import the next and end with the first, or None."""
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_string_names_a_module_that_its_layer_may_not_import(modules):
    """A module's name in a string is an import too, by `import_module` or a child process."""
    contracts = tomllib.loads(PYPROJECT.read_text())["tool"]["importlinter"]["contracts"]
    [layers] = [contract["layers"] for contract in contracts if contract["type"] == "layers"]
    depths = {name: depth for depth, layer in enumerate(layers) for name in layer.split(" | ")}
    offenders = []
    for module, tree in modules.items():
        own = module.removeprefix("clickmill.").partition(".")[0]
        if own not in depths:  # The package's entry points stand above all layers.
            continue
        for node in ast.walk(tree):
            if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
                continue
            match = re.fullmatch(r"clickmill\.(\w+)[\w.:]*", node.value)
            if not match or match[1] == own or match[1] not in depths:
                continue
            if depths[match[1]] <= depths[own] and node.value != METADATA_KEY:
                offenders.append(f"{module}, line {node.lineno}: {node.value}")
    assert not offenders, "\n".join(offenders)


def test_every_public_name_has_a_docstring_in_whole_sentences(modules):
    classes = classes_by_name(modules)
    offenders = []
    for module, tree in modules.items():
        for name, node, owner in [(module, tree, None), *public_definitions(tree, module)]:
            docstring = ast.get_docstring(node)
            if docstring is None:
                if not (owner and is_documented_above(node.name, owner, classes)):
                    offenders.append(f"{name} has no docstring.")
            elif not re.match(r"[A-Z`]", docstring):
                offenders.append(f"{name}: start the docstring with a capital or a backtick.")
            elif not docstring.partition("\n\n")[0].rstrip().endswith("."):
                offenders.append(f"{name}: end the first paragraph with a full stop.")
    if offenders:
        pytest.fail("\n".join([f"{len(offenders)} offenders:", *offenders]), pytrace=False)


def public_definitions(parent, prefix):
    """Yields the full name and node of each public class and function, and a method's class."""
    owner = parent if isinstance(parent, ast.ClassDef) else None
    for node in parent.body:
        if not isinstance(node, (ast.ClassDef, *FUNCTIONS)) or node.name.startswith("_"):
            continue
        # The docstring belongs on the implementation of an overload, and on a property's getter.
        if {last_name(decorator) for decorator in node.decorator_list} & {"overload", "setter"}:
            continue
        yield f"{prefix}.{node.name}", node, owner
        if isinstance(node, ast.ClassDef):
            yield from public_definitions(node, f"{prefix}.{node.name}")


def classes_by_name(modules):
    classes = {}
    for tree in modules.values():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                classes.setdefault(node.name, []).append(node)
    return classes


def is_documented_above(method_name, owner, classes):
    """Returns whether a base class of `owner`, or a protocol that it fits, documents a method.

    The source is parsed rather than imported, because some modules need a GPU or an extra. Of a
    library's base classes, only the methods in LIBRARY_METHODS are therefore known.
    """
    lineage = ancestors(owner, classes)
    base_names = {last_name(base) for node in [owner, *lineage] for base in node.bases}
    if any(method_name in LIBRARY_METHODS.get(name, ()) for name in base_names):
        return True
    available = set().union(*map(member_names, [owner, *lineage]))
    protocols = [
        node
        for nodes in classes.values()
        for node in nodes
        if "Protocol" in map(last_name, node.bases) and methods(node).keys() <= available
    ]
    return any(
        method_name in methods(node) and ast.get_docstring(methods(node)[method_name])
        for node in lineage + protocols
    )


def ancestors(class_node, classes):
    """Returns the classes in clickmill that a class inherits from, directly or not."""
    bases = [node for base in class_node.bases for node in classes.get(last_name(base), [])]
    bases = [node for node in bases if node is not class_node]
    return bases + [ancestor for base in bases for ancestor in ancestors(base, classes)]


def methods(class_node):
    return {node.name: node for node in class_node.body if isinstance(node, FUNCTIONS)}


def member_names(class_node):
    """Returns the names of a class's methods and attributes, since either may fit a property."""
    names = set(methods(class_node))
    for node in ast.walk(class_node):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(last_name(node))
    return names


def last_name(expression):
    """Returns `C` for an expression such as `C`, `a.b.C`, `C[T]` or `C(x)`."""
    return re.split(r"[\[(]", ast.unparse(expression))[0].rpartition(".")[2]
