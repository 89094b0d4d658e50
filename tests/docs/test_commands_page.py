"""docs/commands.md has a section for each verb, with all its options and with examples that run by themselves."""

import re

import click
import pytest

from ckptfs.cli.main import program
from ckptfs.mount import mounts
from tests.support import docs, runs

PAGE = "docs/commands.md"
SECTIONS = docs.sections(PAGE)
VERBS = program.list_commands(None)
WITH_EXAMPLES = [verb for verb in VERBS if verb in SECTIONS and "```console" in SECTIONS[verb].text]
MOUNTING = [verb for verb in WITH_EXAMPLES if "$ ckptfs mount" in SECTIONS[verb].text]

# The common rules describe these once.
COMMON = {"--json", "-n", "-o", "-f"}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-zA-Z][a-z-]*", text))


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_has_a_section_with_all_its_options(verb):
    assert f"[`{verb}`](#{verb})" in (docs.ROOT / PAGE).read_text().partition("\n## ")[0]
    options = [option for option in program.get_command(None, verb).params if isinstance(option, click.Option)]
    flags = {flag for option in options if not option.hidden for flag in option.opts + option.secondary_opts}
    synopsis = SECTIONS[verb].text.splitlines()[2]
    assert synopsis.startswith(f"`ckptfs {verb}")
    assert flags_in(synopsis) <= flags
    assert flags - COMMON <= flags_in(SECTIONS[verb].text)


def test_the_common_options_are_described():
    assert flags_in((docs.ROOT / PAGE).read_text().partition("\n## Look")[0]) >= COMMON


@pytest.mark.parametrize("verb", [verb for verb in WITH_EXAMPLES if verb not in MOUNTING])
def test_the_examples_of_a_verb_run(verb, examples):
    docs.run_page(PAGE, examples, where=docs.within(SECTIONS[verb]))


@pytest.mark.parametrize("verb", MOUNTING)
def test_the_examples_that_mount_run(verb, examples, mount):
    mount.adopt(examples / "mnt")
    docs.run_page(PAGE, examples, where=docs.within(SECTIONS[verb]))
    assert mounts.mount_at(str(examples / "mnt")) is None


@pytest.mark.parametrize(("verb", "steps"), [("gc", [0, 1000, 2000]), ("repair", [0, 500, 1000, 1500])])
def test_the_checkpoint_file_then_lists_the_steps_that_are_left(verb, steps, examples):
    docs.run_page(PAGE, examples, where=docs.within(SECTIONS[verb]))
    assert runs.listed(examples / "train") == [f"ckpt-{step}" for step in steps]
