/* Private to this layer. */
#pragma once

/* Without the lock. Delivers what every group has sent, leaves them all, and relays for a moment
 * longer. Each of these waits is bounded. */
void link_drain_for_exit(void);
