# The Flash Diffusion authors' config for SDXL (arXiv 2406.02347). docs/methods.md lists what differs.
method: flash
targets: paper
rank: 64
lora_layers: attention
guidance: [3, 13]
teacher_steps: 32
mixture: [[0, 0, 0.5, 0.5], [0.1, 0.3, 0.3, 0.3], [0.25, 0.25, 0.25, 0.25], [0.4, 0.2, 0.2, 0.2]]
adversarial: [0, 0.1, 0.2, 0.3]
dmd: [0, 0.3, 0.5, 0.7]
discriminator_positions: [0.01, 0.25, 0.5, 0.75]
balance: false
critic: student
dmd_power: 1
huber: 0
perceptual: 0
colour: 0
placement: even
saturation: 0
optimizer: adamw
lr: 1e-5
weight_decay: 0.01
lr_decay: false
ema: 0
steps: 20000
