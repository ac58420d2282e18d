from torch import nn
from torch.nn.functional import instance_norm

import shiftbench as sb


class HalfInstanceNorm(nn.Module):
    def __init__(self, bn):
        super().__init__()
        self.bn = bn

    def forward(self, x):
        return (self.bn(x) + instance_norm(x, weight=self.bn.weight, bias=self.bn.bias)) / 2


@sb.register("half-instance")
class HalfInstance(sb.NormAgent):
    def make_layer(self, bn):
        return HalfInstanceNorm(bn)
