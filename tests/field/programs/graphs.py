"""PyTorch Geometric: batches of graphs whose sizes differ, and lazily sized layers."""

import torch
from torch import nn
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool

import layerscope


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = GCNConv(-1, 32)
        self.attention = GATConv(32, 8, heads=4)
        self.head = nn.Linear(32, 3)

    def forward(self, graphs):
        nodes = self.convolution(graphs.x, graphs.edge_index).relu()
        nodes = self.attention(nodes, graphs.edge_index).relu()
        return self.head(global_mean_pool(nodes, graphs.batch))


def classifier(trial):
    data = FakeDataset(160, avg_num_nodes=20, avg_degree=3, num_channels=8, num_classes=3)
    loader, model = DataLoader(data, batch_size=16, shuffle=True), Classifier()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    if trial.watched:
        layerscope.watch(model)
    with trial.training(model.parameters):
        for _ in range(10):
            for graphs in loader:
                loss = nn.functional.cross_entropy(model(graphs), graphs.y)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                trial.losses.append(loss.item())
