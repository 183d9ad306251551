"""The syntax of prompt lists: comments, `{a|b}` and `__wildcard__`."""

import hashlib
import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import accumulate
from pathlib import Path

from ...errors import FewStepError
from ...prompt_text import LORA_TAG
from .names import folded
from .paths import Paths
from .samples import BAD_FILE, Blob
from .text import MAX_CAPTION_BYTES, decode, tidy

MAX_VARIANTS = 1000
MAX_EXPANDED = 1_000_000
MAX_DEPTH = 32
MAX_WILDCARD_BYTES = 16 * 1024 * 1024

# "#1 dad" and "https://" are not comments. The fence around a list that was pasted from a chat is.
COMMENT = re.compile(r"^\s*#(?!\d).*|\s#\s.*|(?<!\S)//.*|^\s*```\w*\s*$")
# What ends a sample prompt of kohya's or Musubi's, or a prompt for Midjourney.
OPTIONS = re.compile(r" --(?:[whdslngfivqc]|ss|fs|cn|ci|ar|no|seed|style|stylize|chaos|niji|sref) ")
# A line for AUTOMATIC1111's script "Prompts from file or textbox".
WEBUI_OPTION = re.compile(r"(?:^| )--(?:\w*prompt|steps|cfg_scale|sampler_\w+|width|height|batch_size|n_iter)[ =]")
WEBUI_PROMPT = re.compile(r"""(?:^| )--prompt[ =](?:"(.*?)"|'(.*?)'|(.*?))(?= --\w|$)""")
OPTIONS_NOTE = "Options such as --n and --w are left out of the prompts. The teacher's negative prompt and size apply."
TOKEN = re.compile(r"(\\[{}|#]|\\__|[{}|]|(?<![^\W_])__(?:[^\W_]|\*/)(?:[\w ./*\\-]{0,200}?[^\s_])??__)")
COUNT_OR_WEIGHT = re.compile(r"[{|]\s*(?:[\d~@r-]+\$\$|[\d.]+::)|\$\{\w+=")


class Joined:
    """Parts that follow one another. Its variants are numbered, so any one is made without making the rest."""

    def __init__(self, parts: "list[str | Choice]") -> None:
        self.parts = parts
        self.longest: int = sum(len(part) if isinstance(part, str) else part.longest for part in parts)
        if self.longest > MAX_CAPTION_BYTES:
            raise FewStepError(f"it expands past the limit of {MAX_CAPTION_BYTES:,} characters")
        self.count: int = math.prod(part.count for part in parts if isinstance(part, Choice))

    def variant(self, number: int) -> str:
        texts = []
        for part in self.parts:
            if isinstance(part, Choice):
                number, own = divmod(number, part.count)
                part = part.variant(own)
            texts.append(part)
        return "".join(texts)


class Choice:
    def __init__(self, options: list[Joined]) -> None:
        self.options = options
        *self.starts, self.count = accumulate((option.count for option in options), initial=0)
        # Never zero, so that the limit on length also bounds choices between nothing and nothing.
        self.longest: int = 1 + max(option.longest for option in options)

    def variant(self, number: int) -> str:
        place = bisect_right(self.starts, number) - 1
        return self.options[place].variant(number - self.starts[place])


def prompt_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that hold more than a comment, with their numbers."""
    in_block = False
    for number, line in enumerate(text.splitlines(), 1):
        kept = []
        for piece in re.split(r"((?<!\S)/\*|\*/)", line):
            if piece == ("*/" if in_block else "/*"):
                in_block = not in_block
            elif not in_block:
                kept.append(piece)
        if prompt := COMMENT.sub("", "".join(kept)).strip():
            yield number, prompt
    if in_block:
        raise FewStepError("a comment opens with /* and is never closed. Close it with */")


class Wildcards:
    """Expands prompts. `__name__` is a line of `wildcards/name.txt` in the first of `folders` that has one."""

    def __init__(self, folders: list[Path], paths: Paths, as_format_3: bool = False) -> None:
        """A saved run of formats 1 to 3 goes on only with the prompts that it began with."""
        self.as_format_3 = as_format_3
        self.folders, self.paths = [folder for folder in folders if paths.allows(folder)], paths
        self._files: dict[str, Choice] = {}
        self._added = 0

    def expand(self, prompt: str) -> list[str]:
        """Every variant of the prompt, or a sample that depends on nothing but its text."""
        line = tidy(prompt)
        prompt = OPTIONS.split(line if self.as_format_3 else _without_webui_options(line))[0]
        if prompt != line and OPTIONS_NOTE not in self.paths.findings.notes:
            self.paths.findings.notes.append(OPTIONS_NOTE)
        template = self._parse(prompt, 0)
        self._added += min(template.count, MAX_VARIANTS) - 1
        if self._added > MAX_EXPANDED:
            raise FewStepError(f"wildcards give more than the limit of {MAX_EXPANDED:,} prompts. Use fewer lines")
        numbers = set(range(template.count)) if template.count <= MAX_VARIANTS else set()
        width, draws = template.count.bit_length() // 8 + 8, 0
        # Runs of formats 1 to 3 made a fixed number of draws, so a repeated variant left them with fewer prompts.
        while (draws if self.as_format_3 else len(numbers)) < min(template.count, MAX_VARIANTS):
            bits = hashlib.shake_128(f"{draws} {prompt}".encode()).digest(width)
            numbers.add(int.from_bytes(bits, "little") % template.count)
            draws += 1
        variants = dict.fromkeys(tidy(template.variant(number)) for number in sorted(numbers))
        return list(filter(None, variants))

    def _parse(self, prompt: str, depth: int) -> Joined:
        if tag := LORA_TAG.search(prompt):
            raise FewStepError(f"{tag[0]} loads nothing in a prompt. Remove it, and give that LoRA to the teacher")
        if syntax := COUNT_OR_WEIGHT.search(prompt):
            raise FewStepError(f"{syntax[0]!r}: counts, weights and variables are not supported. Write {{a|b}}")
        # For the prompt and each open brace, the options so far, each a list of parts.
        stack: list[list[list[str | Choice]]] = [[[]]]
        for index, token in enumerate(TOKEN.split(prompt)):
            if depth + len(stack) > MAX_DEPTH:
                raise FewStepError(f"choices nest past the limit of {MAX_DEPTH}, or a wildcard uses itself")
            if index % 2 == 0 or (token in "|}" and len(stack) == 1):
                stack[-1][-1].append(token)
            elif token == "{":
                stack.append([[]])
            elif token == "|":
                stack[-1].append([])
            elif token == "}":
                options = stack.pop()
                # Braces with no bar stay, as in JSON prompts.
                stack[-1][-1] += [Choice(list(map(Joined, options)))] if options[1:] else ["{", *options[0], "}"]
            elif token.startswith("__"):
                stack[-1][-1].append(self._file(token[2:-2], depth + len(stack)))
            else:
                stack[-1][-1].append(token[1:])
        if any(options[1:] for options in stack):
            raise FewStepError(r"a { is never closed. Close it, or write \{ for the character itself")
        # A brace that is never closed, and holds no bar, is plain text.
        parts = stack[0][0]
        for [unclosed] in stack[1:]:
            parts += ["{", *unclosed]
        return Joined(parts)

    def _file(self, name: str, depth: int) -> Choice:
        if name not in self._files:
            if not (found := next(filter(None, (self._matches(folder, name) for folder in self.folders)), None)):
                wanted = Path(*self.folders[:1], "wildcards", f"{name}.txt")
                raise FewStepError(f"__{name}__ needs the file {wanted}, with one option a line")
            self._files[name] = Choice([option for path in found for option in self._options(path, depth)])
        return self._files[name]

    def _matches(self, folder: Path, name: str) -> list[Path]:
        if "*" not in name:
            return list(filter(None, [self.paths.locate(folder, f"wildcards/{name}.txt")]))
        if not (top := self.paths.locate(folder, "wildcards")):
            return []
        pattern = folded(f"{name}.txt").replace("\\", "/")
        return [path for path in self.paths.files(top) if fnmatch(folded(path.relative_to(top).as_posix()), pattern)]

    def _options(self, path: Path, depth: int) -> list[Joined]:
        try:
            lines = prompt_lines(decode(Blob.of_file(path).read(MAX_WILDCARD_BYTES)))
            if not (options := [self._parse(tidy(line), depth) for _, line in lines]):
                raise FewStepError("a wildcard has no options")
        except BAD_FILE as error:
            place = f" (in {path.name})"
            raise FewStepError(str(error).replace(place, "") + place) from None
        return options


def _without_webui_options(line: str) -> str:
    if match := WEBUI_PROMPT.search(line):
        return "".join(match.groups(""))
    if prompt := WEBUI_OPTION.split(line)[0]:
        return prompt
    raise FewStepError("it has options but no prompt. Add --prompt, or remove the line")
