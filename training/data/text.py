"""Text from bytes. What would come out garbled is refused."""

import codecs
import re

from ...errors import FewStepError

MAX_CAPTION_BYTES = 64 * 1024
MAX_LIST_BYTES = 512 * 1024 * 1024
# Any bytes pass for Windows-1252, but no Western text holds these: a UTF-8 character, three accented letters in a
# row, two that make a whole word, or the lead bytes of Shift JIS.
NOT_WESTERN = re.compile(
    rb"[\xc2-\xd1][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}|[\xa1-\xaa\xac-\xba\xbc-\xff]{3}"
    rb"|(?<![a-zA-Z])[\xb0-\xba\xbc-\xff]{2}(?![a-zA-Z])|[\x81-\x83\x8d\x8f\x90\x9d]"
)


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 with its byte-order mark, or Windows-1252."""
    # Imported here because the nodes must load without the training packages.
    from bs4.dammit import UnicodeDammit

    if data == codecs.BOM_UTF16_LE:  # An empty file from Notepad, too short for the library to recognise.
        return ""
    read = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, is_unicode = read.unicode_markup or "", (read.original_encoding or "utf").startswith("utf")
    if "\0" in text:
        raise FewStepError("it holds NUL characters, as when PowerShell's >> appends UTF-16. Save it all as UTF-8")
    if not is_unicode and NOT_WESTERN.search(data):
        raise FewStepError("its encoding is unknown, or it mixes two. Save it as UTF-8")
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
