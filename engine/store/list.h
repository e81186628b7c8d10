/* Lists: copies of what the log says of checkpoints, which outlast the state that they came from.
 */
#ifndef ENGINE_STORE_LIST_H
#define ENGINE_STORE_LIST_H

#include "engine/state/refs.h"
#include "engine/store/store.h"

typedef struct listed {
    ckpt_info info; /* the public view of what follows */
    description said;
    label_list attachments;
    uid save;
    object_ref root;
    uint64_t metadata_at;
} listed;

struct ckpt_list {
    arena memory;
    VEC(listed) checkpoints;
    ckpt_list *merged; /* another list whose items this one has taken, or NULL */
};

int list_new(ckpt_list **out);
int list_add(ckpt_list *list, const run_state *run, const checkpoint_state *saved);

/* The metadata of a checkpoint, from its commit record or failing that its root; "" if both are
 * lost. */
int metadata_read(const char **json, storage *io, uint64_t record_number, uid id, uid save,
                  arena *memory);

/* For sending one checkpoint, without its metadata, to other ranks. */
void listed_encode(buffer *out, const listed *one);
int list_decode(ckpt_list **out, const buffer *bytes);

/* Sets `*saved` to NULL if the checkpoint has been removed since, or given another manifest. */
int listed_find(const checkpoint_state **saved, state *now, const listed *one);
int listed_fail_gone(const listed *one);

/* "run@step", and for an attachment its name. */
phrase listed_label(const listed *one);

/* Adds the cells run, step and id. */
void listed_add_cells(ckpt_table *table, const listed *one);

#endif
