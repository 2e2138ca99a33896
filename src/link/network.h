/* What a communicator asks of the network. */
#pragma once

#include "base/base.h"

enum link_net { LINK_NET_ANY, LINK_NET_SOCKET, LINK_NET_IB };

/* All zeros asks for nothing. */
struct link_network {
    enum link_net net;
    bool has_class;
    uint8_t traffic_class;
};
