# Makes cifar10_flash.safetensors (the run's adapter.safetensors).
method: flash
model: cifar10
output: runs/cifar10_flash
