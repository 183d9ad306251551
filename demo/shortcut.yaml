# Makes demo_shortcut.safetensors (the run's adapter.safetensors).
method: shortcut
model: demo
output: runs/demo_shortcut
steps: 1300
rank: 64
