"""A small real job for each library, on the device and on the CPU."""

import pytest
import torch
from support.devices import assert_matches_cpu, rand
from torch import nn

pytestmark = pytest.mark.full

CLOSE = {"atol": 1e-4, "rtol": 1e-3}


def fit(parameters, loss_of, steps=2, lr=0.05):
    """The loss of each step of SGD, and the parameters afterwards."""
    parameters = list(parameters)
    optimizer, losses = torch.optim.SGD(parameters, lr), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses, parameters


def compare(job, **tolerance):
    """As `assert_matches_cpu`, and the job must have stayed on the device that it was given."""

    def program(device):
        results = job(device)
        tensors = torch.utils._pytree.tree_leaves(results)
        assert {each.device.type for each in tensors} == {device}
        return results

    assert_matches_cpu(program, **tolerance or CLOSE)


def test_diffusers_trains_and_samples():
    diffusers = pytest.importorskip("diffusers")

    def job(device):
        network = diffusers.UNet2DModel(
            in_channels=1,
            out_channels=1,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            block_out_channels=(8, 8),
            layers_per_block=1,
            norm_num_groups=2,
        ).to(device)
        scheduler = diffusers.DDIMScheduler(100)
        images, noise = (rand(2, 1, 8, 8, seed=n).to(device) for n in range(2))
        times = torch.tensor([10, 70], device=device)
        noisy = scheduler.add_noise(images, noise, times)
        trained = fit(
            network.parameters(), lambda: (network(noisy, times)[0] - noise).square().mean()
        )
        scheduler.set_timesteps(3, device)
        with torch.no_grad():
            for time in scheduler.timesteps:
                noise = scheduler.step(network(noise, time).sample, time, noise).prev_sample
        return trained, noise

    compare(job)


@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit"])
def test_timm_trains(name):
    timm = pytest.importorskip("timm")

    def job(device):
        size = {"img_size": 64} if "vit" in name else {}
        model = timm.create_model(name, num_classes=3, **size).to(device)
        # Smaller images leave the last batch norms so few values that they magnify rounding.
        x, labels = rand(4, 3, 64, 64).to(device), torch.tensor([0, 1, 2, 0], device=device)
        loss = timm.loss.LabelSmoothingCrossEntropy()
        return fit(model.parameters(), lambda: loss(model(x), labels), lr=0.01)

    pytest.importorskip("timm.loss")
    compare(job)


def test_torchvision_detects():
    detection = pytest.importorskip("torchvision.models.detection")

    def job(device):
        backbone = nn.Conv2d(3, 4, 8, 8)
        backbone.out_channels = 4
        anchors = detection.rpn.AnchorGenerator(((8, 16),), ((1.0,),))
        # With room for every candidate, the samplers' random numbers choose only their order.
        model = detection.FasterRCNN(
            backbone,
            num_classes=3,
            min_size=32,
            rpn_anchor_generator=anchors,
            box_roi_pool=detection.faster_rcnn.MultiScaleRoIAlign(["0"], 2, 2),
            box_detections_per_img=5,
        ).to(device)
        images = [rand(3, 32, 32).sigmoid().to(device)]
        target = {"boxes": torch.tensor([[4.0, 5, 20, 22]]), "labels": torch.tensor([2])}
        targets = [{name: value.to(device) for name, value in target.items()}]
        trained = fit(model.parameters(), lambda: sum(model(images, targets).values()), steps=1)
        with torch.no_grad():
            (found,) = model.eval()(images)
        assert len(found["boxes"]) == 5
        return trained, found

    compare(job)


def test_sentence_transformers_encodes_and_ranks():
    library = pytest.importorskip("sentence_transformers")

    def job(device):
        model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
        texts = ["A cat sleeps.", "A kitten is resting on the sofa.", "Prices rose."]
        vectors = model.encode(texts, convert_to_tensor=True)
        return vectors, model.similarity(vectors, vectors).argsort(1)

    compare(job)


def test_gpytorch_fits_and_predicts():
    gpytorch = pytest.importorskip("gpytorch")

    class Process(gpytorch.models.ExactGP):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def job(device):
        x = torch.linspace(0, 3, 12).to(device)
        model = Process(x, x.sin(), gpytorch.likelihoods.GaussianLikelihood()).to(device)
        evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        trained = fit(model.parameters(), lambda: -evidence(model(x), x.sin()))
        posterior = model.eval()(x[:3] + 0.1)
        return trained, posterior.mean, posterior.variance

    compare(job)


def test_torchdiffeq_differentiates_an_adaptive_solver():
    torchdiffeq = pytest.importorskip("torchdiffeq")

    class Field(nn.Linear):
        def forward(self, time, y):
            return super().forward(y).tanh()

    def job(device):
        field, start = Field(2, 2).to(device), rand(3, 2).to(device)
        times = torch.tensor([0, 0.5, 1]).to(device)

        def loss():
            return (
                torchdiffeq.odeint_adjoint(field, start, times, rtol=1e-5, atol=1e-6)
                .square()
                .mean()
            )

        return fit(field.parameters(), loss)

    compare(job)


def test_pyg_classifies_graphs():
    geometric = pytest.importorskip("torch_geometric")

    def job(device):
        edges = torch.tensor([[0, 1, 2, 3, 0], [1, 2, 3, 0, 2]])
        graphs = [geometric.data.Data(rand(4, 3, seed=n), edges) for n in range(2)]
        batch = geometric.data.Batch.from_data_list(graphs).to(device)
        layers = nn.ModuleList([geometric.nn.GCNConv(3, 4), geometric.nn.GATConv(4, 2)]).to(device)

        def loss():
            x = layers[1](layers[0](batch.x, batch.edge_index).tanh(), batch.edge_index)
            logits = geometric.nn.global_mean_pool(x, batch.batch)
            return nn.functional.cross_entropy(logits, torch.arange(2, device=device))

        return fit(layers.parameters(), loss)

    compare(job)


def test_pyro_infers():
    pyro = pytest.importorskip("pyro")
    distributions = pytest.importorskip("pyro.distributions")

    def job(device):
        data = (rand(8) + 2).to(device)

        def model():
            # Enumerated, so that the result does not depend on the device's random numbers.
            means = pyro.param("means", torch.tensor([0.0, 1.0], device=device))
            with pyro.plate("data", 8, device=device):
                prior = distributions.Categorical(torch.ones(2, device=device))
                choice = pyro.sample("choice", prior, infer={"enumerate": "parallel"})
                pyro.sample("seen", distributions.Normal(means[choice], 1.0), obs=data)

        pyro.clear_param_store()
        loss = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1)
        inference = pyro.infer.SVI(model, lambda: None, pyro.optim.Adam({"lr": 0.1}), loss)
        losses = [inference.step() for _ in range(3)]
        return torch.tensor(losses, device=device), pyro.param("means")

    compare(job)


def test_captum_attributes():
    methods = pytest.importorskip("captum.attr")

    def job(device):
        model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)).to(device)
        x = rand(2, 3).to(device).requires_grad_()
        kinds = methods.IntegratedGradients, methods.DeepLift, methods.FeatureAblation
        return [kind(model).attribute(x, target=1) for kind in kinds]

    compare(job)


def test_opacus_clips_each_example():
    opacus = pytest.importorskip("opacus")

    def job(device):
        model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.Flatten(), nn.Linear(6, 2)).to(device)
        rows = torch.utils.data.TensorDataset(rand(8, 1, 4), torch.arange(8) % 2)
        model, optimizer, loader = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.5),
            data_loader=torch.utils.data.DataLoader(rows, 4),
            noise_multiplier=0.0,
            max_grad_norm=0.1,
            poisson_sampling=False,
        )
        for x, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(device)), labels.to(device)).backward()
            optimizer.step()
        return list(model.parameters())

    compare(job)
