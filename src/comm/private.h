/* What the files of this folder call in each other. */
#pragma once

#include "comm/comm.h"
#include "telemetry/telemetry.h"

enum { COMM_LETTER_MAX = 400 };

/* A communicator that has been asked for. */
struct comm_birth {
    struct comm_birth *next;
    /* On the caller's thread, in the order of the calls, unless the call is refused. Or NULL. */
    result (*begin)(struct comm_birth *birth);
    result (*run)(struct comm_birth *birth);
    struct comm_order order;
    struct comm *comm;   /* a split makes it in `run` */
    struct comm *parent; /* or NULL */
    bool blocking, is_split, has_id;
    struct bootstrap_id id;
    int32_t color, key;
    pthread_t thread;
    bool threaded;
    result outcome;

    /* The rest is for one that has a parent. */
    const char *function; /* the entry point, for messages */
    uint64_t name;        /* the same on all ranks, and unlike that of any sibling */
    bool begun, withdrawn;
    struct comm_birth *_Atomic next_watched;
    atomic_bool cancelled;
    char culprit[COMM_LETTER_MAX - sizeof(uint16_t)]; /* the rank where it failed first, and why */
    /* The parent's ranks that it needs, this one among them. In the end, in the child's order. */
    uint32_t partner_count, partners[];
};

/* birth.c */
result comm_birth_make(const struct comm_order *order, struct comm *parent,
                       struct comm_birth **birth);
/* Takes the birth over, and runs it now or at the end of the group. With a `size`, it first makes
 * the communicator and sets the handle. */
result comm_birth_submit(struct comm_birth *birth, struct exec_device *device, uint32_t size,
                         uint32_t rank);
/* Runs the births side by side, or with `run` false drops them. Frees the list. */
result comm_births_finish(struct comm_birth *list, bool run);
/* Runs a function on a thread that nobody joins. */
result comm_detach(void *(*run)(void *), void *argument);
/* Around work in the background, of which comm_state gives the outcome. */
void comm_pending_begin(struct comm *comm);
void comm_pending_end(struct comm *comm, result outcome);

/* create.c. If comm_make fails after it has set `made`, that must be retired. */
result comm_make(struct exec_device *device, uint32_t size, uint32_t rank,
                 const struct comm_config *config, struct comm **made);
/* The two ways to connect a birth's communicator: by its id, or through its parent. */
result comm_join(struct comm_birth *birth);
result comm_derive(struct comm_birth *birth);

/* withdraw.c */
/* Tells the partners that this rank has failed, unless they have been told or never knew of it. */
void comm_birth_withdraw(struct comm_birth *birth);
/* Calls `connect`, and meanwhile sets `cancelled` if a partner withdraws or the caller aborts. */
result comm_birth_connect(struct comm_birth *birth, result (*connect)(struct comm_birth *));
/* From the parent's watch. */
void comm_births_watch(struct comm *parent);

/* group.c. Returns false, and leaves `birth` to the caller, outside a group. */
bool comm_group_defer(struct comm_birth *birth);

/* mail.c: what the ranks tell each other beside their slots. This is the first byte. */
enum comm_mail {
    COMM_MAIL_LETTER,
    COMM_MAIL_RETIRED,
    COMM_MAIL_REPORT,
    COMM_MAIL_MISMATCH, /* fails every rank */
    COMM_MAIL_BLAME,    /* the sender has failed, for want of the rank that this describes */
};
struct comm_mailbox *comm_mailbox_make(uint32_t size);
void comm_mailbox_free(struct comm_mailbox *mailbox);
void comm_hear(void *listener, uint32_t peer, struct reader *mail);
void comm_mail_all(struct comm *comm, const struct writer *mail);
/* Any thread. Whether the peer has given its communicator up; and that, or its process is lost. */
bool comm_has_retired(const struct comm *comm, uint32_t peer);
bool comm_has_lost(struct comm *comm, uint32_t peer);
/* A letter waits in the mailbox of each of a birth's partners until that takes it, by subject. */
void comm_letter_send(struct comm_birth *birth, uint64_t subject, const void *bytes, size_t size);
/* Whether it has come. With `bytes`, it is taken. */
bool comm_letter_find(struct comm *comm, uint64_t subject, uint32_t from, void *bytes, size_t size);
/* Waits for the one whose subject is the birth's name. Take them in the order of the ranks. */
result comm_letter_take(struct comm_birth *birth, uint32_t from, void *bytes, size_t size);

/* launch.c. The calls may be for any communicators. */
result comm_launch(const struct comm_call *calls, uint32_t count);
/* In microseconds, by the planner's model. */
double comm_predict(const struct comm_call *calls, uint32_t count);

/* pulse.c */
void comm_span_begin(const struct comm_call *calls, uint32_t count, struct telemetry_span *span);

/* signature.c */
struct link_signature comm_signature_of(const struct comm_call *call);
void comm_signature_describe(struct link_signature signature, char *text, size_t size);
/* Whether no rank can finish the call before all have started it. */
bool comm_signature_needs_all(struct link_signature signature);

/* watch.c. The caller frees what the first gives. */
struct comm_watch *comm_watch_make(uint32_t size);
bool comm_watch(void *watcher);

/* journal.c */
void comm_hear_report(struct comm *comm, uint32_t rank, struct reader *mail);
/* Any thread. Leaves the peers this rank's last collectives, as it will answer no more questions.
 */
void comm_journal_close(struct comm *comm);
/* For a communicator that is idle. Fails if its calls differ from those that the others have made
 * so far. It waits for no rank's calls, and only briefly for a rank that is silent. */
result comm_journal_audit(struct comm *comm);

/* fault.c */
void comm_hear_failure(struct comm *comm, uint32_t peer, enum comm_mail kind, struct reader *mail);
/* How a program that has run in host memory has ended. */
result comm_outcome(struct comm *comm);
/* Fails the communicator for a call that was sound and could not be run, whose cause has just been
 * logged. The peers would wait for it, or take the next call for it. */
void comm_drop_call(struct comm *comm, result error);
/* Fails, with the cause, if the communicator can no longer be used. */
result comm_check(struct comm *comm);

/* notes.c */
struct comm_note {
    bool deterministic, packs;
    uint64_t leaf;
};
void comm_write_note(uint8_t note[LINK_NOTE_BYTES]);
struct comm_note comm_note_of(const struct comm *comm, uint32_t rank);
result comm_check_notes(struct comm *comm);
result comm_agree_on_packing(struct comm *comm);

/* topology.c */
result comm_make_topology(struct comm *comm);

/* trial.c */
result comm_try_paths(struct comm *comm);
void comm_trial_free(struct comm *comm);

/* exit.c. Between these two, the communicator's kernels are looked after when the process exits. */
void comm_exit_enrol(struct comm *comm);
void comm_exit_forget(struct comm *comm);

/* retire.c */
/* Waits until the executor is idle, the communicator has failed, or `deadline`. */
result comm_await(struct comm *comm, int64_t deadline, bool *idle);
void comm_retire(struct comm *comm, const char *reason);
void comm_reap(void);
/* Sets a handle unless the communicator has been given up, and the handle's storage perhaps too. */
bool comm_hand_over(struct comm *parent, struct comm **handle, struct comm *child);
