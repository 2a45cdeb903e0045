"""`gingham chat` in a real terminal."""

import json
import os
import stat
import sys

import pexpect
import pytest
from language_models import save, tiny

from gingham.settings import CONFIG_VARIABLE

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pty")
UP, PASTE, END_PASTE = "\x1b[A", "\x1b[200~", "\x1b[201~"
# The prompt asks the terminal to mark pastes, each time that it starts to read.
READY = r"\x1b\[\?2004h"


def start(folder, *options):
    arguments = ["-m", "gingham", "chat", "model", "--device", "cpu", "--max-tokens", "2", *options]
    settings = {
        CONFIG_VARIABLE: str(folder / "config"),
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
    }
    chat = pexpect.spawn(
        sys.executable, arguments, 120, cwd=folder, env=os.environ | settings, encoding="utf-8"
    )
    chat.expect(READY)
    return chat


def enter(chat, keys, answer=r"\d tokens"):
    chat.send(keys + "\r")
    chat.expect(answer)
    chat.expect(READY)


def said(chat, file):
    enter(chat, f"/save {file.name}", "saved as")
    return [
        (x["role"], x["content"]) for x in json.loads(file.read_text()) if x["role"] != "assistant"
    ]


def test_editing_pastes_commands_and_history(tmp_path):
    save(tiny("llama"), tmp_path / "model")
    chat = start(tmp_path, "--system", "w9 w8")
    enter(chat, f"{PASTE}w1\r\n\r\nw2{END_PASTE}")
    enter(chat, "w3\rw4")
    enter(chat, "w5\x1b\rw6\\\rw7")
    enter(chat, "w8x\x7f\x01/tmp ")
    texts = ["w1\n\nw2", "w3\nw4", "w5\nw6\nw7", "/tmp w8"]
    assert said(chat, tmp_path / "a b.json") == [("system", "w9 w8"), *(("user", x) for x in texts)]
    enter(chat, "/save a b.json", "name a new file")
    enter(chat, "/HELP", "forget the conversation")
    enter(chat, "/novel", "no command /novel")
    enter(chat, "/clear", "is forgotten")
    chat.send("dropped\x03")
    chat.expect(READY)
    enter(chat, "w10")
    assert said(chat, tmp_path / "b.json")[1:] == [("user", "w10")]
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0

    chat = start(tmp_path)
    chat.send(UP)
    chat.expect("b.json")
    enter(chat, UP)
    assert said(chat, tmp_path / "c.json") == [("user", "w10")]
    chat.send("/exit\r")
    chat.expect(pexpect.EOF)
    assert stat.S_IMODE((tmp_path / "config" / "chat-history").stat().st_mode) == 0o600
