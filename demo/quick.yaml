# The run of `scripts/dev.py demo`: the demo teacher, distilled from its ten prompts alone.
method: shortcut
model: demo
data: demo/prompts.txt
output: runs/demo
steps: 300
