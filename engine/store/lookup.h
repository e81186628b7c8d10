/* Looking checkpoints up in a store's log, by run or by address. */
#ifndef ENGINE_STORE_LOOKUP_H
#define ENGINE_STORE_LOOKUP_H

#include "engine/store/list.h"

enum {
    LIST_ATTACHMENTS = 1 << 16 /* list attachments too, after their run's checkpoints */
};

/* As ckpt_store_list and ckpt_store_resolve. With a name, the latter gives that attachment. */
int list_store(ckpt_list **out, ckpt_store *store, const char *run, unsigned flags,
               const cancel_flag *cancel);
int list_resolve(ckpt_list **out, ckpt_store *store, const char *address, const char *attachment,
                 unsigned flags);

/* As list_store for one run, which is empty if the store lacks it. */
int list_run(ckpt_list **out, ckpt_store *store, const char *run, unsigned flags,
             const cancel_flag *cancel);

/* A list of what run_find_stored finds, which may be empty. Free it even after a failure. */
int list_stored(ckpt_list **out, ckpt_store *store, const char *run, struct uid id,
                const cancel_flag *cancel);

/* Fills in the metadata of a list from `store`, if the flags ask for it. */
int list_read_metadata(ckpt_list *list, ckpt_store *store, unsigned flags);

/* Checks the arguments that the public listing functions share, and clears `*list`. */
int list_check_arguments(ckpt_list **list, const ckpt_store *store, unsigned flags);

/* Warns if "latest" was resolved past a damaged checkpoint. */
void list_warn_of_fallback(ckpt_store *store, const char *address,
                           const struct resolved_ref *resolved);

#endif
