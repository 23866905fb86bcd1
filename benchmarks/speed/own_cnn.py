"""The network of the workload `cnn`, as a user would write it."""

from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.first = nn.Conv2d(input_shape[0], 16, 3, padding=1)
        self.second = nn.Conv2d(16, 32, 3, padding=1)
        self.hidden, self.output = nn.Linear(32 * 7 * 7, 64), nn.Linear(64, num_classes)

    def forward(self, images):
        for convolution in (self.first, self.second):
            images = functional.max_pool2d(functional.relu(convolution(images)), 2)
        return self.output(functional.relu(self.hidden(images.flatten(1))))
