"""Finding everything that is public, and the checks of its docstring and signature."""

import dataclasses
import doctest
import inspect
import re

from ..helpers import require

BARE_ANY = re.compile(r"(^|\| )(typing\.)?Any($| \|)")


def public_objects(module):
    """By name: the module, what it exports, their members, and the classes that those return."""
    found = {module.__name__: module}
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            found.update(with_members(name, value))
    for function in list(filter(is_function, found.values())):
        result = function.__globals__.get(function.__annotations__.get("return"))
        if is_ours(result) and result not in found.values():
            found.update(with_members(result.__name__, result))
    return found


def is_function(value):
    return inspect.isfunction(value) or inspect.ismethod(value)


def is_ours(value):
    return inspect.isclass(value) and value.__module__.startswith("dali_adapt.")


def with_members(name, value):
    """Its methods and properties, but not those that it inherits from another package."""
    found = {name: value}
    for base in filter(is_ours, getattr(value, "__mro__", ())):
        for member, defined in vars(base).items():
            is_public = not member.startswith("_") or member == "__call__"
            if is_public and hasattr(defined, "__get__"):
                found.setdefault(f"{name}.{member}", getattr(value, member))
    return found


def parameters_of(value):
    function = value.__init__ if inspect.isclass(value) else value
    if not is_function(function):
        return []
    return [one for one in inspect.signature(function).parameters.values() if one.name != "self"]


def names_under(heading, docstring):
    section = re.search(rf"^{heading}:\n((?: .*\n?|\n)*)", docstring, re.M)
    return re.findall(r"^    \**(\w+):", section[1], re.M) if section else []


def check_docstring(name, value, module):
    """A class needs a docstring of its own, and a method may inherit one."""
    docstring = inspect.getdoc(value) if "." in name else inspect.cleandoc(value.__doc__ or "")
    assert docstring, f"{name} has no docstring"
    if "." not in name:
        assert "\nExamples:\n" in docstring and ">>> " in docstring, f"{name} has no example"
    if not inspect.isclass(value) or name in module.__all__:
        parameters = [one.name for one in parameters_of(value)]
        assert names_under("Args", docstring) == parameters, f"the Args of {name}"
    elif dataclasses.is_dataclass(value):  # a result, which users read and never make
        fields = [field.name for field in dataclasses.fields(value)]
        assert names_under("Attributes", docstring) == fields, f"the Attributes of {name}"


def check_types(name, value, module):
    if not inspect.isclass(value) or name in module.__all__:
        for parameter in parameters_of(value):
            assert parameter.annotation is not parameter.empty, f"{name}: {parameter}"
            assert not BARE_ANY.search(str(parameter.annotation)), f"{name}: {parameter}"


def run_examples(name, value):
    """In the current folder, with no names but those that the examples import."""
    test = doctest.DocTestParser().get_doctest(value.__doc__ or "", {}, name, None, 0)
    for example in test.examples:
        if imported := re.match(r"(?:from|import) (?!dali_adapt)([\w.]+)", example.source):
            require(imported[1])
    report = []
    failed, _ = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not failed, "".join(report)
