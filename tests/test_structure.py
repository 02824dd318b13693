"""The shape of the Rust code: every module says what it is, and no two depend on each other."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CRATES = [*ROOT.glob("*/src/lib.rs"), ROOT / "flight-server/src/bin/flightx/main.rs"]
PATH = r"(?<![\w:])(?:crate|super|self)(?:::\w+)*"


def modules_of(root):
    """The code of each module by its path, without comments and tests."""
    modules = {}
    for file in root.parent.rglob("*.rs"):
        path = file.relative_to(root.parent).with_suffix("").parts
        if not {"bin", "tests", "simulation"} & set(path):
            code = re.split(r"#\[cfg\((?:all\()?test.*\]\nmod \w+ \{", file.read_text())[0]
            code = re.sub(r"//.*|#\[cfg\(test\)\]\n.*", "", code)
            modules[path[:-1] if file == root or path[-1] == "mod" else path] = code
    return modules


def flattened(code):
    """With `a::{b, c::d}` spelled out as `a::b a::c::d`."""

    def spell_out(group):
        return " ".join(group[1] + item for item in re.split(r"[,\s]+", group[2]) if item)

    count = 1
    while count:
        code, count = re.subn(r"((?:\w+::)+)\{([^{}]*)\}", spell_out, code)
    return code


def absolute(module, path):
    for name in path.split("::"):
        steps = {"crate": (), "super": module[:-1], "self": module}
        module = steps.get(name, (*module, name))
    return module


def dependencies(modules):
    """For each module, those among its siblings that it or any module below it uses."""
    exported = {}
    for module, code in modules.items():
        for statement in re.findall(r"\buse ([^;]+);", flattened(code)):
            for path in statement.split():
                exported[(*module, path.split("::")[-1])] = absolute(module, path)
    uses = defaultdict(set)
    for module, code in modules.items():
        for path in re.findall(PATH, flattened(code)):
            used = absolute(module, path)
            used = used if used in modules else exported.get(used, used)
            for depth, (mine, theirs) in enumerate(zip(module, used, strict=False), 1):
                if mine != theirs:
                    uses["::".join(module[:depth])].add("::".join(used[:depth]))
                    break
    return uses


@pytest.mark.parametrize("root", CRATES, ids=lambda root: str(root.relative_to(ROOT)))
def test_no_modules_depend_on_each_other(root):
    TopologicalSorter(dependencies(modules_of(root))).prepare()


def test_a_cycle_is_found_also_through_a_reexport():
    modules = {(): "pub use a::{A, Other};", ("a",): "use super::b::B;", ("b", "c"): "crate::A"}
    with pytest.raises(CycleError):
        TopologicalSorter(dependencies(modules)).prepare()


def test_every_module_opens_with_a_paragraph():
    files = [file for root in CRATES for file in root.parent.rglob("*.rs")]
    assert len(files) > 100
    assert [file for file in files if not file.read_text().startswith("//! ")] == []
