"""Tells a prompt's subject from the words that belong in every prompt: quality tags, trigger words and LoRA tags."""

import re
from collections.abc import Iterable

SLOT = "{prompt}"
LORA_TAG = re.compile(r"<(?:lora|lyco|hypernet):[^<>]*>", re.IGNORECASE)
# Tags that a model reads wherever they stand, also inside a sentence.
MODEL_TAG = re.compile(r"\bscore_\d(?:_up)?\b|\b(?:source|rating)_[a-z]+|\bembedding:[^\s,():]+", re.IGNORECASE)
QUALITY_TAG = re.compile(
    r"masterpiece|(?:best|top|highest|high|ultra|amazing|great|good)[ _]quality|(?:very )?(?:aesthetic|awa)"
    r"|absurdres|highres|(?:high|ultra)[ -]res(?:olution)?|newest|year 20\d\d|(?:great|high) score|safe"
    r"|(?:ultra|highly|very|extremely)[ -]detailed|sharp focus|raw photo|[48]k|u?hd|hdr",
    re.IGNORECASE,
)
SEPARATOR = re.compile(r"\.(?:\s|$)|\bBREAK\b|[\n\uff0c]")
# A comma inside brackets, as in (best quality, 8k:1.2), does not end a phrase.
PHRASE = re.compile(r"(?:\((?:[^()]|\([^()]*\))*\)|[^,])+")
WEIGHT = re.compile(r":\s*[\d.]+\s*\)|[()\[\]]")


def phrases(prompt: str) -> list[str]:
    """The parts between its commas and full stops, without LoRA tags."""
    parts = PHRASE.findall(SEPARATOR.sub(",", LORA_TAG.sub(" ", prompt)))
    return [" ".join(part.split()) for part in parts if part.strip()]


def unweighted(phrase: str) -> str:
    return WEIGHT.sub("", phrase).strip()


def is_only_tags(text: str) -> bool:
    """Whether it has words, and none of them says what the picture shows."""
    rest = QUALITY_TAG.sub("", MODEL_TAG.sub("", LORA_TAG.sub("", text)))
    return rest != text and not re.search(r"\w", unweighted(rest))


def mentions(text: str, words: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text, re.IGNORECASE))


def template_from(prompt: str, triggers: Iterable[str]) -> str:
    """Keeps the tags and `triggers` of a prompt, and puts the slot where the first of its other words were."""
    parts, triggers = [], list(triggers)
    for phrase in phrases(prompt):
        found = [trigger for trigger in triggers if mentions(phrase, trigger)]
        if is_only_tags(phrase) or unweighted(phrase) in found:
            parts.append(phrase)
        else:
            parts += [*MODEL_TAG.findall(phrase), *found, SLOT]
    return " ".join([", ".join(dict.fromkeys([*parts, SLOT])), *LORA_TAG.findall(prompt)])


def fill_template(template: str, prompt: str) -> str:
    """Leaves out each part of the template that the prompt already has, as one from a saved picture does."""
    parts = [part for part in template.split(",") if SLOT in part or not mentions(prompt, part.strip())]
    return " ".join(",".join(parts).replace(SLOT, prompt).split())
