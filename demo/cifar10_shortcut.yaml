# Makes cifar10_shortcut.safetensors (the run's adapter.safetensors).
method: shortcut
model: cifar10
output: runs/cifar10_shortcut
