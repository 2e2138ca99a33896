/* Whether the paths that a new group has found are ones that the settings and its config allow. */
#include "link/connect/diagnose.h"
#include "link/connect/report.h"
#include "link/group.h"
#include "link/state.h"

/* NCCL_NET=IB chooses how a job begins. Once RDMA has reached a peer, any path may stand in. */
static result check_rdma(struct link_group *group, const struct link_member *member) {
    char peer[BASE_MESSAGE_MAX / 4];
    char setting[BASE_TEXT_MAX] = "NCCL_NET=IB";
    char cause[BASE_TEXT_MAX + LINK_HOST_MAX] = "";
    uint32_t rank = link_rank_of(group, member);
    bool insists = link_self()->rdma_only || member->peer->info.rdma_only;
    if (link_self()->rdma_only)
        setting_describe(SETTING_NET, setting, sizeof setting);
    else if (!insists)
        base_format(setting, sizeof setting, "config->netName=IB");
    insists |= member->network.net == LINK_NET_IB;
    link_lock();
    member->peer->had_rdma |= link_group_reach(group, group->request.rank, rank).tier <= LINK_RDMA;
    LIST_EACH (conn, member->peer->conns) {
        member->peer->had_rdma |= conn->spec.tier == LINK_RDMA && conn->worked;
        if (conn->spec.tier == LINK_RDMA && conn->given_up)
            base_format(cause, sizeof cause, "%s", conn->why);
    }
    bool fails = insists && !member->peer->had_rdma;
    if (fails && !cause[0] && !link_diagnose_no_cable(member->peer, cause))
        (void)link_report_explain_tcp(member->peer, cause, sizeof cause);
    link_unlock();
    if (!fails)
        return OK;
    link_group_explain(group, rank, peer, sizeof peer);
    return FAIL(ERR_SYSTEM,
                "rank %u cannot connect to %s: %s is set, and no RDMA port reaches it: %s",
                group->request.rank, peer, setting, cause);
}

/* Where slots are barred from the only paths that there are, waiting would be for ever. */
static result check_reach(struct link_group *group, const struct link_member *member) {
    char peer[BASE_MESSAGE_MAX / 2];
    char cause[BASE_TEXT_MAX];
    uint32_t rank = link_rank_of(group, member);
    link_lock();
    bool barred = link_session_of(member)->tier == LINK_CONTROL_ONLY &&
                  link_group_reach(group, group->request.rank, rank).hops == 1;
    if (barred && !link_diagnose_banned_cable(member->peer, cause))
        base_format(cause, sizeof cause,
                    "only the management network reaches it, and BRAID_MANAGEMENT forbids that, "
                    "or NCCL_SOCKET_IFNAME excludes its device at one end");
    link_unlock();
    if (!barred)
        return OK;
    link_group_explain(group, rank, peer, sizeof peer);
    return FAIL(ERR_SYSTEM, "rank %u cannot connect to %s: %s", group->request.rank, peer, cause);
}

result link_group_check_paths(struct link_group *group) {
    EACH_MEMBER (member, group) {
        TRY(check_rdma(group, member));
        TRY(check_reach(group, member));
    }
    return OK;
}
