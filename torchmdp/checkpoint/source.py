"""The digest of users' objects: their attributes, their code, and the globals and closures which that code reads."""

import ast
import dis
import linecache
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from torchmdp.checkpoint.digest import compute_digest
from torchmdp.settings import Settings
from torchmdp.utils.input_files import read_input_file
from torchmdp.utils.user_modules import is_installed_file

_FRAMEWORK_PACKAGES = {"torchmdp", "torch", "numpy", "pydantic", *sys.stdlib_module_names}
_DATA_PACKAGES = {"builtins", "collections", "decimal", "fractions", "functools", "types"}
_DATA_PACKAGES |= {"numpy", "pandas", "scipy", "torch", "torchmdp"}
"""Instances of these packages' classes are digested by value; those of other libraries, such as loggers, by type."""
_GENERATED_ATTRIBUTES = ("_abc_impl", "model_config", "__annotate__", "__annotate_func__")


def compute_source_digest(objects: list[Any]) -> str:
    return compute_digest(_ObjectGraph().describe_objects(objects))


class _ObjectGraph:
    """Converts objects to plain data. Code that is unreachable from them, such as other script code, is excluded."""

    def __init__(self) -> None:
        self._plugin_packages: set[str] = set()
        """The packages that define `Settings` or `nn.Module` subclasses. They are user code even if installed."""
        self._visited_by_id: dict[int, tuple[int, Any]] = {}
        self._namespaces: list[Any] = []
        self._referenced_names: set[str] = set()

    def describe_objects(self, objects: list[Any]) -> list[Any]:
        description = [self._describe_value(value) for value in objects]
        # For a module or an `argparse.Namespace`, include only the attributes that reachable code references.
        attributes: dict[str, Any] = {}
        while new_attributes := [
            (f"{index}.{name}", vars(namespace)[name])
            for index, namespace in enumerate(self._namespaces)
            for name in sorted(self._referenced_names & vars(namespace).keys())
            if f"{index}.{name}" not in attributes and not name.startswith("__")
        ]:
            attributes |= {key: self._describe_value(value) for key, value in new_attributes}
        return [description, attributes]

    def _describe_value(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return list(value.shape) if value.is_meta else value
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value) if value.dtype.kind in "biufc" else self._describe_value(value.tolist())
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return value
        if isinstance(value, Iterator) or value is os.environ:  # process state, not configuration
            return None
        if isinstance(value, Path):
            return read_input_file(value) if value.is_file() else None
        if type(value) is tuple:
            return [self._describe_value(element) for element in value]
        if id(value) in self._visited_by_id:
            return {"reference": self._visited_by_id[id(value)][0]}
        self._visited_by_id[id(value)] = len(self._visited_by_id), value  # a reference prevents reuse of the id
        if isinstance(value, ModuleType | Namespace):
            if isinstance(value, ModuleType) and not self._is_user_module(value.__name__):
                return value.__name__
            self._namespaces.append(value)
            return "namespace"
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, FunctionType) and self._is_user_module(value.__globals__.get("__name__", "")):
            return self._describe_function(value)
        return self._describe_instance(value)

    def _describe_instance(self, value: Any) -> Any:
        if isinstance(value, Settings | nn.Module):
            self._plugin_packages |= set(map(_get_package_name, type(value).__mro__)) - _FRAMEWORK_PACKAGES
        is_user_defined = self._is_user_module(type(value).__module__)
        if isinstance(value, Settings):
            fields = {name: getattr(value, name) for name in type(value).model_fields}
            components: Any = fields, value.__pydantic_private__
        elif isinstance(value, nn.Module):
            components = _list_module_components(value, is_user_defined)
        elif isinstance(value, Mapping | list):
            components = tuple(value.items() if isinstance(value, Mapping) else value)
        elif isinstance(value, set | frozenset):
            components = tuple(sorted(value, key=repr))
        elif isinstance(value, MethodType):
            components = value.__func__, value.__self__
        elif isinstance(value, property | cached_property):
            components = value.fget if isinstance(value, property) else value.func
        elif isinstance(value, BuiltinFunctionType):
            components = value.__name__, value.__self__
        elif not is_user_defined and (isinstance(value, FunctionType) or hasattr(value, "__wrapped__")):
            components = getattr(value, "__name__", None), getattr(value, "__wrapped__", None)
        else:
            is_digested_by_value = is_user_defined or _get_package_name(type(value)) in _DATA_PACKAGES
            components = _get_pickle_state(value) if is_digested_by_value else None
        return [self._describe_value(type(value)), self._describe_value(components)]

    def _describe_class(self, cls: type) -> Any:
        if not self._is_user_module(cls.__module__):
            return f"{_get_package_name(cls)}.{cls.__name__}"
        attributes = {
            name: self._describe_value(value)
            for name, value in sorted(vars(cls).items())
            if name not in _GENERATED_ATTRIBUTES and (not name.startswith("__") or isinstance(value, FunctionType))
        }
        return [cls.__name__, self._describe_value(cls.__bases__), attributes]

    def _describe_function(self, function: FunctionType) -> Any:
        code_objects = list(_walk_code(function.__code__))
        for code in code_objects:
            string_constants = (constant for constant in code.co_consts if isinstance(constant, str))
            self._referenced_names.update(code.co_names, string_constants)
        variables = self._collect_variables(function, code_objects)
        bindings = function.__defaults__, function.__kwdefaults__, tuple(sorted(variables.items()))
        source = _get_source(function.__code__)
        return [source or [self._describe_bytecode(code) for code in code_objects], self._describe_value(bindings)]

    def _collect_variables(self, function: FunctionType, code_objects: list[CodeType]) -> dict[str, Any]:
        """Return the globals, imported user modules and closure variables that `function` reads, by name."""
        variables = {}
        for code in code_objects:
            for instruction in dis.get_instructions(code):
                name = instruction.argval
                is_global = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__
                if is_global and not name.startswith("__"):
                    variables[name] = function.__globals__[name]
                elif instruction.opname == "IMPORT_NAME":
                    variables[f"import {name}"] = self._import_user_module(name, function.__globals__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                variables[name] = cell.cell_contents
        return variables

    def _describe_bytecode(self, code: CodeType) -> Any:
        constants = tuple(None if isinstance(constant, CodeType) else constant for constant in code.co_consts)
        return [code.co_code, code.co_names, self._describe_value(constants)]

    def _import_user_module(self, name: str, importer_globals: dict[str, Any]) -> ModuleType | None:
        """Return the module of an import statement inside a function, which may not have run yet."""
        for module_name in (name, f"{importer_globals.get('__package__')}.{name}".rstrip(".")):
            with suppress(Exception):
                module_spec = find_spec(package := module_name.partition(".")[0])
                if module_spec and self._is_user_package(package, module_spec.origin):
                    return import_module(module_name)
        return None

    def _is_user_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        return self._is_user_package(package, getattr(sys.modules.get(package), "__file__", None))

    def _is_user_package(self, package: str, file_path: str | None) -> bool:
        if package == "torchmdp" or package in sys.builtin_module_names:
            return False
        if file_path is None:
            return package not in _FRAMEWORK_PACKAGES
        return package == "__main__" or package in self._plugin_packages or not is_installed_file(file_path)


def _get_package_name(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _list_module_components(module: nn.Module, is_user_defined: bool) -> tuple[Any, ...]:
    """Return the state of `module`. `training` is excluded, because modules always run in evaluation mode."""
    base_attribute_names = vars(nn.Module()).keys()
    attributes = {
        name: value
        for name, value in vars(module).items()
        if name not in base_attribute_names and (is_user_defined or not name.startswith("_"))
    }
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return tuple(sorted(attributes.items())), (*tensors, *module._modules.items()), hooks, getattr(module, "code", None)


def _get_pickle_state(value: Any) -> Any:
    try:
        reduction = value.__reduce_ex__(4)
    except Exception:
        return getattr(value, "__dict__", None)
    if isinstance(reduction, str):
        return reduction
    return tuple(list(component) if isinstance(component, Iterator) else component for component in reduction[1:])


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _get_source(code: CodeType) -> list[str]:
    """Return the normalised source in a list, which is empty if the file is missing or was edited after import.

    Unlike bytecode, the source is the same in every version of Python.
    """
    linecache.checkcache(code.co_filename)
    code_objects, definitions = _parse_file("".join(linecache.getlines(code.co_filename)))
    if code not in code_objects:
        return []
    sources = [ast.unparse(node) for node in definitions.get(code.co_firstlineno, [])]
    return sources if len(sources) == 1 else []


@lru_cache(maxsize=16)
def _parse_file(text: str) -> tuple[set[CodeType], dict[int, list[ast.AST]]]:
    """Return the code objects that `text` compiles to, and its function definitions by their first line."""
    try:
        tree = ast.parse(text)
        code_objects = set(_walk_code(compile(tree, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return set(), {}
    definitions: dict[int, list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first_line = min(child.lineno for child in (node, *getattr(node, "decorator_list", ())))
            definitions.setdefault(first_line, []).append(node)
    return code_objects, definitions
