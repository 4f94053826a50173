"""The shape of the package and of its tests."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_by(path):
    """Imports within functions and for type checking count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{alias.name}", node.module) for alias in node.names)


def test_no_file_imports_one_that_leads_back_to_it():
    files = {module_of(path): path for path in (ROOT / "streammix").rglob("*.py")}
    imports = {
        module: {name if name in files else parent for name, parent in imported_by(path)} & files.keys()
        for module, path in files.items()
    }
    assert "streammix.errors" in imports["streammix"]
    TopologicalSorter(imports).prepare()  # raises a CycleError that names the files


def test_each_folder_of_the_package_has_its_folder_of_tests():
    def folders(top, pattern):
        return {path.relative_to(ROOT / top).parts[0] for path in (ROOT / top).glob(f"*/**/{pattern}")}

    assert folders("streammix", "*.py") - folders("tests", "test_*.py") == set()
