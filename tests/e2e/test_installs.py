"""The pack inside each usual install, as its user starts it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from comfy_server import ComfyServer
from fewstep.errors import FewStepError
from fewstep.files import read_metadata
from fewstep.host import bootstrap
from fewstep.host.builtin import demo
from harness import COMFYUI, ROOT, Node
from safetensors.torch import save_file

NOT_INSTALLED = shutil.ignore_patterns(".*", "tests*", "runs", "__pycache__", "custom_nodes", "*.jpg")
RUN = "{method: shortcut, steps: 2, batch_size: 2, rank: 4, report_samples: 0, preview_every: 0, output: run}"


def install_pack(base):
    return Path(shutil.copytree(ROOT, base / "custom_nodes/FewStep", ignore=NOT_INSTALLED))


def python(*words, cwd):
    """Isolated, as the portable build's is: neither the script's folder nor the user's packages are on its path."""
    done = subprocess.run(
        [sys.executable, "-I", *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def train_from(picture, train_py, cwd):
    (cwd / "run.yaml").write_text(RUN)
    python(train_py, "run.yaml", "--workflow", picture, "--private", "false", cwd=cwd)
    assert "style" in str(read_metadata(cwd / "run/adapter.safetensors"))


@pytest.fixture(scope="module")
def desktop(tmp_path_factory):
    """Desktop keeps ComfyUI, the user's folder and its list of model folders apart. It has drawn one picture."""
    top = tmp_path_factory.mktemp("desktop")
    base, loras, settings = top / "Documents/Comfy UI", top / "D/models/loras", top / "extra_models_config.yaml"
    for folder in (loras, base / "user", base / "input"):
        folder.mkdir(parents=True)
    install_pack(base)
    save_file(tiny.style_lora(demo.load_demo()), loras / "style.safetensors")
    settings.write_text(json.dumps({"comfyui_migration": {"base_path": str(top / "D"), "loras": "models/loras/"}}))
    flags = {f"--{name}-directory": base / name for name in ("user", "input", "output")}
    flags |= {"--base-directory": base, "--extra-model-paths-config": settings, "--database-url": "sqlite:///:memory:"}
    command = [sys.executable, str(COMFYUI / "main.py"), *(f"{flag}={value}" for flag, value in flags.items())]
    command += ["--cpu", "--disable-api-nodes", "--reserve-vram=1.5", "--disable-pinned-memory", "--cpu-vae"]
    loader = Node("FewStepDemoLoader")
    positive, negative = (Node("CLIPTextEncode", text=text, clip=loader[1]) for text in ("bag", ""))
    sampler = Node(
        "KSampler",
        model=Node("LoraLoaderModelOnly", model=loader, lora_name="style.safetensors", strength_model=0.5),
        latent_image=Node("EmptyLatentImage", width=112, height=112, batch_size=1),
        **{"positive": positive, "negative": negative, "seed": 0, "steps": 12, "cfg": 2.0, "denoise": 1.0},
        **{"sampler_name": "euler", "scheduler": "simple"},
    )
    saved = Node("SaveImage", images=Node("VAEDecode", samples=sampler, vae=loader[2]), filename_prefix="mine")
    with ComfyServer(command, base) as server:
        [picture] = server.run(saved.graph())
    return base, picture, settings


@pytest.mark.slow
def test_desktop_trains_from_a_saved_picture_with_no_flags(desktop):
    base, picture, _ = desktop
    train_from(picture, "custom_nodes/FewStep/train.py", base)


@pytest.mark.slow
def test_another_process_has_the_servers_folders_and_memory_flags(desktop):
    base, *_ = desktop
    program = (
        "from FewStep.host.bootstrap import start_comfyui; start_comfyui(None, 'cpu')\n"
        "import comfy.model_management as memory, folder_paths\n"
        "print(memory.EXTRA_RESERVED_VRAM / 2**30, memory.args.disable_pinned_memory, memory.args.cpu_vae,"
        " folder_paths.get_input_directory(), folder_paths.get_filename_list('loras'))"
    )
    found = python("-c", f"import sys; sys.path.append('custom_nodes')\n{program}", cwd=base)
    assert found.splitlines()[-1] == f"1.5 True True {base / 'input'} ['style.safetensors']"


@pytest.mark.slow
def test_the_portable_build_trains_before_it_was_ever_started_and_takes_comfyuis_flags(desktop, tmp_path):
    base, picture, settings = desktop
    comfyui = Path(shutil.copytree(COMFYUI, tmp_path / "ComfyUI", ignore=NOT_INSTALLED))
    install_pack(comfyui)
    # The user's custom_nodes came over from another install, with what its server left there.
    shutil.copy(base / "custom_nodes" / bootstrap.LAST_SERVER.name, comfyui / "custom_nodes")
    shutil.copytree(settings.with_name("D") / "models", comfyui / "models", dirs_exist_ok=True)
    train_from(picture, "ComfyUI/custom_nodes/FewStep/train.py", tmp_path)
    flags = ["--base-directory", base, "--extra-model-paths-config", settings, "--workflow", picture]
    (comfyui / "models/loras/style.safetensors").unlink()
    drawing = ["--adapter", "run/adapter.safetensors", "--prompt", "bag", "--output", "out"]
    python("ComfyUI/custom_nodes/FewStep", "sample", *flags, *drawing, cwd=tmp_path)
    assert len(list((tmp_path / "out").glob("*.png"))) == 1


def test_a_wrong_place_is_named(tmp_path):
    with pytest.raises(FewStepError, match="There is no ComfyUI in"):
        bootstrap.start_comfyui(tmp_path)
    with pytest.raises(FewStepError, match="--base-directory: there is no folder"):
        bootstrap.start_comfyui(COMFYUI, base_directory=tmp_path / "gone")
    (tmp_path / "paths.yaml").write_text("- loras")
    for name in ("paths.yaml", "gone.yaml"):
        with pytest.raises(FewStepError, match=f"{name} cannot be read as a list of model folders"):
            bootstrap._add_model_paths(tmp_path / name)
