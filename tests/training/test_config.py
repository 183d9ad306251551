import pytest
from fewstep.cli.main import main, split_overrides
from fewstep.errors import FewStepError
from fewstep.training.config import KEYS
from fewstep.training.config_file import PRESETS, build_config, read_settings
from harness import ROOT

CLEAN = "method: shortcut\nmodel: demo\ndata: C:\\Users\\Zoë\\new images\noutput: 007\nlr: 1e-4\nnegative_prompt: no\n"


def resolved(config, defaults=None):
    return config.resolved((defaults or {}) | config.given({}))


def read(tmp_path, content):
    path = tmp_path / "run.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return build_config(read_settings(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_as_meant(tmp_path, encoding):
    text = CLEAN.replace("method: shortcut", "Method: Shortcut").replace("\n", "\r\n\r\n")
    config = read(tmp_path, text.encode(encoding))
    assert (config.method, config.data, config.output) == ("shortcut", "C:\\Users\\Zoë\\new images", "007")
    assert (config.lr, config.negative_prompt) == (1e-4, "no")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("bach_size: 2", "bach_size: unknown key. Did you mean batch_size?"),
        ("learning_rate: 1", "Did you mean lr?"),
        ("learning_rat: 1", "learning_rat: unknown key. Did you mean lr?"),
        ("guidance: 3-7", "Write a range as [3, 7]."),
        ("skip: 7", "sampler, prompt_input and skip name its nodes"),
        ("steps: 0", "steps: Input should be greater than or equal to 1, not '0'"),
        ("shift: nan", "shift: Input should be a finite number"),
        ("task: colour", "task: Input should be 'text', 'inpaint'"),
        ("guidance: [5, 2]", "guidance: give the lower scale first"),
        ("guidance: 0.5", "guidance: Input should be greater than or equal to 1"),
        ("huber: -1", "huber: Input should be greater than or equal to 0"),
        ("targets: both", "targets: Input should be 'rollouts' or 'paper'"),
        ("from_scratch: true\ntargets: rollouts", "targets: from scratch there is no teacher"),
        ("prompt_template: mychar", "write {prompt} where each training prompt goes"),
        ("prompt_template: {prompt}, 8k", "or a prompt in single quotes"),
        ("lora: a", "Did you mean loras?"),
        ("height: 512", "Did you mean sizes?"),
        ("sample_prompts: a", "Did you mean data?"),
        ("sizes: [832, 1216]", "sizes: write each as width x height"),
        ("sizes: 833x1216", "sizes: Input should be a multiple of 8"),
        ("loras: {a: strong}", "loras: Input should be a valid number"),
        ("loras: [a, a]", "a is named twice"),
        ("workflow: a.png", "the workflow names the model"),
        ("hubber: 1", "Did you mean huber?"),
        ("task: canny", "control: the tasks canny and depth"),
        ("lr: 1e-3", "sets lr twice (line 7)"),
        ("preset: flash_sd15", "preset: flash_sd15 is for method flash"),
        ("preset: ../demo/quick", "preset: must be one of flash_pixart"),
        ('vae: "D:\\new\\vae.safetensors"', "Use single quotes"),
        ('vae: "C:\\Users\\me"', "put a Windows path or a prompt in single quotes"),
        ("a: &x [1]\nb: *x", "alias"),
        ("guidance: " + "[" * 50_000, "nests deeper than the limit of 16"),
        ("#" * 300_000, "over the limit of 256 KB"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_name_the_key_and_what_is_allowed(tmp_path, extra, message):
    with pytest.raises(FewStepError) as error:
        read(tmp_path, CLEAN + extra)
    assert message in str(error.value)


def test_a_misspelt_key_gets_one_short_line(tmp_path):
    with pytest.raises(FewStepError) as error:
        read(tmp_path, CLEAN + "learning_rat: 1\nguidance: 3-7")
    assert [line.split(":")[0].strip() for line in str(error.value).splitlines()[1:]] == ["learning_rat", "guidance"]
    assert "batch_size" not in str(error.value)


def test_nodes_are_named_by_number_or_by_title(tmp_path):
    config = read(tmp_path, "method: flash\noutput: o\nworkflow: a.png\nsampler: 12:3\nskip: [7, Free U]")
    assert (config.sampler, config.skip) == ("12:3", ("7", "Free U"))


def test_a_missing_key_is_named_without_a_traceback(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text("method: flash\nmodel:\n")
    assert main(["train", str(tmp_path / "run.yaml"), "--output", "x"]) == 1
    assert "model: missing" in capsys.readouterr().err


def test_loras_and_sizes_in_each_form(tmp_path):
    config = read(tmp_path, CLEAN + "loras:\n  - a\n  - B: 0.5\nsizes: [832x1216, 512 X 512, [64, 32]]")
    assert (config.loras, config.sizes) == ({"a": 1, "B": 0.5}, ((832, 1216), (512, 512), (64, 32)))
    assert resolved(config).flat() == config.flat()


def test_overrides():
    words = ["--batch-size", "8", "--guidance=[2, 5]", "--negative_prompt", "[ugly]: #1"]
    assert split_overrides(words) == {"batch_size": "8", "guidance": ["2", "5"], "negative_prompt": "[ugly]: #1"}
    assert split_overrides(["--prompt-template", "{prompt}, 8k"]) == {"prompt_template": "{prompt}, 8k"}
    with pytest.raises(FewStepError, match="Expected --key value"):
        split_overrides(["--steps"])


def test_the_user_outranks_the_preset_and_the_preset_the_family():
    config = build_config({"preset": "flash_sd15", "model": "m", "data": "d", "output": "o", "lr": "3e-4"})
    config = resolved(config, {"rank": 8, "lr": 1e-3, "resolution": 512})
    assert (config.lr, config.rank, config.resolution, config.guidance) == (3e-4, 128, 512, (3, 13))


@pytest.mark.parametrize("path", [*PRESETS.glob("*.yaml"), *(ROOT / "demo").glob("*.yaml")], ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    settings = {"model": "m", "data": "d", "output": "o"} | read_settings(path)
    assert resolved(build_config(settings)).method == settings["method"]


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        ({"method": "shortcut"}, "mixture", [[1, 0, 0, 0]] * 4),
        ({"method": "shortcut"}, "consistency_share", 0.5),
        ({"method": "shortcut"}, "caption_dropout", 0.2),
        ({"method": "shortcut", "targets": "Paper"}, "dmd", 1),
        ({"method": "shortcut", "from_scratch": True}, "teacher_steps", 8),
        ({"method": "flash"}, "consistency_share", 0.5),
        ({"method": "flow"}, "huber", 0),
        ({"method": "flow"}, "targets", "paper"),
    ],
)
def test_a_key_without_effect_is_refused_by_name(recipe, key, value):
    settings = {"model": "m", "data": "d", "output": "o"} | recipe
    with pytest.raises(FewStepError, match=f"{key}: has no effect with method: {recipe['method']}.* Remove it"):
        resolved(build_config(settings | {key: value}))
    assert key not in resolved(build_config(settings), {key: value}).flat()


def test_a_presets_keys_are_not_held_against_the_user():
    settings = {"preset": "shortcut_paper", "model": "m", "data": "d", "output": "o"}
    assert resolved(build_config(settings | {"targets": "rollouts"})).objective.perceptual[0]
    assert resolved(build_config(settings | {"from_scratch": True})).objective.consistency_share == 0.25


def test_every_key_is_documented():
    page = (ROOT / "docs/config.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in page] == []
