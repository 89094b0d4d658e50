"""Tab completion for bash, zsh and fish.

Each script hands the line so far to `ckptfs completion SHELL --line`, and gets `files` or `words` and then a word on
each line. click's own scripts would put a space after a scope, and leave a tensor's name unquoted in bash.
"""

import io
import os
from contextlib import redirect_stderr

import click

from ckptfs.cli import terminal
from ckptfs.commands.verb import example_text

_BASH = r"""_ckptfs() {
    local kind word
    COMPREPLY=()
    {
        read -r kind
        while IFS= read -r word; do COMPREPLY+=("$word"); done
    } < <(ckptfs completion bash --line="${COMP_LINE:0:COMP_POINT}" --fragment="$2" 2>/dev/null)
    if [[ $kind == files ]]; then
        compopt -o default
    elif [[ ${COMPREPLY[0]} == *[/.] ]]; then
        compopt -o nospace
    fi
}
complete -F _ckptfs ckptfs
"""
_ZSH = r"""#compdef ckptfs
_ckptfs() {
    local -a found
    found=("${(@f)$(ckptfs completion zsh --line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX" 2>/dev/null)}")
    if [[ $found[1] == files ]]; then
        _files
    else
        shift found
        compadd -S '' -- ${(M)found:#*[/.]}
        compadd -- ${found:#*[/.]}
    fi
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then _ckptfs "$@"; else compdef _ckptfs ckptfs; fi
"""
_FISH = r"""function __ckptfs_complete
    set -l found (ckptfs completion fish --line=(commandline -cp | string collect) 2>/dev/null)
    if test "$found[1]" = files
        __fish_complete_path (commandline -ct)
    else
        string join \n -- $found[2..]
    end
end
complete --command ckptfs --no-files --keep-order --arguments '(__ckptfs_complete)'
"""
_SCRIPTS = {"bash": _BASH, "zsh": _ZSH, "fish": _FISH}


@click.command(epilog=example_text("completion fish > ~/.config/fish/completions/ckptfs.fish"))
@click.argument("shell", type=click.Choice(list(_SCRIPTS)))
@click.option("--line", hidden=True)
@click.option("--fragment", hidden=True, default="")
@click.pass_context
def completion(ctx: click.Context, shell: str, line: str | None, fragment: str) -> None:
    """Print the script that completes commands, options and tensors' paths.

    For bash or zsh, put this in the start-up file: eval "$(ckptfs completion SHELL)"
    """
    if line is None:
        terminal.write([_SCRIPTS[shell]])
        return
    from ckptfs.cli import words
    from ckptfs.cli.suggest import suggest
    from ckptfs.cli.target import run_on

    before, current = words.being_typed(line)
    with redirect_stderr(io.StringIO()):
        found = suggest(
            ctx.find_root().command,
            before[1:],
            words.unquoted(current)[0],
            lambda parsed, request: run_on(_expanded(parsed.params.get("target") or ""), request),
        )
    candidates = words.insertions(current, fragment, found.words) if shell == "bash" else found.words
    terminal.say("files" if found.wants_file else "words", *candidates)


def _expanded(target: str) -> str:
    return os.path.expanduser(os.path.expandvars(target))
