/* What a run's own store records of its mirror: its address, for a removal or a drain to find it
 * by, and the checkpoints that have diverged from it. */
#ifndef ENGINE_ADMIN_MIRROR_LINK_H
#define ENGINE_ADMIN_MIRROR_LINK_H

#include "engine/store/store.h"

/* Appends nothing if the log says all that already. `address` may be NULL to leave it. */
int mirror_link_write(ckpt_store *store, const char *run, const char *address,
                      const struct uid *diverged, size_t count);

/* Gives NULL for a run that has had no mirror. */
int mirror_link_read(const char **address, ckpt_store *store, const char *run, struct arena *arena);

/* Opens a mirror that the store names, with the store's own options. */
int mirror_link_open(ckpt_store **mirror, const ckpt_store *store, const char *address);

/* Fails if there is no store: its disk may not be mounted, and would keep what is removed. */
int mirror_link_open_for_removal(ckpt_store **mirror, const ckpt_store *store, const char *address);

/* Checks the flags of a removal. */
int mirror_link_check_removal(unsigned flags);

/* CKPT_EINVAL, for a removal that does not say what is to become of the copy in this mirror. */
int mirror_link_refuse_removal(const char *run, const char *mirror);

/* Adds a checkpoint that is removed at once, unless the store knows it. */
int tombstone_add(ckpt_store *store, const struct description *description,
                  const cancel_flag *cancel);

#endif
