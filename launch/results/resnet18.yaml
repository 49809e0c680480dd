# The FedCD paper's comparison with its model, data and distillation, for a GPU.
# It has a fifth of the paper's local epochs at ten times the rate, and fewer rounds.
base:
  - ../cifar10-paper.yaml
  - rounds: 60
    local: {epochs: 2, lr: 0.01}
    eval: {before_distillation: false}
    engine: {precision: bf16, checkpoint_every: 10}
grid:
  algorithm: [fedavg, feddf, fedcd]
seeds: [0, 1, 2]
report: {baseline: fedavg}
