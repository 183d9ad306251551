"""The key `init`, from other trainers' accelerators."""

import tiny
import torch
from safetensors.torch import save_file


def test_a_wan_accelerator_with_changes_to_its_modulation_is_a_start(make_training, tmp_path, caplog):
    layer, down, up = "diffusion_model.blocks.0.self_attn.q", torch.full((4, 48), 0.1), torch.full((48, 4), 0.01)
    tensors = {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}
    tensors["diffusion_model.blocks.0.diff_m"] = torch.ones(1, 6, tiny.WAN["dim"])
    save_file(tensors, path := tmp_path / "lightx2v.safetensors")
    student = make_training("wan", init=str(path)).net.trainable("student")
    assert torch.allclose(student[f"{layer}.lora_B.weight"] @ student[f"{layer}.lora_A.weight"], up @ down)
    assert "left out 1 changes" in caplog.text and "blocks.0.diff_m" in caplog.text
