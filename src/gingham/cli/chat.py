"""`gingham chat`"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gingham.cli.common import ContextOption, DeviceOption
from gingham.errors import GinghamError, tell
from gingham.llm.sources import import_extra
from gingham.settings import compile_everything
from gingham.startup import import_torch

if TYPE_CHECKING:
    from gingham.llm.conversation import Conversation, Pace


def chat(
    model: Annotated[
        str,
        typer.Argument(help="A Hugging Face name, perhaps with :Q4_K_M; a folder; or a GGUF file."),
    ],
    bits: Annotated[
        int | None, typer.Option(metavar="N", help="32, 16, 8 or 4. Default: the most that fit.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Answer this, and stop.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Instructions that come before every turn.")
    ] = None,
    device: DeviceOption = None,
    context: ContextOption = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="End a reply after this many tokens.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, max=10, help="0 takes the likeliest token. Default: the model's own."),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the repository's own code run.")
    ] = False,
) -> None:
    """Talk to a language model, on the fastest device that it fits."""
    from gingham.llm.models import Placed

    if prompt is not None and not prompt.strip():
        raise GinghamError("--prompt is empty; give it some text, or leave it out to be asked")
    placed = Placed.find(model, bits, device, context, trust_remote_code)

    from gingham.llm import conversation

    tokenizer = conversation.load_tokenizer(placed.source, trust_remote_code)
    if prompt or system:
        turns = [*conversation.system_turns(system), {"role": "user", "content": prompt or "?"}]
        conversation.require_room(conversation.prompt_tokens(tokenizer, turns), placed.context)
    if not prompt and sys.stdin.isatty():
        import_extra("prompt_toolkit")
    tell(f"{placed.source.name} {placed.width} on {placed.device.id} ({placed.device.name})")
    if not tokenizer.chat_template:
        tell("this model has no chat template, so it continues your text")
    # Every token repeats one step, so compiling it always pays.
    compile_everything()
    try:
        loaded = placed.load()
        talk = conversation.Conversation(loaded, tokenizer, placed.context, temperature, system)
        _converse(talk, prompt, max_tokens, loaded.device)
    except import_torch().OutOfMemoryError as error:
        raise GinghamError(
            f"{placed.device.id} ran out of memory; close other programs that use it, or try "
            "fewer --bits or a shorter --context"
        ) from error


def _converse(talk: Conversation, prompt: str | None, max_tokens: int | None, device: Any) -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for message in [prompt] if prompt else _messages(talk):
        try:
            pace = talk.reply(message, max_tokens, lambda text: print(text, end="", flush=True))
        except GinghamError as error:
            if prompt:
                raise
            tell(str(error))
            continue
        print(flush=True)
        tell(_summary(pace, device))
        if pace.cut_by == "Ctrl-C" and (prompt or not sys.stdin.isatty()):
            raise typer.Exit(130)


def _messages(talk: Conversation) -> Iterator[str]:
    """The user's messages, as they are typed, or one for each line that is piped."""
    if sys.stdin.isatty():
        yield from import_extra("gingham.llm.prompt").typed_messages(talk)
        return
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input().strip()).lower() not in ("/exit", "/quit"):
            if line:
                yield line


def _summary(pace: Pace, device: Any) -> str:
    waits = [later - earlier for earlier, later in itertools.pairwise(pace.moments)]
    parts = [f"{len(waits)} tokens" + (f", ended by {pace.cut_by}" if pace.cut_by else "")]
    if waits[1:]:
        # The median leaves out the steps that were compiled.
        parts.append(f"{1 / statistics.median(waits[1:]):.1f} tokens/s")
    if waits:
        parts.append(f"the first after {waits[0]:.1f} s, for a prompt of {pace.prompt_tokens}")
    return "; ".join([*parts, _memory(device)])


def _memory(device: Any) -> str:
    import psutil
    import torch

    from gingham.llm.placement import amount

    if peak := getattr(torch.get_device_module(device), "max_memory_allocated", None):
        return f"peak device memory {amount(peak())}"
    return f"process memory {amount(psutil.Process().memory_info().rss)}"
