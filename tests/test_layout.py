import ast
import re

import networkx as nx

from benchmarks.harness import REPOSITORY_ROOT
from sparkrec import config
from sparkrec.cli import parser

# A module may import only from its own layer and from earlier ones.
LAYERS = [
    "errors progress limits config options",
    "linalg",
    "dataset",
    "graph",
    "rating",
    "model",
    "migrations",
    "ranking",
    "methods",
    "parsing",
    "recommender",
    "spark",
    "storage",
    "readers",
    "stages",
    "pipeline",
    "model_loading",
    "scoring",
    "evaluation",
    "report",
    "estimator cli __init__ __main__",
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names.split()}


def list_imports():
    """Yield (importing module, imported name), both as dotted paths."""
    for file in (REPOSITORY_ROOT / "sparkrec").rglob("*.py"):
        module = ".".join(file.relative_to(REPOSITORY_ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{name.name}") for name in node.names)
            elif isinstance(node, ast.Import):
                yield from ((module, name.name) for name in node.names)


def get_layer(name):
    return LAYER_INDICES[name.split(".")[1]]


def test_modules_import_only_from_earlier_layers():
    for module, imported in list_imports():
        if imported.startswith("sparkrec."):
            assert get_layer(imported) <= get_layer(module), (module, imported)
            if module.startswith("sparkrec.stages."):
                assert imported.split(".")[1] not in ("stages", "parsing", "storage", "readers"), (
                    module,
                    imported,
                )
        if imported.split(".")[0] == "pyspark":
            assert get_layer(module) >= LAYER_INDICES["spark"], module


def test_modules_have_no_import_cycle():
    """Lazy imports, imports inside functions and imports for type checking all count."""
    imports = [(module.removesuffix(".__init__"), name) for module, name in list_imports()]
    graph = nx.DiGraph()
    graph.add_nodes_from(module for module, _ in imports)
    for module, name in imports:
        imported_module = name if name in graph else name.rpartition(".")[0]
        if imported_module in graph:
            graph.add_edge(module, imported_module)
    assert graph.has_edge("sparkrec.cli.main", "sparkrec.cli.job")  # a lazy import
    assert list(nx.simple_cycles(graph)) == []


def test_the_recommender_imports_only_modules_that_need_no_spark():
    graph = nx.DiGraph(list_imports())
    # Importing a name imports the module that defines it.
    graph.add_edges_from([(name, name.rpartition(".")[0]) for name in graph])
    dependencies = nx.descendants(graph, "sparkrec.recommender")
    assert "sparkrec.parsing.validation" in dependencies
    assert not {"pyspark", "py4j"} & dependencies


def test_every_setting_and_option_is_documented():
    documentation = "".join(file.read_text() for file in (REPOSITORY_ROOT / "docs").glob("*.md"))
    commands = parser.build_parser()._subparsers._group_actions[0].choices.values()
    options = {
        option
        for command in commands
        for option in re.findall(r"--[a-z-]+", command.format_usage())
    }
    assert [name for name in [*config.SETTING_FIELDS, *options] if name not in documentation] == []
