import pytest
import spiking_network


@pytest.fixture(scope="package")
def network():
    return spiking_network.Network.drawn(8, inputs=2)


@pytest.fixture(scope="package")
def runs(network):
    return [network.run(40, seed) for seed in range(4)]


@pytest.fixture(scope="package")
def coupled(runs):
    return spiking_network.encoder(coupling=0.05).fit(runs[:3])
