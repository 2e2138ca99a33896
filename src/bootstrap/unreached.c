/* Why a search has not found its rendezvous. */
#include "bootstrap/search.h"

result bootstrap_search_fail_keyless(const struct bootstrap_search *search, const char *why) {
    return FAIL(
        ERR_USAGE,
        "rank %u needs a cluster key to meet at NCCL_COMM_ID=%s, since %s. " BOOTSTRAP_MAKE_A_KEY,
        search->rank, search->fields.comm_id_env, why);
}

static void explain_unreached(const struct bootstrap_search *search, char *text, size_t size) {
    const char *ended = search->fields.comm_id_env[0]
                            ? "rank 0 must run there, with Braid and not NCCL itself, and with the "
                              "same cluster key"
                            : "nothing listens for this id. The process that made it must still be "
                              "running, an init that was aborted or failed there ends it, and an "
                              "id serves only once";
    bool is_here = search->place_count &&
                   (search->places[0].local || bootstrap_search_is_own(search, &search->places[0]));
    enum fabric_cause cause = fabric_diagnose(&search->fabric, search->misses, search->place_count,
                                              search->fields.port, text);
    bool is_starved = false;
    for (uint32_t place = 0; place < search->place_count; place++)
        is_starved |= fabric_error_is_local(search->misses[place].error);
    if (is_starved) {
        base_format(text, size, "this process has run out of descriptors or memory");
    } else if (is_here || cause >= FABRIC_REFUSED || (search->refused && cause < FABRIC_DROPPED)) {
        base_format(text, size, "%s", ended);
        if (!is_here && search->fabric.is_isolated) {
            base_append(text, size, ". If that is so, this process is " FABRIC_CONTAINER);
        } else if (!is_here && cause == FABRIC_REFUSED && !search->tunnelled) {
            /* A firewall can answer as a closed port does, but not at the end of a tunnel. */
            base_append(text, size,
                        ". Only if that process is still waiting for this rank, a firewall refuses "
                        "the port; ");
            fabric_advise_on_firewall(search->fields.port, text, size);
        }
    } else if (search->was_accepted) {
        base_format(text, size,
                    "its host takes the call, and it does not answer; see whether it "
                    "is stopped");
    }
}

result bootstrap_search_fail(const struct bootstrap_search *search) {
    if (search->untrusted[0])
        return bootstrap_search_fail_keyless(search, search->untrusted);
    char cause[3 * BASE_TEXT_MAX];
    const char *attempts = search->attempts[0] ? search->attempts : "no call was made";
    explain_unreached(search, cause, sizeof cause);
    if (search->fields.comm_id_env[0])
        return FAIL(ERR_SYSTEM, "rank %u cannot reach rank 0 at NCCL_COMM_ID=%s: %s (%s)",
                    search->rank, search->fields.comm_id_env, cause, attempts);
    return FAIL(ERR_SYSTEM, "rank %u cannot reach the rendezvous on port %u: %s (%s)", search->rank,
                search->fields.port, cause, attempts);
}
