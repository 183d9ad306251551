# Makes demo_shortcut.safetensors (the run's adapter.safetensors). docs/demo.md has the commands.
method: shortcut
model: demo
data: runs/fashion/train
output: runs/demo_shortcut
cache: runs/fashion
steps: 8000
rank: 64
lr: 3e-3
adversarial: [0, 0, 0.5, 0.5]
dmd: [0, 0, 0.5, 0.5]
discriminator_positions: [0.01, 0.1, 0.25]
report_samples: 0
