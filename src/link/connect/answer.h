/* For the control thread's loop. */
#pragma once

#include "bootstrap/loop.h"

/* Takes the offers that peers dial in with. */
extern const struct bootstrap_handler link_answer_handler;
