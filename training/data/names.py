"""What the names of files and folders mean, in our conventions and in other tools'."""

import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby

IMAGE_SUFFIXES = {"png", "jpg", "jpeg", "jfif", "webp", "bmp", "tif", "tiff", "gif", "avif"}
CAPTION_SUFFIXES = ("txt", "caption", "json")
COMPANIONS = ("mask", "lowres", "control", "face")
# No task reads OneTrainer's conditioning image, but it is no training picture either.
COMPANION_ENDINGS = {f".{kind}": kind for kind in COMPANIONS} | {"-masklabel": "mask", "-condlabel": "condlabel"}
TABLE_NAMES = ("metadata.jsonl", "metadata.csv")
SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "__pycache__"}
CACHE_NAME = "encoded_data"
# Our cache, the system's own folders, and those that ai-toolkit makes inside a data set.
FOREIGN_FOLDERS = {CACHE_NAME, "lost+found", "system volume information", "_controls", "_latent_cache", "_t_e_cache"}
RUN_MARKS = ("run.lock", "state.safetensors")
RUN_OUTPUTS = re.compile(
    r"previews|snapshots|tensorboard|comparison\.png|report\.html|train\.log|run\.lock|cache\.sqlite.*|.*\.safetensors"
    r"|run_inputs|graph\.json|needs\.json|fewstep_files|(comparison|report|graph|needs)_fewstep.*"
    r"|rollouts|report_cache|encoded_data|rounds\.json"
)
NOT_PROMPTS = re.compile(r"(readme|licen[cs]e|requirements)\b", re.IGNORECASE)

KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")
MAX_KOHYA_REPEATS = 200
# A camera's folder (100_FUJI), a date or a size (12_2024, 64_64x64), or pictures of a size (128_crops).
NOT_KOHYA = re.compile(r"\d{3}_[A-Z\d]{4}|[\d_x. -]+|\d+_(?i:px|pixels|crops?|cropped|resized|thumbs|thumbnails)")


def is_system(name: str) -> bool:
    return any(part.lower() in SYSTEM_NAMES or re.match(r"\.[^.]", part) for part in name.split("/"))


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1][1:].lower() in IMAGE_SUFFIXES


def kohya_folder(name: str) -> tuple[int, str]:
    """The repeats and the caption that a folder such as `10_blue bag` gives its images."""
    match = KOHYA_FOLDER.fullmatch(name)
    if not match or int(match[1]) > MAX_KOHYA_REPEATS or NOT_KOHYA.fullmatch(name):
        return 1, ""
    return int(match[1]), match[2]


def split_name(name: str) -> tuple[str, str, str]:
    """`a.mask.png` is (a, mask, png). `a.jpg.txt` captions `a.jpg`, so its stem is `a` too."""
    stem, suffix = os.path.splitext(folded(name))
    for ending, kind in COMPANION_ENDINGS.items():
        if stem.endswith(ending) and is_image(name):
            return stem.removesuffix(ending), kind, suffix[1:]
    return os.path.splitext(stem)[0] if is_image(stem) else stem, "", suffix[1:]


def by_stem(names: list[str]) -> Iterator[list[str]]:
    def stem(name: str) -> str:
        return split_name(name)[0]

    return (list(group) for _, group in groupby(sorted(names, key=stem), stem))
