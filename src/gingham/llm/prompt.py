"""The prompt at which a user types: editing, history, messages of several lines, and commands."""

import contextlib
import json
import re
import sys
import time
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from gingham.errors import GinghamError, tell
from gingham.llm.conversation import Conversation
from gingham.settings import expand_home, settings_file

HELP = """\
Enter sends a message, and Alt-Enter or a \\ at the end starts a new line. A paste is one message.
Up and Ctrl-R find earlier messages. Ctrl-C ends a reply, or drops what you have typed.
/clear        forget the conversation
/save [FILE]  write it to a new file, as JSON if that ends in .json and else as Markdown
/exit         end the chat, as does Ctrl-D"""
EXITS = ("/exit", "/quit")
# A path such as /usr/bin is no command, nor is a sentence that starts with one such as /tmp.
_COMMAND = re.compile(r"(/save)(?:\s+(.+))?|(/[a-z?]+)", re.IGNORECASE)


def _history() -> History:
    file = settings_file().with_name("chat-history")
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(mode=0o600)
        return FileHistory(file)
    return InMemoryHistory()


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def _send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
        # Some terminals do not mark a paste, but its keys all come at once.
        elif all(key.key == Keys.CPRResponse for key in event.app.key_processor.input_queue):
            buffer.validate_and_handle()
            return
        buffer.insert_text("\n")

    @keys.add("escape", "enter")
    def _break(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _save(talk: Conversation, typed: str | None) -> None:
    path = expand_home((typed or time.strftime("chat-%Y-%m-%d-%H%M%S.md")).strip("'\""), "the file")
    text = "\n".join(f"## {x['role'].capitalize()}\n\n{x['content']}\n" for x in talk.messages)
    if path.suffix.lower() == ".json":
        text = json.dumps(talk.messages, ensure_ascii=False, indent=2) + "\n"
    try:
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise GinghamError(
            f"{path} cannot be written ({error.strerror}); name a new file"
        ) from error
    tell(f"saved as {path}")


def _obey(talk: Conversation, command: str, argument: str | None) -> None:
    if command == "/clear":
        talk.clear()
        tell("the conversation is forgotten")
    elif command == "/save":
        _save(talk, argument)
    elif command in ("/help", "/?"):
        print(HELP, file=sys.stderr)
    else:
        raise GinghamError(f"there is no command {command}; /help lists them")


def typed_messages(talk: Conversation) -> Iterator[str]:
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        history=_history(),
        key_bindings=_keys(),
        output=create_output(always_prefer_tty=True),
    )
    tell("/help lists the keys and commands; /exit ends the chat")
    while True:
        try:
            message = session.prompt().strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            message = "" if session.default_buffer.text else EXITS[0]
        if message.lower() in EXITS:
            return
        if command := _COMMAND.fullmatch(message):
            try:
                _obey(talk, (command[1] or command[3]).lower(), command[2])
            except GinghamError as error:
                tell(str(error))
        elif message:
            yield message
