# FedCD with a ResNet-8 on a fifth of CIFAR-10: about a quarter of an hour on two cores.
# For the comparison, add algorithm.name=fedavg or algorithm.name=feddf.
seed: 0
rounds: 60
algorithm: {name: fedcd}
data: {source: cifar10, proxy: cifar100, train_limit: 10000, test_limit: 4000}
clients: {count: 20, per_round: 8}
partition: {name: dirichlet, alpha: 0.1}
model: {name: resnet8}
local: {epochs: 3, batch_size: 64, lr: 0.01, momentum: 0.9, weight_decay: 1e-4, augment: true}
distill: {samples: 2048}
