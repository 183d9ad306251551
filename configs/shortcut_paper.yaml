# The Shortcut Models paper's recipe (arXiv 2410.12557). It fixes one CFG scale: set `guidance` to a number for that.
method: shortcut
targets: paper
consistency_share: 0.25
huber: 0
saturation: 0
ema: 0.999
weight_decay: 0.1
optimizer: adamw
lr: 1e-4
lr_decay: false
