# Makes demo_model.safetensors (the run's model.safetensors). docs/demo.md has the commands.
method: flow
model: demo
from_scratch: true
data: runs/fashion/train
output: runs/demo_model
cache: runs/fashion
steps: 9000
batch_size: 64
lr: 4e-3
report_samples: 0
