# Makes demo_shortcut.safetensors (the run's adapter.safetensors). docs/demo.md has the commands.
method: shortcut
model: demo
data: runs/fashion/train
output: runs/demo_shortcut
cache: runs/fashion
steps: 7000
rank: 64
lr: 3e-3
adversarial: [0, 0, 5, 5]
report_samples: 0
