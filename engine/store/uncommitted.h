/* Finding saves that have written the root of their manifest, but have neither a commit nor an
 * abort in the log.
 *
 * A root is written only once its checkpoint is whole, and is the first thing that cleanup deletes.
 * So such a save may have been acknowledged, by a commit record that is lost or was not copied. It
 * must therefore be kept. */
#ifndef ENGINE_STORE_UNCOMMITTED_H
#define ENGINE_STORE_UNCOMMITTED_H

#include "base/map.h"
#include "engine/pipeline/manifest_reader.h"
#include "engine/store/objects.h"
#include "engine/store/store.h"

enum save_status {
    SAVE_STATUS_UNKNOWN, /* the log has never heard of it */
    SAVE_STATUS_OPEN,
    SAVE_STATUS_HELD,
    SAVE_STATUS_ENDED
};

/* `run` may be NULL. */
enum save_status save_status_of(const struct state *state, const struct run_state *run,
                                struct uid save);

/* Marks every save that has committed or been aborted. */
int uncommitted_mark_ended(struct map *ended, struct state *state);

/* Gives each such save among the objects, which were listed before this call, with its root alone
 * read. `known` says that its run has a checkpoint of its id. */
typedef int (*uncommitted_fn)(void *arg, struct manifest_reader *manifest, enum save_status status,
                              bool known);
int uncommitted_each(ckpt_store *store, const struct object_list *objects, uncommitted_fn visit,
                     void *arg, const cancel_flag *cancel);

/* Adds the objects among which a run's saves are. */
int uncommitted_list_run(struct object_list *objects, ckpt_store *store, const char *run,
                         const cancel_flag *cancel);

/* Fills in what a commit or a hold says of a stored manifest. `packs` must outlive the record. */
void uncommitted_describe(struct record *record, const struct manifest_reader *manifest,
                          const struct pack_list *packs);

#endif
