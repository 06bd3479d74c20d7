"""SCAFFOLD (Karimireddy et al., ICML 2020)."""

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree


def scaffold(fedavg: Method) -> Method:
    """Return SCAFFOLD: FedAvg with control variates against client drift.

    Each local gradient gains `c - c_i`, where `c = sum(p_i * c_i)` over all devices. `c_i` is device `i`'s mean raw
    gradient in its last job, which under SGD is the paper's option II.
    """

    def receive(message: PyTree, control: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        delta, change = message
        summand = fedavg.receive(delta, None, receipt)[0], trees.scale(receipt.population_share, change)
        return summand, trees.add(control, change)

    def apply(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        params, optimizer_state = fedavg.apply(params, state["optimizer"], total[0])
        return params, {"optimizer": optimizer_state, "control": trees.add(state["control"], total[1])}

    return Method(
        pace=fedavg.pace,
        init_server=lambda params: {"optimizer": fedavg.init_server(params), "control": trees.zeros(params)},
        init_memory=trees.zeros,
        broadcast=lambda state: state["control"],
        tilt=trees.subtract,
        send=lambda work, control: (work.delta, trees.subtract(work.gradient, control)),
        receive=receive,
        apply=apply,
        needs_gradient=True,
    )
