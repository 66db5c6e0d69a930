"""Runs a page's Python as one program, as a reader would who pastes block after block."""

import contextlib
import doctest
import io
import os
import re

_BUILD = re.compile(r"\w+ back end \(.*?\)")


class Interpreter:
    """It may live in a puppet. The working folder must have the example files."""

    def open_page(self):
        from feedline import sources, transforms

        recipe = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
        self._names = {"__name__": "__main__", "dataset": sources.ImageFolder("imagenet/train", recipe)}

    def run(self, block, code):
        """What it prints. The loaders and datasets that it leaves are then read, as most are lazy."""
        before = dict(self._names)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile("\n" * block.line + code, block.page, "exec", dont_inherit=True), self._names)
        for name, value in self._names.items():
            if value is before.get(name) or isinstance(value, type):
                continue
            if hasattr(value, "explain"):
                assert list(value), f"{block.page}:{block.line}: {name} yields nothing"
                assert not value.stats()["bad_samples"] or "bad_samples" in code
            elif hasattr(value, "transform_first"):
                value[0]
        return printed.getvalue()

    def close_page(self):
        for value in self._names.values():
            if hasattr(type(value), "explain") and hasattr(value, "close"):
                value.close()
        self._names = {}

    def set_variables(self, **values):
        os.environ.update(values)


def assert_shown(block, printed):
    """In the manual, `...` stands for any text."""
    shown, printed = (_BUILD.sub("back end", text).strip() for text in (block.code, printed))
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), (
        f"{block.page}:{block.line} shows\n{shown}\nbut the code before it prints\n{printed}"
    )


def on_loopback(text, addresses):
    """With the tests' own servers in place of the manual's. Nothing may be aimed at any other."""
    for named, address in addresses.items():
        text = text.replace(named, address)
    strangers = set(re.findall(r"\w+://[^\s\"'/]+", text)) - set(addresses.values())
    assert not strangers, f"the tests have no server to stand in for {strangers}"
    return text


def follow(page, interpreter, shell=None):
    """Run the page from top to bottom. With no shell, its commands are left out and it may name no server."""
    interpreter.open_page()
    try:
        printed = None
        for block in page.blocks:
            if block.language == "python":
                printed = interpreter.run(block, on_loopback(block.code, shell.addresses if shell else {}))
            elif block.language == "text":
                assert printed is not None, f"{block.page}:{block.line} is the output of nothing"
                assert_shown(block, printed)
                printed = None
            elif block.language == "sh" and shell:
                printed = "".join(map(shell.run, block.commands()))
    finally:
        interpreter.close_page()
