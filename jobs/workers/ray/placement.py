"""How many workers a cluster gets, and what each asks of Ray."""

from typing import NamedTuple

from infer.engine.core.errors import Refusal


class Reservation(NamedTuple):
    workers: int
    room: int  # for how many there is room now. The rest wait, which is what makes a cluster scale up
    resources: dict[str, int]  # of each


def reserve(nodes: list[dict[str, float]], workers: int | None, device: str, gpus_each: int) -> Reservation:
    """One to a GPU. Without GPUs, one to a node, or `workers` with as many cores each as there is room for."""

    def room(resource: str, each: int) -> int:
        return sum(int(node.get(resource, 0)) // each for node in nodes)

    if ":" in device:
        raise Refusal(f"--device {device} cannot be used with --ray, which chooses the GPUs. Leave it out")
    if device == "cuda" or (device == "auto" and room("GPU", 1)):
        reservation = Reservation(0, room("GPU", gpus_each), {"num_gpus": gpus_each, "num_cpus": 0})
        lack = f"{gpus_each} GPUs" if gpus_each > 1 else "a GPU"
        usual = reservation.room
    else:
        sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        fitting = [each for each in range(1, max(sizes, default=0) + 1) if room("CPU", each) >= (workers or len(sizes))]
        cores = max(fitting, default=1)
        reservation = Reservation(0, room("CPU", cores), {"num_cpus": cores})
        lack, usual = "a core", reservation.room
    if not (workers or usual):
        raise Refusal(f"no node of the Ray cluster has {lack}. Add one, or give --workers N to wait for them")
    return reservation._replace(workers=workers or usual)
