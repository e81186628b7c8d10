/* Admitting a save on several nodes. Its id, its generation and its whole description are settled
 * among the ranks before any of them writes, since no node can read another's log. */
#ifndef ENGINE_SAVE_SHARES_H
#define ENGINE_SAVE_SHARES_H

#include "engine/save/internal.h"

/* Collective, for a save that is named. It leaves the request as that of this node's share. */
int shares_admit(ckpt_save *save);

#endif
