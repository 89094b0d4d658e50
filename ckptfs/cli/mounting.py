"""The commands `mount`, `umount`, `try` and `doctor`."""

import json
import os
import shlex
from collections.abc import Callable

import click
from click.decorators import FC

from ckptfs import storage
from ckptfs.cli import terminal
from ckptfs.commands.verb import DISK_PATH, JSON_OPTION, example_text
from ckptfs.errors import UsageError
from ckptfs.messages import phrase
from ckptfs.mount import launch, wire
from ckptfs.operations.view_formats import VIEW_FORMATS
from ckptfs.text import counted, format_size, parse_size


def _as_option(text: str) -> Callable[[FC], FC]:
    return click.option("--as", "view_format", type=click.Choice(list(VIEW_FORMATS)), help=text)


@click.command(
    epilog=example_text("mount runs/bert mnt\nmount runs/bert mnt --all-steps\nmount runs/bert model --as safetensors")
)
@click.argument("checkpoint", type=DISK_PATH)
@click.argument("directory", metavar="DIR", type=click.Path(readable=False))
@click.option("--foreground", "-f", is_flag=True, help="Stay in the foreground. Ctrl-C unmounts.")
@click.option("--read-only", is_flag=True, help="Refuse every edit.")
@click.option("--raw", is_flag=True, help="Show literal keys and stored bytes, and leave an object graph alone.")
@click.option("--no-verify", is_flag=True, help="Serve tensors without checking their checksums.")
@click.option("--cache-size", metavar="SIZE", help="Memory for decoded and downloaded blocks.  [default: 32MB]")
@click.option("--all-steps", is_flag=True, help="Show each step of a run as a read-only directory, beside `latest`.")
@click.option("--step-pattern", metavar="REGEX", help="With --all-steps: its first group finds the number in a name.")
@_as_option("Show it as a read-only checkpoint of this format, with nothing written.")
def mount(
    checkpoint: str,
    directory: str,
    foreground: bool,
    read_only: bool,
    raw: bool,
    no_verify: bool,
    cache_size: str | None,
    all_steps: bool,
    step_pattern: str | None,
    view_format: str | None,
) -> None:
    """Show a checkpoint as directories and .npy files.

    DIR is made if it is missing. The command returns when the mount is ready.
    """
    size = None if cache_size is None else parse_size(cache_size)
    if step_pattern is not None and not all_steps:
        raise UsageError(phrase("`--step-pattern` is about the steps of a run"), hint=phrase("Add `--all-steps`"))
    point, read_only = os.path.abspath(directory), read_only or all_steps or bool(view_format)
    settings = launch.MountSettings(
        checkpoint, point, read_only, raw, not no_verify, size, all_steps, step_pattern, view_format
    )

    here = os.getcwd()  # libfuse leaves it, in the foreground too

    def announce(account: wire.Message) -> None:
        count = counted(account["steps"], "step") if all_steps else counted(account["tensors"], "tensor")
        contents = f"{count}, {format_size(account['bytes'])}"
        name = terminal.short(account["checkpoint"], here)
        how = (f" as {view_format}" if view_format else "") + (", read-only" if read_only else "")
        terminal.say(f"Mounted {name} ({contents}) at {directory}{how}")
        if account["staged"]:
            terminal.say(
                f"Resumed {counted(account['staged'], 'staged edit')}. See: ckptfs status {shlex.quote(directory)}"
            )
        if not read_only:
            control = shlex.quote(os.path.join(directory, ".ckptfs/control"))
            commit = "commit --to /NEW/PATH" if storage.is_remote(checkpoint) else "commit"
            terminal.say(f"Edits are staged. To write them: echo {commit} > {control}")
        terminal.notify(*account["notices"])

    if foreground:
        from ckptfs.mount import daemon

        daemon.serve(settings, announce)
    else:
        announce(launch.start(settings))


@click.command(epilog=example_text("umount mnt"))
@click.argument("directory", metavar="DIR", type=click.Path(readable=False))
def umount(directory: str) -> None:
    """Unmount, keeping staged edits. It commits nothing."""
    account = launch.stop(directory)
    if account["was_dead"]:
        terminal.say(f"Cleared the dead mount at {directory}. Any edits remain staged: see ckptfs stages")
    elif staged := account.get("staged"):
        checkpoint = shlex.quote(terminal.short(account["checkpoint"]))
        remain = f"{counted(staged, 'edit remains', 'edits remain')} staged"
        if account.get("stale"):
            advice = f", but the checkpoint has changed, so a commit would be refused. See: ckptfs status {checkpoint}"
        else:
            to = " --to PATH" if storage.is_remote(account["checkpoint"]) else ""
            advice = f": ckptfs commit {checkpoint}{to}, or ckptfs discard {checkpoint}"
        terminal.say(f"Unmounted {directory}. {remain}{advice}")
    elif "staged" in account:
        terminal.say(f"Unmounted {directory}. No edits remain staged.")
    else:
        terminal.say(f"Unmounted {directory}.")


@click.command("try", epilog=example_text("try runs/bert -- python evaluate.py --model {}"))
@click.argument("target", shell_complete=click.Path().shell_complete)
@click.argument("command", metavar="-- COMMAND [ARGS]...", nargs=-1, required=True, type=click.UNPROCESSED)
@_as_option("Give the command a checkpoint of this format.")
def try_command(target: str, command: tuple[str, ...], view_format: str | None) -> int:
    """Run a command on the staged model, with nothing written.

    Each {} in it becomes a directory that holds what `commit --to DIR/` would write. TARGET is mounted for as long as
    the command runs, unless it is mounted already. The exit status is the command's.
    """
    from ckptfs.cli.trying import run_on_view

    return run_on_view(target, command, view_format)


@click.command(params=[JSON_OPTION], epilog=example_text("doctor"))
def doctor(as_json: bool) -> int:
    """Say whether this machine can mount, and if not, how to fix that."""
    from ckptfs.mount.doctor import examine

    findings = examine()
    can_mount = all(finding.ok for finding in findings)
    if as_json:
        terminal.say(json.dumps({"can_mount": can_mount, "checks": [finding._asdict() for finding in findings]}))
    else:
        terminal.say(*(f"{'ok' if ok else 'FAILED':6}  {subject:9}  {detail}" for subject, ok, detail in findings))
        terminal.say(
            "This machine can mount." if can_mount else "This machine cannot mount. Other commands still work."
        )
    return 0 if can_mount else 1
