"""What a run trains on when the config does not say: the graph's own words, at more than its own shape."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import comfy.sd1_clip

from ...errors import FewStepError
from ...files import read_metadata
from ...host.capture.teacher import Teacher
from ...host.models.families import accelerator_sampler
from ...prompt_text import LORA_TAG, MODEL_TAG, is_only_tags, mentions, phrases, template_from, unweighted
from ...training.config import Config
from ...training.data.sources import DEFAULT_PROMPTS

# A save of formats 1 to 3 lacks these keys, and has to go on with the prompts that it began with.
BEFORE_TEMPLATES = {"prompt_template": None, "own_prompt": "", "vary_aspect": False}
# A phrase of up to so many words is kept whole, as "ohwx man" is. Of a longer one, only the trigger is kept.
SHORT_PHRASE = 3
# The triggers that DreamBooth's tutorials suggest. They were chosen because CLIP has a token for each.
RARE_TOKENS = {"sks", "ohwx", "zwx", "TOK"}
# A tag that is on this share of a LoRA's training pictures acts as its trigger.
TRIGGER_SHARE = 0.9


def prompt_defaults(teacher: Teacher, config: Config, is_resumed: bool) -> dict[str, Any]:
    own, prompts = teacher.own_prompt, teacher.family.prompts or DEFAULT_PROMPTS
    for tag in LORA_TAG.findall(config.prompt_template or ""):
        if tag not in own:
            raise FewStepError(
                f"prompt_template: the teacher is the graph as it is, and its prompt has no {tag}. "
                "Add that LoRA to the graph or to loras, and remove the tag here.",
                key="prompt_template",
            )
    defaults: dict[str, Any] = {"data": str(prompts)} if teacher.prompt_inputs else {}
    if is_resumed:
        return defaults | BEFORE_TEMPLATES
    is_size_set = config.model_fields_set & {"sizes", "resolution", "aspect_buckets"}
    defaults["vary_aspect"] = teacher.takes_other_shapes and not is_size_set
    if not teacher.family.takes_classes:
        defaults["prompt_template"] = template_from(own, _triggers(teacher))
        defaults["own_prompt"] = "" if config.data else own
    return defaults


def _triggers(teacher: Teacher) -> list[str]:
    """The words of the graph's prompt that call up what its LoRAs, or its checkpoint, were trained on."""
    loras = [path for path in teacher.files.values() if path.name in teacher.loras]
    loras = [path for path in loras if not accelerator_sampler(path.name)]
    parts = [unweighted(phrase) for phrase in phrases(teacher.own_prompt) if not is_only_tags(phrase)]
    short = [part for part in parts if len(part.split()) <= SHORT_PHRASE]

    words = [word for path in loras for word in _recorded_triggers(path) if mentions(teacher.own_prompt, word)]
    names = " ".join(_letters(path.stem) for path in loras)
    words += [part for part in short if len(_letters(part)) > 3 and _letters(part) in names]
    # Without a LoRA, a rare word far into the prompt is more likely a part of its subject.
    searched = MODEL_TAG.sub("", " ".join(parts if loras else parts[:1]))
    words += list(filter(_is_made_up, re.findall(r"[\w-]+", searched)))[: len(loras) + 1]
    if loras and not words and len(parts) > 1 and parts[0] in short:
        # Model pages tell their users to begin the prompt with the trigger.
        words = parts[:1]
    whole = (next((part for part in short if mentions(part, word)), word) for word in words)
    return list(dict.fromkeys(whole))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _recorded_triggers(lora: Path) -> Iterator[str]:
    """From the metadata of ModelSpec, and of kohya's trainer, whose form other trainers copy."""
    with suppress(ValueError, AttributeError, TypeError):
        metadata = read_metadata(lora)
        yield from phrases(metadata.get("modelspec.trigger_phrase", ""))
        for counts in json.loads(metadata.get("ss_tag_frequency", "{}")).values():
            least = TRIGGER_SHARE * max(counts.values(), default=0)
            yield from (tag.strip() for tag, count in counts.items() if count >= least and tag.strip())


@cache
def _vocabulary() -> dict[str, int]:
    """CLIP's, which ComfyUI ships. It has a token for each common English word."""
    return json.loads((Path(comfy.sd1_clip.__file__).parent / "sd1_tokenizer/vocab.json").read_bytes())


def _is_made_up(word: str) -> bool:
    """As mychar and sn34k3r are, and 1girl, 35mm and long_hair are not."""
    if not word.isascii():
        return False
    pieces = (piece.lstrip("0123456789") for piece in re.split("[_-]", word.lower()))
    is_unknown = any(piece and f"{piece}</w>" not in _vocabulary() for piece in pieces)
    return is_unknown or word in RARE_TOKENS
