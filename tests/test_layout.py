"""Imports run one way, and what they need is declared."""

import ast
import re
import sys
from importlib.metadata import packages_distributions
from importlib.util import resolve_name

import pytest
from harness import COMFYUI, ROOT

COMFYUI_MODULES = {"comfy", "comfy_api", "comfy_extras", "execution", "folder_paths", "latent_preview"}
SHARED = {"errors", "downloads", "files", "events", "graph_file", "adapter_file", "prompt_text", "samplers"}
SHARED |= {"graph"}
COMFYUI_MODULES |= {"comfy_execution", "nodes", "server", "utils", "comfyui_version", "app"}
SHARED |= {"tensor_cache"}
SHARED_WITH_COMFYUI = {"host.builtin", "host.patches"}
# What each package may import besides itself and SHARED.
MAY_IMPORT = {
    **dict.fromkeys(SHARED, set()),
    "evaluation": set(),
    "training": set(),
    "host.bootstrap": {"ComfyUI"},
    "host.patches": {"ComfyUI"},
    "host.builtin": {"ComfyUI", "host.bootstrap"},
    "host.models": {"ComfyUI", "host.bootstrap"},
    "host.sampling": {"ComfyUI", "evaluation", "host.models"},
    # A graph may hold this pack's own nodes.
    "host.capture": {"ComfyUI", "host.models", "nodes"},
    "host.network": {"ComfyUI", "host.models", "host.capture", "training"},
    "run": {"ComfyUI", "host.models", "host.capture", "host.network", "host.sampling", "training", "evaluation"},
    "cli": {
        "ComfyUI",
        "host.bootstrap",
        "host.capture",
        "host.models",
        "host.sampling",
        "run",
        "training",
        "evaluation",
    },
    "nodes": {
        "host.capture",
        "ComfyUI",
        "host.bootstrap",
        "host.models",
        "host.sampling",
        "training",
        "evaluation",
        "cli",
        "run",
    },
}


def imports(file):
    """The full name of all that a file imports, inside functions too."""
    package = ".".join(["fewstep", *file.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def files_of(package):
    path = ROOT.joinpath(*package.split("."))
    return list(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


def package_of(name):
    top, *rest = name.split(".")
    if top != "fewstep":
        return "ComfyUI" if top in COMFYUI_MODULES else None
    return ".".join(rest[: 2 if rest[0] == "host" else 1])


@pytest.mark.parametrize("package", sorted(MAY_IMPORT))
def test_imports_run_one_way(package):
    allowed = {None, package} | SHARED | MAY_IMPORT[package]
    allowed |= SHARED_WITH_COMFYUI if "ComfyUI" in allowed else set()
    found = [(file.name, name) for file in files_of(package) for name in imports(file)]
    assert [(file, name) for file, name in found if package_of(name) not in allowed] == []


def test_every_imported_library_is_required_by_the_pack_or_by_comfyui():
    listed = "\n".join((folder / "requirements.txt").read_text() for folder in (ROOT, COMFYUI))
    required = set(re.findall(r"^[\w-]+", listed.lower(), re.MULTILINE))
    imported = {name.split(".")[0] for package in MAY_IMPORT for file in files_of(package) for name in imports(file)}
    optional = {"bitsandbytes", "torch_fidelity"}
    required |= {"filelock", "jinja2", "huggingface_hub"}  # torch and transformers require them.
    libraries = imported - sys.stdlib_module_names - COMFYUI_MODULES - optional - {"fewstep"}
    distributions = packages_distributions()
    assert [name for name in libraries if not required & set(map(str.lower, distributions.get(name, [])))] == []


def test_no_test_module_imports_another():
    found = [(file.name, name) for file in (ROOT / "tests").rglob("*.py") for name in imports(file)]
    assert [(file, name) for file, name in found if name.startswith("test_")] == []
