# Makes cifar10_text_shortcut.safetensors (the run's adapter.safetensors).
method: shortcut
model: cifar10_text
output: runs/cifar10_text_shortcut
