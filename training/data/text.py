import codecs


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 with its byte-order mark, or Windows-1252."""
    # Imported here because the nodes must load without the training packages.
    from bs4.dammit import UnicodeDammit

    if data == codecs.BOM_UTF16_LE:  # An empty file from Notepad, too short for the library to recognise.
        return ""
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def tidy(caption: str) -> str:
    return " ".join(caption.split())
