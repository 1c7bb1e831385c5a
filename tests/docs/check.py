"""Holds the docs to the code: their C++ compiles, their links lead somewhere, and their commands' flags exist.

Usage: check.py PROGRAM COMPILER [FLAGS...]. The flags must find every dependency, the vendors' headers too.
"""

import functools
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INCLUDE = re.compile(r"^#include.*", re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def blocks(page: Path, language: str) -> Iterator[tuple[int, str]]:
    """Each block of that language, with the number of its first line."""
    text = page.read_text()
    for match in BLOCK.finditer(text):
        if match[1] == language:
            yield text.count("\n", 0, match.start(2)) + 1, match[2]


def translation_unit(pages: list[Path]) -> str:
    """A page is a namespace. A block that defines a type or template stands in it, and any other is a function."""
    includes, parts = ['#include "tests/docs/given.hpp"'], []
    for page in pages:
        parts.append(f"namespace docs::{page.stem.replace('-', '_')}_page {{")
        for line, block in blocks(page, "cpp"):
            includes += INCLUDE.findall(block)
            code = f'#line {line} "{page}"\n{INCLUDE.sub("", block)}'
            defines = re.search(r"^(struct|class|template) ", block, re.MULTILINE)
            parts.append(code if defines else f"int line_{line}() {{\n{code}return 0;\n}}")
        parts.append("}")
    return "\n".join(includes + parts) + "\n"


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{page}: the link {link} leads nowhere"


@functools.cache
def flags_of(program: str, command: str) -> set[str]:
    usage = subprocess.run([program, command, "--help"], capture_output=True, text=True, check=True).stdout
    return set(FLAG.findall(usage))


def unknown_flags(page: Path, program: str) -> Iterator[str]:
    """Every preset's program has the flags of the CPU's, and CUDA's has one more."""
    for _, block in blocks(page, "sh"):
        lines = block.replace("\\\n", " ")
        for preset, command, rest in re.findall(r"(?:^| |(\w+)/bin/)quern (\w+) ([^#|&\n]*)", lines, re.MULTILINE):
            for flag in (
                set(FLAG.findall(rest)) - flags_of(program, command) - ({"--gpu"} if preset == "cuda" else set())
            ):
                yield f"{page}: quern {command} has no flag {flag}"
    if page.name == "program.md":
        commands = re.findall(r"^\| `(\w+)` \|", page.read_text(), re.MULTILINE)
        known = set().union(*(flags_of(program, command) for command in commands))
        for flag in set(FLAG.findall(page.read_text())) - known:
            yield f"{page}: no command has the flag {flag}"


def unlisted_ops() -> Iterator[str]:
    public = (ROOT / "include/quern/tensor/ops/interface.hpp").read_text().split(" public:")[1].split(" private:")[0]
    members = set(re.findall(r"^  [\w:<>&]+ ([a-z_\d]+)\(", public, re.MULTILINE))
    page = ROOT / "docs/array-ops.md"
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", BLOCK.sub("", page.read_text())))))
    if "softmax" not in members:
        yield "Op's members were not found"
    for member in sorted(members - listed):
        yield f"{page}: Op::{member} is not listed"


def main() -> int:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    program, *compiler = sys.argv[1:]
    faults = [
        fault for page in [ROOT / "README.md", *PAGES] for fault in (*broken_links(page), *unknown_flags(page, program))
    ]
    faults += unlisted_ops()
    # The README's block is a whole example, which the build compiles and the tests run.
    flags = [
        "-std=c++20",
        "-fsyntax-only",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Wno-unused",
        f"-I{ROOT}",
        f"-I{ROOT}/include",
    ]
    flags += [f"-DQUERN_{backend}" for backend in ("CUDA", "METAL", "TPU")] + ["-DOMPI_SKIP_MPICXX"]
    if subprocess.run([*compiler, *flags, "-x", "c++", "-"], input=translation_unit(PAGES), text=True).returncode != 0:
        faults.append("the C++ of the docs does not compile")
    count = sum(len(list(blocks(page, "cpp"))) for page in PAGES)
    print("\n".join(faults) or f"{len(PAGES)} pages hold, with {count} blocks of C++")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
