/* Lists: copies of what the log says of checkpoints, which outlast the state that they came from.
 */
#ifndef ENGINE_STORE_LIST_H
#define ENGINE_STORE_LIST_H

#include "engine/state/refs.h"
#include "engine/store/store.h"

struct list_item {
    ckpt_info info; /* the public view of what follows */
    struct description description;
    struct label_list attachments;
    struct uid save;
    struct object_ref root;
    uint64_t metadata_at;
    bool is_held, has_diverged;
};

struct ckpt_list {
    struct arena arena;
    VEC(struct list_item) checkpoints;
    ckpt_list *merged; /* another list whose items this one has taken, or NULL */
};

int list_new(ckpt_list **out);
int list_add(ckpt_list *list, const struct run_state *run,
             const struct checkpoint_state *checkpoint);

/* Fills in the metadata of an item that came from this store. */
int list_item_read_metadata(struct list_item *item, ckpt_store *store, struct arena *arena);

/* For sending one checkpoint, without its metadata, to other ranks. */
void list_item_encode(struct buffer *out, const struct list_item *item);
int list_decode(ckpt_list **out, const struct buffer *bytes);

/* Sets `*checkpoint` to NULL if it has been removed since, or given another manifest. */
int list_item_find(const struct checkpoint_state **checkpoint, struct state *state,
                   const struct list_item *item);
int list_item_fail_gone(const struct list_item *item);

/* CKPT_EINVAL, for a share where a whole checkpoint is needed. */
int list_item_fail_share(const struct list_item *item);

/* "run@step", and for an attachment its name. */
struct message_text list_item_label(const struct list_item *item);

/* Adds the cells run, step and id. */
void list_item_add_cells(ckpt_table *table, const struct list_item *item);

#endif
