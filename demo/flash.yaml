# Makes demo_flash.safetensors (the run's adapter.safetensors).
method: flash
model: demo
output: runs/demo_flash
steps: 1300
rank: 64
