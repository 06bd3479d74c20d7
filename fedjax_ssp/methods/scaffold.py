"""SCAFFOLD (Karimireddy et al., ICML 2020)."""

from fedjax_ssp.core import trees
from fedjax_ssp.core.method import Method, Receipt
from fedjax_ssp.core.trees import PyTree


def scaffold(rounds: Method) -> Method:
    """As `fedavg`, with `c - c_i` added to each local gradient, where `c = sum p_i c_i`.

    `c_i` is the device's mean raw gradient in its last job, which under SGD is the paper's option II.
    """

    def receive(message: PyTree, control: PyTree, receipt: Receipt) -> tuple[PyTree, PyTree]:
        delta, change = message
        summand = rounds.receive(delta, None, receipt)[0], trees.scale(receipt.population_share, change)
        return summand, trees.add(control, change)

    def apply(params: PyTree, state: PyTree, total: PyTree) -> tuple[PyTree, PyTree]:
        params, optimizer_state = rounds.apply(params, state["optimizer"], total[0])
        return params, {"optimizer": optimizer_state, "control": trees.add(state["control"], total[1])}

    return Method(
        pace=rounds.pace,
        init_server=lambda params: {"optimizer": rounds.init_server(params), "control": trees.zeros(params)},
        init_memory=trees.zeros,
        broadcast=lambda state: state["control"],
        tilt=trees.subtract,
        send=lambda work, control: (work.delta, trees.subtract(work.gradient, control)),
        receive=receive,
        apply=apply,
        needs_gradient=True,
    )
