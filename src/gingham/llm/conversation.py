"""Turns of a chat: the template, sampling, and the reply's text as it comes."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoTokenizer, RepetitionPenaltyLogitsProcessor, TextStreamer

from gingham.errors import GinghamError, tell
from gingham.llm.decoding import decoder_for
from gingham.llm.sources import ModelSource
from gingham.llm.turn_ends import before_end, turn_ends

# Old turns are forgotten to leave this share of the context for the reply.
REPLY_SHARE = 4
USUAL_TOP_K = 50
# A model's text must not drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def load_tokenizer(source: ModelSource, trust_remote_code: bool) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source.origin, trust_remote_code=trust_remote_code, **source.revision
        )
        if not tokenizer.encode("hello", add_special_tokens=False):
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise GinghamError(
            f"the tokenizer of {source.name} cannot be loaded ({str(error).strip()}); it is in "
            "files such as tokenizer.json, beside the weights"
        ) from error
    return tokenizer


def system_turns(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system and system.strip() else []


def prompt_tokens(tokenizer: Any, turns: list[dict[str, str]]) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer.encode("".join(turn["content"] for turn in turns)))
    try:
        return list(
            tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        )
    except TemplateError as error:
        advice = "leave out --system" if turns[0]["role"] == "system" else "try another model"
        raise GinghamError(
            f"this model's chat template refuses the conversation ({error}); {advice}"
        ) from error


def require_room(tokens: list[int], context: int) -> None:
    if len(tokens) >= context:
        raise GinghamError(
            f"the message takes {len(tokens)} tokens, and the context holds {context}; "
            "shorten it, or raise --context"
        )


@dataclass
class Pace:
    prompt_tokens: int
    # When the reply was asked for, and then when each token was chosen.
    moments: list[float] = field(default_factory=lambda: [time.perf_counter()])
    # Why it ended, unless the model ended it.
    cut_by: str | None = None


class _Stream(TextStreamer):
    def __init__(self, tokenizer: Any, end: str | None, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self._end, self._show, self._unshown = end, show, ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        ready = before_end(self._unshown + text, self._end, stream_end)
        self._unshown = (self._unshown + text)[len(ready) :]
        self._show(_CONTROLS.sub("", ready))


class Conversation:
    """A chat with one model. A `temperature` of None is the model's own, and 0 is greedy."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        context: int,
        temperature: float | None,
        system: str | None = None,
    ) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._system = system_turns(system)
        self._decoder = decoder_for(model, context)
        self._turns: list[dict[str, str]] = []
        self._said: list[dict[str, str]] = []
        settings = self._settings = model.generation_config
        own = (settings.temperature or 1.0) if settings.do_sample else 0.0
        self._temperature = own if temperature is None else temperature
        self._ends = turn_ends(tokenizer, settings.eos_token_id)

    @property
    def messages(self) -> list[dict[str, str]]:
        """All that was said since it was last cleared, forgotten turns included."""
        return [*self._system, *self._said]

    def clear(self) -> None:
        self._turns, self._said = [], []

    def reply(self, message: str, most_tokens: int | None, show: Callable[[str], None]) -> Pace:
        """Answer a message, and show the text as it comes. Ctrl-C ends the reply, and keeps it."""
        turns, tokens = self._with_message(message)
        pace = Pace(len(tokens))
        end = self._ends.text
        stream: Any = _Stream(self._tokenizer, end, show)
        try:
            while not pace.cut_by:
                token = self._choose(self._decoder.logits_after(tokens), tokens)
                pace.moments.append(time.perf_counter())
                if token in self._ends.tokens:
                    break
                tokens.append(token)
                stream.put(torch.tensor([token]))
                # Each token has a byte at least, so the end lies within this many.
                if end and end in self._text(tokens[pace.prompt_tokens :][-len(end.encode()) :]):
                    break
                if len(tokens) - pace.prompt_tokens == most_tokens:
                    pace.cut_by = "--max-tokens"
                elif len(tokens) == self._context:
                    pace.cut_by = "--context"
        except KeyboardInterrupt:
            pace.cut_by = "Ctrl-C"
        stream.end()
        text = before_end(self._text(tokens[pace.prompt_tokens :]), end, is_final=True)
        self._turns = [*turns, {"role": "assistant", "content": text}]
        self._said += self._turns[-2:]
        return pace

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _with_message(self, message: str) -> tuple[list[dict[str, str]], list[int]]:
        turns = [*self._turns, {"role": "user", "content": message}]
        longest = self._context - self._context // REPLY_SHARE
        while (
            len(tokens := prompt_tokens(self._tokenizer, self._system + turns)) > longest
            and len(turns) > 1
        ):
            turns = turns[2:]
        require_room(tokens, self._context)
        if len(turns) <= len(self._turns):
            tell("the context is full, so the oldest turns are forgotten")
        return turns, tokens

    def _choose(self, logits: Tensor, tokens: list[int]) -> int:
        settings = self._settings
        if (penalty := settings.repetition_penalty or 1) != 1:
            penalize: Any = RepetitionPenaltyLogitsProcessor(float(penalty))
            logits = penalize(torch.tensor([tokens]), logits[None])[0]
        best = int(logits.numpy().argmax())
        if not logits[best].isfinite():
            raise GinghamError("the model gave NaN or infinity; try it at other --bits than 16")
        if not self._temperature:
            return best
        top = logits.topk(min(settings.top_k or USUAL_TOP_K, len(logits)))
        chances = ((top.values - top.values[0]) / self._temperature).softmax(0)
        chances[chances.cumsum(0) - chances >= (settings.top_p or 1)] = 0
        return int(top.indices[chances.multinomial(1)])
