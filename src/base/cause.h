/* A failure with its text, for code that must pass the text on: to a peer, or to another thread. */
#pragma once

#include "base/base.h"

struct base_cause {
    result code;
    char text[BASE_MESSAGE_MAX]; /* empty with OK */
};

/* Wraps a call, and returns its result. If the call has failed, `cause` gets the text of the FAIL
 * that ended it. No warning, and nothing that another thread logs, can take that text's place. */
result base_catch(result outcome, struct base_cause *cause);
