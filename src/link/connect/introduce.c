/* An introduction is a nonce, and then a peer info that is sealed for the receiver: it holds a key,
 * and commands are not secret. One with no bytes says that the sender has named all that it knows,
 * and one with a single byte asks the receiver to name them again. */
#include "link/connect/introduce.h"

#include <sodium.h>

#include "link/state.h"

/* How long an init waits, after the latest news, for the cables of those who have just met. */
#define SETTLING (2 * SECOND)

/* Relays are for rings and chains. In a larger job, sessions between all would cost too much. */
enum { CONTACTS_MAX = 64 };

/* Under the lock. */
static struct {
    bool are_wanted; /* from then on */
    uint32_t count;  /* of the peers that have been given a number */
    int64_t news_at;
} introductions;

#define EACH_PEER(peer)                                                                            \
    for (struct link_peer *peer = (struct link_peer *)link_locked_mesh()->contacts; peer;          \
         peer = (struct link_peer *)peer->contact.next)

static bool is_crowded(void) {
    uint32_t count = 0;
    EACH_PEER (peer) {
        if (!peer->contact.session.lost[0] && ++count > CONTACTS_MAX)
            return true;
    }
    return false;
}

static bool is_of_this_job(const struct link_peer *peer) {
    return peer->introduced && !peer->contact.session.lost[0] &&
           peer->info.job == link_self()->job && peer->info.node != link_self()->node;
}

static bool has_a_data_device(const struct link_peer_info *info) {
    for (uint32_t i = 0; i < info->fabric.count; i++)
        if (info->fabric.nics[i].role == FABRIC_DATA)
            return true;
    return false;
}

static bool lacks_a_cable(struct link_peer *peer) {
    struct link_distance distance;
    return is_of_this_job(peer) && peer->contact.probed &&
           peer->contact.session.tier >= LINK_MANAGEMENT &&
           peer->info.namespace != link_self()->namespace && has_a_data_device(link_self()) &&
           has_a_data_device(&peer->info) &&
           !link_map_find_distance(&link_locked_mesh()->map, peer->info.node, &distance);
}

static void want_introductions(void) {
    if (introductions.are_wanted)
        return;
    introductions.are_wanted = true;
    introductions.news_at = link_locked_mesh()->now;
    link_notify(LINK_CONTROL_THREAD);
}

static void derive_key(const struct link_peer_info *receiver,
                       uint8_t key[crypto_secretbox_KEYBYTES]) {
    static const char purpose[] = "introduction";
    crypto_generichash(key, crypto_secretbox_KEYBYTES, (const uint8_t *)purpose, sizeof purpose,
                       receiver->key, sizeof receiver->key);
}

enum { NONCE_BYTES = crypto_secretbox_NONCEBYTES, SEAL_BYTES = crypto_secretbox_MACBYTES };

static void seal(const struct link_peer_info *receiver, const struct link_peer_info *info,
                 struct writer *message) {
    uint8_t key[crypto_secretbox_KEYBYTES];
    uint8_t nonce[NONCE_BYTES];
    uint8_t plain[BOOTSTRAP_PEER_INFO_MAX];
    uint8_t sealed[SEAL_BYTES + sizeof plain];
    struct writer encoded = writer_on(plain, sizeof plain);
    link_peer_info_encode(info, &encoded);
    derive_key(receiver, key);
    randombytes_buf(nonce, sizeof nonce);
    crypto_secretbox_easy(sealed, plain, encoded.used, nonce, key);
    put_bytes(message, nonce, sizeof nonce);
    put_bytes(message, sealed, SEAL_BYTES + encoded.used);
}

static bool unseal(struct reader *message, struct link_peer_info *info) {
    uint8_t key[crypto_secretbox_KEYBYTES];
    uint8_t plain[BOOTSTRAP_PEER_INFO_MAX];
    const uint8_t *nonce = get_view(message, NONCE_BYTES);
    size_t size = message->left;
    derive_key(link_self(), key);
    if (message->failed || size < SEAL_BYTES || size > SEAL_BYTES + sizeof plain ||
        crypto_secretbox_open_easy(plain, message->bytes, size, nonce, key) != 0)
        return false;
    struct reader encoded = reader_on(plain, size - SEAL_BYTES);
    link_peer_info_decode(&encoded, info);
    return !encoded.failed;
}

/* With no `other`, it says that there are no more. */
static void introduce(struct link_peer *to, const struct link_peer *other) {
    uint8_t bytes[1 + NONCE_BYTES + SEAL_BYTES + BOOTSTRAP_PEER_INFO_MAX];
    struct writer message = writer_on(bytes, sizeof bytes);
    put_u8(&message, LINK_SAY_INTRODUCTION);
    if (other)
        seal(&to->info, &other->info, &message);
    link_session_say(&to->contact.session, &message);
}

static void tell_news(struct link_peer *peer) {
    if (!peer->introduction.number || !is_of_this_job(peer) ||
        peer->introduction.told == introductions.count)
        return;
    EACH_PEER (other) {
        if (other != peer && other->introduction.number > peer->introduction.told &&
            is_of_this_job(other))
            introduce(peer, other);
    }
    introduce(peer, NULL);
    peer->introduction.told = introductions.count;
    link_notify(LINK_PROGRESS_THREAD);
}

/* Only a process that has been heard is passed on, so none that has ended goes round for ever. */
void link_introductions_tend(int64_t now) {
    if (is_crowded())
        return;
    EACH_PEER (peer) {
        if (!introductions.are_wanted && peer->users && lacks_a_cable(peer))
            want_introductions();
    }
    if (!introductions.are_wanted)
        return;
    EACH_PEER (peer) {
        if (peer->introduction.number || !is_of_this_job(peer) || !peer->contact.session.ever_heard)
            continue;
        peer->introduction.number = ++introductions.count;
        introductions.news_at = now;
    }
    EACH_PEER (peer)
        tell_news(peer);
}

void link_introductions_ask_again(void) {
    uint8_t bytes[] = {LINK_SAY_INTRODUCTION, 0};
    struct writer message = {.bytes = bytes, .size = sizeof bytes, .used = sizeof bytes};
    EACH_PEER (peer) {
        if (peer->introduction.has_told_all && is_of_this_job(peer)) {
            peer->introduction.has_told_all = false;
            link_session_say(&peer->contact.session, &message);
            link_notify(LINK_PROGRESS_THREAD);
        }
    }
}

static bool is_worth_meeting(const struct link_peer_info *info) {
    const struct link_advert *advert = link_map_find(&link_locked_mesh()->map, info->node);
    /* Processes of one host have the same cables. */
    return info->job == link_self()->job && info->namespace != link_self()->namespace &&
           info->node != link_self()->node && !(advert && advert->version == LINK_PEER_DEAD) &&
           !is_crowded();
}

void link_introduction_receive(struct link_peer *from, struct reader *message) {
    struct link_peer_info info;
    want_introductions();
    if (!message->left) {
        from->introduction.has_told_all = true;
        return;
    }
    if (message->left == 1) {
        (void)get_u8(message);
        from->introduction.told = 0;
        link_notify(LINK_CONTROL_THREAD);
        return;
    }
    message->failed |= !unseal(message, &info);
    struct link_peer *peer =
        !message->failed && is_worth_meeting(&info) ? link_peer_find(&info) : NULL;
    if (!peer || peer->wanted_at)
        return;
    peer->wanted_at = introductions.news_at = link_locked_mesh()->now;
    link_peer_hand_to_control(peer);
}

bool link_introductions_may_help(struct link_peer *peer,
                                 bool (*is_member)(const struct link_peer *, const void *context),
                                 const void *context) {
    if (is_crowded() || !lacks_a_cable(peer))
        return false;
    want_introductions();
    bool has_others = !peer->introduction.has_told_all;
    EACH_PEER (other)
        has_others |= is_of_this_job(other) && !is_member(other, context);
    int64_t news_at = MAX(introductions.news_at, peer->wanted_at);
    return has_others && link_locked_mesh()->now - news_at < SETTLING;
}
