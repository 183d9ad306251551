# Makes demo_flash.safetensors (the run's adapter.safetensors). docs/demo.md has the commands.
method: flash
model: demo
data: runs/fashion/train
output: runs/demo_flash
cache: runs/fashion
steps: 1600
rank: 64
lr: 3e-3
report_samples: 0
