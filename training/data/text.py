"""Text from bytes. What would come out garbled is refused."""

import codecs

from ...errors import FewStepError

MAX_CAPTION_BYTES = 64 * 1024
MAX_LIST_BYTES = 512 * 1024 * 1024


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 with its byte-order mark."""
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FewStepError(f"line {line} is not UTF-8. Save it as UTF-8, which Excel calls CSV UTF-8") from None
    if "\0" in text:
        raise FewStepError("it holds NUL characters, as when PowerShell's >> appends UTF-16. Save it all as UTF-8")
    return text


def whole_characters(text: str) -> str:
    """JSON and YAML escapes write an emoji as two halves, and a tool that cuts text short may keep only one."""
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise FewStepError("it holds a broken character, such as half an emoji. Delete that character") from None


def tidy(caption: str) -> str:
    if len(caption) > MAX_CAPTION_BYTES:
        raise FewStepError(f"over the limit of {MAX_CAPTION_BYTES:,} characters for one caption or prompt")
    return " ".join(whole_characters(caption).split())
