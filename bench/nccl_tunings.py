"""What NCCL is given on the lab's emulated RDMA, and the settings that may make it faster there."""

NCCL_SETTINGS = {
    "NCCL_NET": "IB",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_SET_STACK_SIZE": "1",  # Else it can hang where ranks share a GPU.
    "NCCL_NET_GDR_LEVEL": "LOC",  # This and the next are as on a GB10.
    "NCCL_DMABUF_ENABLE": "0",
    "NCCL_GIN_TYPE": "0",  # This and the next, or it crashes on a device that is not mlx5.
    "NCCL_GIN_ENABLE": "0",
    "NCCL_IB_MERGE_NICS": "0",  # Else it loses devices that have no real PCI path.
}
ONE_HALF = {"NCCL_IB_HCA": "=rocep1s0f0"}
TUNINGS = {
    "plain": {},
    "simple": {"NCCL_PROTO": "Simple"},
    "one-half": ONE_HALF,
    "lean": ONE_HALF | {"NCCL_MAX_NCHANNELS": "1", "NCCL_IB_USE_INLINE": "1"},
    "unmixed": {"NCCL_GRAPH_MIXING_SUPPORT": "0"},
    "sockets": {"NCCL_NET": "Socket"},
    # With no switch: talk to neighbours only, each through the port that is on its subnet.
    "ring": {
        "NCCL_IB_HCA": "roce",
        "NCCL_ALGO": "Ring",
        "NCCL_CROSS_NIC": "1",
        "NCCL_IB_SUBNET_AWARE_ROUTING": "1",
        "NCCL_IB_MQP_RETRY_CNT": "1",  # Where no cable leads, it would try for a minute.
    },
}


def settings_of(tuning: str) -> dict[str, str]:
    """A tuning is one of TUNINGS, or several with + between them."""
    return {name: text for each in tuning.split("+") for name, text in TUNINGS[each].items()}
